"""Collects endings and providers' outcomes in memory, and stores them in one transaction."""

import asyncio
import time

import sqlalchemy as sa

from soba.hub import billing, ending_counts, provider_records
from soba.hub.database import Database
from soba.hub.ending_causes import PROVIDER_FAILURES, Ending
from soba.hub.ending_classification import HOSTED_BUDGET
from soba.hub.ending_counts import CountKey, Tally
from soba.hub.provider_records import RETRIED, ProbeRound, RequestOutcome

_Tallies = dict[tuple[CountKey, str], Tally]
"""By row and user. The user is empty, except where it decides which budget was at fault."""


class HealthRecorder:
    """One replica's news for `health`. However many requests end, only `flush` writes."""

    def __init__(self, database: Database) -> None:
        self.provider_failed = asyncio.Event()
        """Set when a request has failed in a way that a probe may explain."""
        self._db = database
        self._tallies: _Tallies = {}
        self._requests: dict[str, RequestOutcome] = {}
        self._probes: ProbeRound | None = None

    def count_ending(self, app_id: str, ending: Ending, user: str = "") -> None:
        """Count one run, completion or refusal."""
        now = time.time()
        key = CountKey(app_id, int(now // 3600), *ending), user if ending == HOSTED_BUDGET else ""
        self._tallies[key] = self._tallies.get(key, Tally()).plus(Tally(1, now))

    def note_request(self, provider: str, cause: str) -> None:
        """Note how a request to a hosted provider ended, if that says anything of the provider."""
        if cause in PROVIDER_FAILURES or cause in ("completed", RETRIED):
            self._requests[provider] = RequestOutcome(cause, time.time())
            if cause not in ("completed", "rate_limit"):
                self.provider_failed.set()

    def note_probes(self, probes: ProbeRound) -> None:
        """Note the latest probes of all of the providers."""
        self._probes = probes

    async def flush(self) -> None:
        """Store what is new, and wait for that."""
        if storing := self.start_flush():
            await asyncio.shield(storing)

    def start_flush(self) -> "asyncio.Task[None] | None":
        """Start to store what is new, for as long as it takes the database to come back."""
        news = self._tallies, self._requests, self._probes
        if not any(news):
            return None
        self._tallies, self._requests, self._probes = {}, {}, None
        return self._db.run_in_background(_store, *news)


def _store(
    db: sa.Connection,
    tallies: _Tallies,
    requests: dict[str, RequestOutcome],
    probes: ProbeRound | None,
) -> None:
    if requests or probes:
        provider_records.update(db, requests, probes)
    rows: dict[CountKey, Tally] = {}
    for (key, user), tally in tallies.items():
        if key.cause == HOSTED_BUDGET.cause:
            budgets = billing.balances(db, key.app_id, user, billing.current_month())
            key = key._replace(cause=min(budgets, key=lambda one: one.left).spent_cause)
        rows[key] = rows.get(key, Tally()).plus(tally)
    ending_counts.add(db, rows)
