"""Checks all of a replica's open event streams against the database, once a second.

That catches a key that another process revoked, and a bus message that was lost.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Protocol

import sqlalchemy as sa

from soba.hub.database import Database, DatabaseUnavailable
from soba.hub.tables import keys, runs

_POLL_SECONDS = 1
_STREAMS_PER_QUERY = 2000
_PROGRESS = sa.select(runs.c.id, runs.c.last_seq, runs.c.finished).where(
    runs.c.id.in_(sa.bindparam("ids", expanding=True))
)
_ACTIVE_KEYS = sa.select(keys.c.id).where(
    keys.c.id.in_(sa.bindparam("ids", expanding=True)), keys.c.revoked.is_(None)
)
_log = logging.getLogger("soba.hub")


class PolledStream(Protocol):
    """What the poller needs of a stream."""

    run_id: str
    key_id: str

    def on_tick(self) -> None:
        """Called every second, even while the database does not answer."""

    def on_poll(self, last_seq: int, must_end: bool) -> None:
        """Take the run's latest stored `seq`, and whether it has ended or the key is revoked."""


class StreamPoller:
    """Polls for every open stream in one transaction. With no stream, it does nothing."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._streams: set[PolledStream] = set()
        self._task: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watch(self, stream: PolledStream) -> Iterator[None]:
        """Poll for a stream for the duration of a `with` block."""
        self._streams.add(stream)
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._keep_polling())
        try:
            yield
        finally:
            self._streams.remove(stream)

    async def _keep_polling(self) -> None:
        polling: asyncio.Task[None] | None = None
        while self._streams:
            await asyncio.sleep(_POLL_SECONDS)
            for stream in self._streams:
                stream.on_tick()
            if not polling or polling.done():
                polling = asyncio.create_task(self._poll(list(self._streams)))

    async def _poll(self, streams: list[PolledStream]) -> None:
        try:
            for first in range(0, len(streams), _STREAMS_PER_QUERY):
                some = streams[first : first + _STREAMS_PER_QUERY]
                for stream, found in zip(some, await self._db.run(_read, some), strict=True):
                    stream.on_poll(*found)
        except DatabaseUnavailable:  # `Database` has already logged it
            pass
        except Exception:
            _log.exception("The event streams were not polled, and are tried again")


def _read(db: sa.Connection, streams: list[PolledStream]) -> list[tuple[int, bool]]:
    active = set(db.scalars(_ACTIVE_KEYS, {"ids": list({stream.key_id for stream in streams})}))
    rows = db.execute(_PROGRESS, {"ids": [stream.run_id for stream in streams]})
    progress = {run_id: (seq, finished is not None) for run_id, seq, finished in rows}
    return [
        progress.get(stream.run_id, (0, True)) if stream.key_id in active else (0, True)
        for stream in streams
    ]
