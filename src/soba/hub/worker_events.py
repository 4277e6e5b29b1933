"""Receives the batches of events that arrive on one worker's connection."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import CancelRun, EventBatch, EventsAck
from soba.hub.event_recorder import EventRecorder
from soba.hub.previews import PreviewBuffer, release_subject
from soba.hub.state import Hub

_PREVIEW_BATCHES_PER_SECOND = 2000
"""What a replica takes from all of its workers together, until the longest delay is reached."""
_MIN_ACK_DELAY_SECONDS = 0.03
_MAX_ACK_DELAY_SECONDS = 0.5
_MAX_UNANSWERED_BATCHES = 1024
_MAX_QUEUED_BYTES = 4 << 20
_CLOSE_SECONDS = 1


class WorkerEventReceiver:
    """Records a connection's batches. Each gets one acknowledgement, in order within its attempt.

    An acknowledgement covers only what is stored, so the worker keeps every preview that this
    replica could lose. As it sends those again at once, with whatever is new, the acknowledgement
    of previews is delayed. The busier the replica, the longer the delay and the fewer the batches.
    """

    def __init__(
        self,
        hub: Hub,
        machine_id: str,
        connection: str,
        require_latest_connection: Callable[[sa.Connection], None],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """`require_latest_connection` begins each transaction, and raises if it must not write."""
        self._hub = hub
        self._machine_id = machine_id
        self._connection = connection
        self._send = send
        self._recorder = EventRecorder(hub, machine_id, connection, require_latest_connection)
        self._unanswered = asyncio.Semaphore(_MAX_UNANSWERED_BATCHES)
        # Transactions run beside the connection's loop, so that other runs' previews pass them.
        self._to_store: deque[EventBatch] = deque()
        self._queued_bytes = 0
        self._storing: asyncio.Task[None] | None = None
        self._delayed: list[tuple[int, PreviewBuffer]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._answers: asyncio.Queue[EventsAck | Exception] = asyncio.Queue()

    async def serve(self) -> None:
        """Send acknowledgements until cancelled, and raise whatever a transaction raises.

        Call it once the connection is registered as the machine's latest.
        """
        bus, subject = self._hub.bus, release_subject(self._machine_id)
        bus.publish(subject, self._connection.encode())
        try:
            with bus.listen(subject, self._on_release):
                while isinstance(answer := await self._answers.get(), EventsAck):
                    if answer.stop and not answer.over:  # an older worker understands only this
                        await self._send(msgspec.json.encode(CancelRun(answer.run)))
                    await self._send(msgspec.json.encode(answer))
                    self._unanswered.release()
                raise answer
        finally:
            await self._store_the_rest()

    async def receive(self, batch: EventBatch) -> None:
        """Take one batch. An empty one asks the database whether its run may continue."""
        await self._unanswered.acquire()
        must_wait = any(queued.run == batch.run for queued in self._to_store)
        if not must_wait and (buffer := self._recorder.publish(batch)):
            self._delayed.append((batch.attempt, buffer))
            if not self._timer:
                delay = self._hub.previews.streaming_runs / _PREVIEW_BATCHES_PER_SECOND
                self._timer = asyncio.get_running_loop().call_later(
                    min(max(delay, _MIN_ACK_DELAY_SECONDS), _MAX_ACK_DELAY_SECONDS),
                    self._answer_delayed,
                )
            return
        self._to_store.append(batch)
        self._queued_bytes += sum(map(len, batch.events))
        if not self._storing or self._storing.done():
            self._storing = asyncio.create_task(self._store_queued())
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            await asyncio.wait([self._storing])

    def _answer_delayed(self) -> None:
        if self._timer:
            self._timer.cancel()
        delayed, self._delayed, self._timer = self._delayed, [], None
        for attempt, buffer in delayed:
            self._answers.put_nowait(EventsAck(buffer.run_id, attempt, buffer.stored))

    async def _store_queued(self) -> None:
        try:
            while self._to_store:
                ack = await self._recorder.store(self._to_store[0])
                self._queued_bytes -= sum(map(len, self._to_store.popleft().events))
                self._answer_delayed()
                self._answers.put_nowait(ack)
        except Exception as error:
            self._answers.put_nowait(error)

    def _on_release(self, spared_connection: bytes) -> None:
        if spared_connection != self._connection.encode():
            self._recorder.pause_previews()

    async def _store_the_rest(self) -> None:
        """Store what has arrived, before the machine counts as offline and its runs may end."""
        self._recorder.pause_previews()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                if self._storing:
                    await self._storing
                await self._recorder.wait_until_stored()
