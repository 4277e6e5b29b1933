"""An app's health as its operator sees it: how its work has ended, and the providers' state."""

import shlex
from typing import Literal

import sqlalchemy as sa
from msgspec import Struct

from soba.hub import ending_counts, provider_records
from soba.hub.ending_causes import Ending, Wording, wording_of
from soba.hub.provider_records import LAPSED, RETRIED, ProviderRecord
from soba.hub.tables import endings

RECENT_HOURS = ending_counts.RECENT_HOURS

_RECENT = (
    sa.select(
        *endings.c["cause", "provider"],
        sa.func.sum(endings.c.total).label("total"),
        sa.func.max(endings.c.last_at).label("last_at"),
    )
    .where(endings.c.app_id == sa.bindparam("app"), endings.c.last_at >= sa.bindparam("since"))
    .group_by(*endings.c["cause", "provider"])
)
_RETRIED_WORDING = Wording(
    "A run's last request to the provider failed",
    "The run tries again, and the cause shows here if it gives up.",
)


class EndingCount(Struct, frozen=True):
    """How many of an app's recent runs and requests ended for one cause."""

    cause: str
    """`completed`, or an error code. It is one of a fixed set, whatever a machine reports."""
    provider: str
    """The hosted provider on which it happened, or empty."""
    count: int
    last_at: float
    summary: str
    """The cause in plain words, such as "The rate limit was reached"."""
    fix: str
    """What to do about it, as sentences with commands in backticks. Empty if it is no problem."""


class ProviderState(Struct, frozen=True):
    """Whether one of the hub's own providers works, by its last probe and its last request."""

    id: str
    state: Literal["working", "unconfirmed", "failing", "withheld"]
    reason: str
    """Why it is not `working`, as a sentence. It never quotes a reply to a request."""
    fix: str
    """What to do about it, as sentences with commands in backticks."""
    since: float


def recent_endings(db: sa.Connection, app_id: str) -> list[EndingCount]:
    """Count the last `RECENT_HOURS` of an app's endings: problems first, the latest on top."""
    counts = []
    rows = db.execute(_RECENT, {"app": app_id, "since": ending_counts.recent_since()})
    for row in rows:
        summary, fix = wording_of(Ending(row.cause, row.provider))
        fix = fix.format(app=app_id, provider=shlex.quote(row.provider))
        counts.append(
            EndingCount(row.cause, row.provider, int(row.total), row.last_at, summary, fix)
        )
    return sorted(counts, key=lambda one: (not one.fix, -one.last_at))


def provider_states(db: sa.Connection) -> list[ProviderState]:
    """List the hub's own providers by id, the same on every replica."""
    return [_describe(record) for record in provider_records.read_all(db)]


def _describe(record: ProviderRecord) -> ProviderState:
    reason, fix = record.reason, record.fix
    if record.state == "working":
        reason = fix = ""
    elif record.state == "failing" and record.request_failed:
        ending = Ending(record.request, record.id)
        summary, fix = _RETRIED_WORDING if record.request == RETRIED else wording_of(ending)
        reason, fix = f"{summary}.", fix.format(app="APP", provider=shlex.quote(record.id))
    elif record.state == "unconfirmed" and record.request == LAPSED:
        reason, fix = "It lists its models, but its last request failed some time ago.", ""
    return ProviderState(record.id, record.state, reason, fix, record.since)
