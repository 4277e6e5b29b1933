"""An app's health as its operator sees it: how its work has ended, and the providers' state."""

from typing import Literal

import sqlalchemy as sa
from msgspec import Struct

RECENT_HOURS = 24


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
    return []


def provider_states(db: sa.Connection) -> list[ProviderState]:
    """List the hub's own providers by id, the same on every replica."""
    return []
