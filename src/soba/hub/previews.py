"""Publishes previews (deltas and tool output) at once, and stores them about a second later.

Three kinds of message travel on a run's subject: an empty notification that its row or its stored
events changed, `REPEAT_PREVIEWS` from a reader that lacks some, and the previews themselves.
"""

import asyncio
import contextlib
import logging
import time

import msgspec

from soba.core.hub_protocol import EventBatch
from soba.hub import preview_reservations
from soba.hub.bus import MessageBus, run_subject
from soba.hub.database import Database, DatabaseUnavailable
from soba.hub.event_log import MAX_RUN_BYTES, NumberedEvent, is_preview, number_event
from soba.hub.preview_reservations import RESERVED_EVENTS, Reservation, UnstoredPreviews

REPEAT_PREVIEWS = b"?"
MAX_UNSTORED_BYTES = 256 << 10
"""For each run. A worker's batch holds more, so one resend covers all that was shown."""

_STORE_SECONDS = 1
_EARLY_STORE_SECONDS = 0.05
_EARLY_STORE_BYTES = 32 << 10
_RUNS_PER_TRANSACTION = 500
_RELEASE_SECONDS = 1
_decode_fields = msgspec.json.Decoder(dict).decode
_log = logging.getLogger("soba.hub")


def release_subject(machine_id: str) -> str:
    """Return the subject that stops a machine's previews. A message names a connection to spare."""
    return f"previews.{machine_id}"


def decode_previews(message: bytes) -> "enumerate[bytes]":
    """Return the `seq` and the JSON of each preview in a bus message."""
    first_seq, *lines = message.split(b"\n")
    return enumerate(lines, int(first_seq))


class PreviewBuffer:
    """One attempt's previews that are published and not yet stored, under one reservation."""

    def __init__(self, bus: MessageBus, run_id: str, connection: str, start: Reservation) -> None:
        self.run_id = run_id
        self.stored = start.received
        """How many of the attempt's events are in the database."""
        self.unstored_bytes = 0
        self.is_open = True
        """Whether it takes more previews. Once closed, it only waits to be stored."""
        self.discarded = asyncio.Event()
        self._bus = bus
        self._subject = run_subject(run_id)
        self._connection = connection
        self._token = start.token
        self._stored_seq = start.last_seq
        self._run_bytes = start.size
        self._events: list[NumberedEvent] = []
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(bus.listen(self._subject, self._on_message))

    def publish(self, batch: EventBatch) -> bool:
        """Publish the new previews that a batch starts with, and return whether that is all of it.

        The rest must go through the database, which also judges whatever is malformed.
        """
        known = self.stored + len(self._events) - batch.first
        if not (self.is_open and batch.events and known >= 0):
            return False
        before = len(self._events)
        took_all = all(self._take(raw) for raw in batch.events[known:])
        self._send(before)
        return took_all

    def unstored(self) -> UnstoredPreviews:
        """Return a copy of what is to be stored, which another thread may read."""
        return UnstoredPreviews(
            self.run_id, self._token, self._connection, tuple(self._events), not self.is_open
        )

    def mark_stored(self, previews: UnstoredPreviews) -> None:
        """Drop the previews that a transaction has stored."""
        count = len(previews.events)
        self.unstored_bytes -= sum(len(event.data) for event in previews.events)
        self.stored += count
        self._stored_seq += count
        del self._events[:count]

    def discard(self) -> None:
        """Close the buffer for good."""
        self.is_open = False
        self._listening.close()
        self.discarded.set()

    def _take(self, raw: msgspec.Raw) -> bool:
        room = min(MAX_UNSTORED_BYTES - self.unstored_bytes, MAX_RUN_BYTES - self._run_bytes)
        if len(raw) > room or len(self._events) >= RESERVED_EVENTS:
            return False
        try:
            if not is_preview(fields := _decode_fields(raw)):
                return False
            event = number_event(self.run_id, self._stored_seq + len(self._events) + 1, fields)
        except (ValueError, RecursionError):
            return False
        self._events.append(event)
        self.unstored_bytes += len(event.data)
        self._run_bytes += len(event.data)
        return True

    def _send(self, start: int) -> None:
        if lines := [event.data for event in self._events[start:]]:
            first_seq = b"%d" % (self._stored_seq + start + 1)
            self._bus.publish(self._subject, b"\n".join([first_seq, *lines]))

    def _on_message(self, message: bytes) -> None:
        if not message:  # the run may have ended, so its next batch asks the database
            self.is_open = False
        elif message == REPEAT_PREVIEWS:
            self._send(0)


