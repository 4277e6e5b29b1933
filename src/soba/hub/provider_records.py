"""Stores what the last probe and the last request have shown of each hosted provider."""

import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

import sqlalchemy as sa
from msgspec import Struct, structs

from soba.hub.database import advisory_lock
from soba.hub.tables import providers

RETRIED = "retried"
"""The outcome of a run's request that has failed, and whose cause is not known yet."""
LAPSED = "lapsed"
"""Replaces a failure that is too old to show the present, until another request ends."""

_FAILURE_SECONDS = 240
"""The age at which a failure lapses. No good probe ends it: a provider may list and not serve."""
_BAD_PROBES = ("silent", "withheld")


class Probe(NamedTuple):
    """What a probe found. A `silent` provider did not answer it, but is still offered."""

    outcome: Literal["good", "unconfirmed", "silent", "withheld"]
    reason: str = ""
    fix: str = ""


class ProbeRound(NamedTuple):
    """The probes of all of a replica's providers, by id."""

    probes: Mapping[str, Probe]
    started: float


class RequestOutcome(NamedTuple):
    """How a request to a provider ended: `completed`, `RETRIED` or a provider's failure."""

    cause: str
    at: float


class ProviderRecord(Struct, frozen=True):
    """A row of `providers`. `request` is empty if no request says anything of the present."""

    id: str
    probe: str
    reason: str = ""
    fix: str = ""
    request: str = ""
    request_at: float = 0
    since: float = 0

    @property
    def request_failed(self) -> bool:
        """Whether the last request failed by the provider's fault."""
        return self.request not in ("", "completed", LAPSED)

    @property
    def state(self) -> Literal["working", "unconfirmed", "failing", "withheld"]:
        """The state that the probe and the request show together."""
        if self.probe == "withheld":
            return "withheld"
        if self.request == "completed":
            return "working"
        if self.request_failed or self.probe == "silent":
            return "failing"
        return "working" if self.probe == "good" and self.request != LAPSED else "unconfirmed"


def read_all(db: sa.Connection) -> list[ProviderRecord]:
    """Return every provider's record, by id."""
    rows = db.execute(providers.select()).mappings()
    return sorted((ProviderRecord(**row) for row in rows), key=lambda one: one.id)


def update(
    db: sa.Connection, requests: Mapping[str, RequestOutcome], latest: ProbeRound | None
) -> None:
    """Apply a replica's news. A provider that a round of probes lacks is deleted."""
    advisory_lock(db, "providers")
    stored = {one.id: one for one in read_all(db)}
    if latest:
        db.execute(providers.delete().where(providers.c.id.not_in(list(latest.probes))))
    for name in latest.probes if latest else stored:
        before = stored.get(name)
        record = before or ProviderRecord(name, "unconfirmed")
        if (outcome := requests.get(name)) and outcome.at > record.request_at:
            record = structs.replace(record, request=outcome.cause, request_at=outcome.at)
        if latest:
            record = _after_probe(record, latest.probes[name], latest.started)
        if not before or record.state != before.state:
            record = structs.replace(record, since=time.time())
        if not before:
            db.execute(providers.insert().values(structs.asdict(record)))
        elif record != before:
            db.execute(providers.update().filter_by(id=name).values(structs.asdict(record)))


def _after_probe(record: ProviderRecord, probe: Probe, started: float) -> ProviderRecord:
    """Apply a probe that began at `started`."""
    is_later = started > record.request_at
    request = _request_after(record, probe, started) if is_later else record.request
    return structs.replace(
        record, probe=probe.outcome, reason=probe.reason, fix=probe.fix, request=request
    )


def _request_after(record: ProviderRecord, probe: Probe, started: float) -> str:
    """Return what is left of the last request's outcome after a later probe."""
    if probe.outcome in _BAD_PROBES:
        is_news = not record.request_failed and record.probe != probe.outcome
        return "" if is_news else record.request
    if not record.request_failed:
        return record.request
    if record.probe in _BAD_PROBES or (record.request, probe.outcome) == ("connection", "good"):
        return ""
    return LAPSED if started - record.request_at > _FAILURE_SECONDS else record.request
