"""Streams a run's events to an app as server-sent events.

Stored events come from the database, and previews from the bus. An event has the same `seq` on both
paths, so a stream sends whichever copy of the next one it has first.
"""

import asyncio
import time
from collections.abc import AsyncIterator

import msgspec
import sqlalchemy as sa

from soba.core.events import RunFinished
from soba.core.results import Result, RunError
from soba.hub.accounts import ApiCaller
from soba.hub.bus import run_subject
from soba.hub.database import DatabaseUnavailable
from soba.hub.event_log import number_event, read_events
from soba.hub.previews import MAX_UNSTORED_BYTES, REPEAT_PREVIEWS, decode_previews
from soba.hub.state import Hub
from soba.hub.tables import keys, runs

_MAX_PAGE_BYTES = 1 << 20
_MAX_UNSENT_BYTES = 2 * MAX_UNSTORED_BYTES
_CATCH_UP_SECONDS = 0.25
_PING_SECONDS = 10

_Page = list[tuple[int, bytes]]

_RUN_PROGRESS = sa.select(
    *runs.c["last_seq", "finished", "reserved_seq", "erased", "status"]
).where(
    runs.c.id == sa.bindparam("run"),
    sa.exists().where(keys.c.id == sa.bindparam("key"), keys.c.revoked.is_(None)),
)


async def follow_run(hub: Hub, caller: ApiCaller, run_id: str, after: int) -> AsyncIterator[bytes]:
    """Yield a run's events after `after`, until it ends or the caller's key is revoked.

    The stream also stops if this replica closes or loses its database. A page is read only after
    the previous one is sent, so a slow reader holds at most one page and 512 KiB of previews.
    """
    stream = _EventStream(hub, caller.key_id, run_id, after)
    with (
        hub.bus.listen(run_subject(run_id), stream.on_message),
        hub.stream_poller.watch(stream),
        hub.streams.track_inprogress(),
    ):
        stream.catch_up()
        last_sent = time.monotonic()
        while not (stream.ended or hub.closing.is_set() or hub.db.unreachable):
            page = await stream.next_page()
            if page or time.monotonic() - last_sent > _PING_SECONDS:
                yield b"".join(b"id: %d\ndata: %s\n\n" % event for event in page) or b": ping\n\n"
                last_sent = time.monotonic()


def _erased_ending(status: str) -> RunFinished:
    """The last event for a reader whose run was erased before it had read the result."""
    result = Result(
        status="cancelled" if status == "cancelled" else "failed",
        error=RunError("expired", "The run's content has been deleted."),
        receipt_complete=False,
    )
    return RunFinished(result=result)


class _EventStream:
    """One reader's place in a run, and the previews that it has yet to be sent."""

    def __init__(self, hub: Hub, key_id: str, run_id: str, after: int) -> None:
        self.run_id, self.key_id = run_id, key_id
        self.ended = False
        self._hub = hub
        self._sent_seq = after
        self._sent_preview = False
        """Whether the last event that was sent came from the bus."""
        self._previews: dict[int, bytes] = {}
        self._preview_bytes = 0
        self._dropped_previews = False
        self._must_read = False
        self._next_catch_up = 0.0
        self._woken = asyncio.Event()

    def on_message(self, message: bytes) -> None:
        """Take a message on the run's subject."""
        if not message:
            self._must_read = True
        elif message != REPEAT_PREVIEWS:
            for seq, data in decode_previews(message):
                if self._preview_bytes > _MAX_UNSENT_BYTES:
                    self._previews, self._preview_bytes, self._dropped_previews = {}, 0, True
                if seq > self._sent_seq and seq not in self._previews:
                    self._previews[seq] = data
                    self._preview_bytes += len(data)
        self._woken.set()

    def on_tick(self) -> None:
        """Wake the stream, which may be due to ping or to stop."""
        self._woken.set()

    def on_poll(self, last_seq: int, must_end: bool) -> None:
        """Read the database if it has something that the bus has not brought."""
        if must_end or last_seq > self._sent_seq:
            self.on_message(b"")

    def catch_up(self) -> None:
        """Ask for the previews that are not stored, and then read those that are.

        In that order, each is in one answer or the other.
        """
        self._next_catch_up = time.monotonic() + _CATCH_UP_SECONDS
        self._must_read, self._dropped_previews = True, False
        self._hub.bus.publish(run_subject(self.run_id), REPEAT_PREVIEWS)

    async def next_page(self) -> _Page:
        """Return the next events. The list is empty if the stream was woken for another reason."""
        if not (self._must_read or self._sent_seq + 1 in self._previews):
            self._woken.clear()
            if (self._previews or self._dropped_previews) and (
                time.monotonic() >= self._next_catch_up
            ):
                self.catch_up()
            else:
                await self._woken.wait()
        # The database comes first: it ends the stream of a revoked key, however fast previews come.
        return await self._read_stored() if self._must_read else self._take_previews()

    def _take_previews(self) -> _Page:
        page = []
        while data := self._previews.pop(self._sent_seq + 1, None):
            self._sent_seq += 1
            self._sent_preview = True
            self._preview_bytes -= len(data)
            page.append((self._sent_seq, data))
        return page

    async def _read_stored(self) -> _Page:
        self._must_read = False
        try:
            page, more, self.ended = await self._hub.db.run(self._read_page)
        except DatabaseUnavailable:  # the poller has it read again
            return []
        self._must_read |= more
        if page:
            self._sent_seq, self._sent_preview = page[-1][0], False
            self._previews = {
                seq: data for seq, data in self._previews.items() if seq > self._sent_seq
            }
            self._preview_bytes = sum(map(len, self._previews.values()))
        return page

    def _read_page(self, db: sa.Connection) -> tuple[_Page, bool, bool]:
        """Return the next stored events, whether more follow, and whether the stream ends."""
        if not (run := db.execute(_RUN_PROGRESS, {"run": self.run_id, "key": self.key_id}).first()):
            return [], False, True
        after, finished = self._sent_seq, run.finished is not None
        if run.erased:
            seq = max(after + 1, run.last_seq)
            last = number_event(self.run_id, seq, _erased_ending(run.status))
            return [(seq, last.data)], False, True
        if run.last_seq <= after:
            # A replica of an earlier release ends a run without regard to its reservation, so
            # `run_finished` may have the number of a preview that this reader was sent.
            if finished and (self._sent_preview or run.last_seq < after <= (run.reserved_seq or 0)):
                for _, data in read_events(db, self.run_id, run.last_seq - 1):
                    last = number_event(self.run_id, after + 1, msgspec.json.decode(data))
                    return [(after + 1, last.data)], False, True
            return [], False, finished
        page, size = [], 0
        for seq, data in read_events(db, self.run_id, after):
            page.append((seq, data))
            if seq >= run.last_seq:
                break
            if (size := size + len(data)) > _MAX_PAGE_BYTES:
                return page, True, False
        return page, False, finished
