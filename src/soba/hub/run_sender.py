"""Sends one connected worker its runs, with their cancellations and replies."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.hub_protocol import HubMessage, RunsQueued, StartRun, TakeRuns
from soba.hub import bus, dispatch, run_queue
from soba.hub.machine_presence import MachinePresence
from soba.hub.run_queue import QueueState
from soba.hub.state import Hub

_POLL_SECONDS = 10
"""How often to check for runs that the hub ended by itself, in case the notification was lost."""
_PING_SECONDS = 2


class RunSender:
    """Serves a machine's queue over its connection.

    A worker asks for runs when it has slots for them. The first release's worker does not ask and
    starts a run on receipt, so it is sent one only just after it has answered a ping.
    """

    def __init__(
        self,
        hub: Hub,
        machine_id: str,
        presence: MachinePresence,
        require_latest_connection: Callable[[sa.Connection], None],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """`require_latest_connection` begins each transaction, and raises if it must not write."""
        self.worker_asks = False
        """Whether the worker asks for its runs with `TakeRuns`."""
        self._hub = hub
        self._machine_id = machine_id
        self._presence = presence
        self._require_latest_connection = require_latest_connection
        self._send = send
        self._sent: dispatch.SentMessages = frozenset()
        self._queue = QueueState()
        self._last_served: dict[str, float] = {}
        self._sending = asyncio.Lock()
        self._ping_due = asyncio.Event()

    async def watch(self, notifications: bus.BusSubscription) -> None:
        """Send what is pending after each notification, until cancelled."""
        while True:
            await notifications.receive(_POLL_SECONDS if self._has_runs else None)
            await self.send_pending()

    async def ping_while_busy(self) -> None:
        """Ping at once for each new run, and regularly while there are any, until cancelled."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PING_SECONDS if self._has_runs else None):
                    await self._ping_due.wait()
            self._ping_due.clear()
            new_runs = self._queue.not_admitted
            if not await self._presence.ping():
                self._ping_due.set()  # in order to notice when it wakes
                continue
            if not self.worker_asks and self._has_queued:
                await self.send_pending(TakeRuns(1, "batch"))
            if new_runs := tuple({*new_runs}.intersection(self._queue.not_admitted)):
                await self._hub.db.run_with_retry(run_queue.admit, self._machine_id, new_runs)

    def check_machine(self) -> None:
        """Have the machine pinged now."""
        self._ping_due.set()

    def run_started(self) -> None:
        """Note a run's first events, after which a worker that does not ask can take another."""
        if not self.worker_asks and self._has_queued:
            self._ping_due.set()

    async def send_pending(self, request: TakeRuns | None = None) -> None:
        """Send the messages that the worker has not had, and the runs that `request` asks for."""
        async with self._sending:
            earlier = self._queue
            messages, self._sent, self._queue, served = await self._hub.db.run_with_retry(
                self._load_pending, request
            )
            self._last_served |= dict.fromkeys(served, time.monotonic())
            if not self._has_queued:
                self._last_served.clear()
            if self._queue.not_admitted and not request:
                self._ping_due.set()
            if self.worker_asks and (request or self._queue.counts != earlier.counts):
                messages.append(replace(self._queue.counts, is_answer=bool(request)))
            for message in messages:
                if isinstance(message, StartRun):
                    message = replace(message, grace_seconds=self._hub.options.grace_seconds)
                await self._send(msgspec.json.encode(message))

    @property
    def _has_queued(self) -> bool:
        return self._queue.counts != RunsQueued()

    @property
    def _has_runs(self) -> bool:
        return bool(self._sent) or self._has_queued

    def _load_pending(
        self, db: sa.Connection, request: TakeRuns | None
    ) -> tuple[list[HubMessage], dispatch.SentMessages, QueueState, list[str]]:
        self._require_latest_connection(db)
        machine_id, served = self._machine_id, []
        if request and (self.worker_asks or run_queue.old_worker_has_room(db, machine_id)):
            served = run_queue.take(
                db, machine_id, request.count, request.lowest_priority, self._last_served
            )
        messages, sent = dispatch.pending_messages(db, machine_id, self._sent)
        return messages, sent, run_queue.read_state(db, machine_id), served
