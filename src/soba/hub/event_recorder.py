"""Takes an attempt's events: previews are published at once, and all else is stored first."""

import time
from collections.abc import Callable

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import EventBatch, EventsAck
from soba.hub import accounts, event_batches, preview_reservations
from soba.hub.event_log import is_preview
from soba.hub.machines import HOSTED
from soba.hub.preview_reservations import Reservation, UnstoredPreviews
from soba.hub.previews import PreviewBuffer
from soba.hub.runs import RunRow
from soba.hub.state import Hub

_PAUSE_SECONDS = 3


class EventRecorder:
    """Records the events from one worker's connection, or from one hosted run.

    An attempt's batches must be given one at a time, and in order.
    """

    def __init__(
        self,
        hub: Hub,
        machine_id: str = HOSTED,
        connection: str = "",
        require_latest_connection: Callable[[sa.Connection], None] = lambda db: None,
    ) -> None:
        """`require_latest_connection` begins each transaction, and raises if it must not write."""
        self._hub = hub
        self._machine_id = machine_id
        self._connection = connection
        self._require_latest_connection = require_latest_connection
        self._buffers: dict[tuple[str, int], PreviewBuffer] = {}
        self._paused_until = 0.0

    async def record(self, batch: EventBatch) -> EventsAck:
        """Publish or store a hosted run's batch.

        The answer also counts previews that are not stored yet, as they would be lost with this
        process either way.
        """
        if self.publish(batch):
            return EventsAck(batch.run, batch.attempt, batch.first + len(batch.events))
        return await self.store(batch)

    def publish(self, batch: EventBatch) -> PreviewBuffer | None:
        """Publish a batch of previews with no transaction, and return the buffer that has them.

        Returns None if the batch must be given to `store`.
        """
        buffer = self._buffers.get((batch.run, batch.attempt))
        return buffer if buffer and self._hub.previews.publish(buffer, batch) else None

    async def store(self, batch: EventBatch) -> EventsAck:
        """Store a batch after the previews before it, and reserve numbers for those after it."""
        hub, key = self._hub, (batch.run, batch.attempt)
        if earlier := self._buffers.get(key):
            earlier.is_open = False
        token = accounts.new_id("pre") if self._expects_previews(batch) else None
        ack, run, reservation = await hub.db.run_with_retry(
            self._store, batch, earlier.unstored() if earlier else None, token
        )
        hub.notify_changed([run] if run else [], to_machine=False)
        hub.count_finished([run] if run else [])
        if reservation:
            self._buffers[key] = hub.previews.open(batch.run, self._connection, reservation)
            if self._paused:
                hub.previews.close(self._buffers[key])
        if earlier:
            hub.previews.discard(earlier)
        self._buffers = {
            key: buffer for key, buffer in self._buffers.items() if not buffer.discarded.is_set()
        }
        return ack

    def pause_previews(self) -> None:
        """Store what has been published, and send the next few seconds' batches to `store`."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        for buffer in self._buffers.values():
            self._hub.previews.close(buffer)

    async def wait_until_stored(self) -> None:
        """After `pause_previews`, wait until every reservation has ended."""
        for buffer in list(self._buffers.values()):
            await buffer.discarded.wait()

    @property
    def _paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _expects_previews(self, batch: EventBatch) -> bool:
        if self._machine_id != HOSTED:
            return not self._paused
        # A hosted run dies with its replica, and a reservation would then leave a gap in `seq`.
        # So it has one only in mid-message.
        return bool(batch.events) and is_preview(msgspec.json.decode(batch.events[-1]))

    def _store(
        self,
        db: sa.Connection,
        batch: EventBatch,
        earlier: UnstoredPreviews | None,
        token: str | None,
    ) -> tuple[EventsAck, RunRow | None, Reservation | None]:
        self._require_latest_connection(db)
        if earlier:
            preview_reservations.store_and_release(db, earlier)
        ack, run = event_batches.store_events(db, self._machine_id, batch, self._hub.hosted_offers)
        if token and run and not ack.over:
            return ack, run, preview_reservations.reserve(db, batch.run, batch.attempt, token)
        return ack, run, None
