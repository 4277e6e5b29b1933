"""Receives the batches of events that arrive on one worker's connection."""

from collections.abc import Awaitable, Callable

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import CancelRun, EventBatch, EventsAck
from soba.hub import event_batches
from soba.hub.runs import RunRow
from soba.hub.state import Hub


class WorkerEventReceiver:
    """Stores and acknowledges a connection's batches. Each gets exactly one acknowledgement."""

    def __init__(
        self,
        hub: Hub,
        machine_id: str,
        require_latest_connection: Callable[[sa.Connection], None],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """`require_latest_connection` begins each transaction, and raises if it must not write."""
        self._hub = hub
        self._machine_id = machine_id
        self._require_latest_connection = require_latest_connection
        self._send = send

    async def receive(self, batch: EventBatch) -> None:
        """Take one batch. An empty one asks whether its run may continue."""
        hub = self._hub
        ack, run = await hub.db.run_with_retry(self._store, batch)
        hub.notify_changed([run] if run else [], to_machine=False)
        hub.count_finished([run] if run else [])
        if ack.stop and not ack.over:  # an older worker understands only this
            await self._send(msgspec.json.encode(CancelRun(ack.run)))
        await self._send(msgspec.json.encode(ack))

    def _store(self, db: sa.Connection, batch: EventBatch) -> tuple[EventsAck, RunRow | None]:
        self._require_latest_connection(db)
        return event_batches.store_events(db, self._machine_id, batch, self._hub.hosted_offers)