class PreviewWriter:
    """Stores the previews of all of this replica's runs together, about once a second.

    The same transaction finds each run that has ended and each connection that was replaced, in
    case the notification was lost.
    """

    def __init__(self, db: Database, bus: MessageBus) -> None:
        self._db = db
        self._bus = bus
        self._buffers: set[PreviewBuffer] = set()
        self._streaming: set[PreviewBuffer] = set()
        self._streaming_before = 0
        self._due = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def streaming_runs(self) -> int:
        """About how many runs have sent previews in the last second."""
        return max(len(self._streaming), self._streaming_before)

    def open(self, run_id: str, connection: str, reservation: Reservation) -> PreviewBuffer:
        """Create the buffer for a new reservation."""
        self._buffers.add(buffer := PreviewBuffer(self._bus, run_id, connection, reservation))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._keep_storing())
        return buffer

    def publish(self, buffer: PreviewBuffer, batch: EventBatch) -> bool:
        """Call `buffer.publish`, and store the buffer early if it is filling fast."""
        if took_all := buffer.publish(batch):
            self._streaming.add(buffer)
            if buffer.unstored_bytes > _EARLY_STORE_BYTES:
                self._due.set()
        return took_all

    def close(self, buffer: PreviewBuffer) -> None:
        """Have a buffer take no more, be stored at once, and release its reservation."""
        buffer.is_open = False
        self._due.set()

    def discard(self, buffer: PreviewBuffer) -> None:
        """Forget a buffer whose reservation has ended."""
        self._buffers.discard(buffer)
        self._streaming.discard(buffer)
        buffer.discard()

    async def release_machine(self, machine_id: str) -> None:
        """Have a machine's previews stored, on whichever replica, before the hub ends its runs.

        Their last events then follow with no gap in `seq`. This waits for a second at most.
        """
        self._bus.publish(release_subject(machine_id), b"")
        deadline = time.monotonic() + _RELEASE_SECONDS
        with contextlib.suppress(DatabaseUnavailable):  # no run can be ended meanwhile either
            while time.monotonic() < deadline and await self._db.run(
                preview_reservations.machine_has_reservation, machine_id
            ):
                await asyncio.sleep(_EARLY_STORE_SECONDS)

    async def _keep_storing(self) -> None:
        next_round = time.monotonic() + _STORE_SECONDS
        while self._buffers:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), next_round - time.monotonic())
            self._due.clear()
            buffers = list(self._buffers)
            if time.monotonic() >= next_round:
                next_round = time.monotonic() + _STORE_SECONDS
                self._streaming_before, self._streaming = len(self._streaming), set()
            else:
                buffers = [
                    buffer
                    for buffer in buffers
                    if not buffer.is_open or buffer.unstored_bytes > _EARLY_STORE_BYTES
                ]
            try:
                for first in range(0, len(buffers), _RUNS_PER_TRANSACTION):
                    await self._store(buffers[first : first + _RUNS_PER_TRANSACTION])
            except DatabaseUnavailable:  # `Database` has already logged it
                pass
            except Exception:
                _log.exception("Previews were not stored, and are tried again")
            await asyncio.sleep(_EARLY_STORE_SECONDS)
        self._streaming_before = 0

    async def _store(self, buffers: list[PreviewBuffer]) -> None:
        holders = [buffer.unstored() for buffer in buffers]
        outcomes = await self._db.run(preview_reservations.store_previews, holders)
        for buffer, previews, outcome in zip(buffers, holders, outcomes, strict=True):
            if outcome == "locked":
                if previews.release:
                    self._due.set()
                continue
            if outcome != "lost":
                buffer.mark_stored(previews)
            if outcome == "lost" or previews.release:
                self.discard(buffer)
            elif outcome == "ending":
                self.close(buffer)
