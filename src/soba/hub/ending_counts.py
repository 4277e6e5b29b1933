"""Stores how many of each app's runs and requests ended for each cause, by the hour."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from soba.hub.tables import endings

RECENT_HOURS = 24

_ADD = sa.text(
    "INSERT INTO endings (app_id, hour, cause, provider, total, last_at) "
    "VALUES (:app_id, :hour, :cause, :provider, :total, :last_at) "
    "ON CONFLICT (app_id, hour, cause, provider) DO UPDATE "
    "SET total = endings.total + excluded.total, last_at = CASE "
    "WHEN excluded.last_at > endings.last_at THEN excluded.last_at ELSE endings.last_at END"
)


class CountKey(NamedTuple):
    """One row of counts. `hour` is in hours since the Unix epoch."""

    app_id: str
    hour: int
    cause: str
    provider: str


class Tally(NamedTuple):
    """A number of endings, and the time of the latest."""

    total: int = 0
    last_at: float = 0

    def plus(self, other: "Tally") -> "Tally":
        """Return the tally of both."""
        return Tally(self.total + other.total, max(self.last_at, other.last_at))


def add(db: sa.Connection, tallies: Mapping[CountKey, Tally]) -> None:
    """Add to the stored counts, in one order on every replica so that none can deadlock."""
    if tallies:
        db.execute(_ADD, [key._asdict() | one._asdict() for key, one in sorted(tallies.items())])


def recent_since() -> float:
    """Return the time after which an ending is recent."""
    return time.time() - RECENT_HOURS * 3600


def purge(db: sa.Connection) -> None:
    """Delete the hours that have no recent ending."""
    db.execute(endings.delete().where(endings.c.last_at < recent_since()))
