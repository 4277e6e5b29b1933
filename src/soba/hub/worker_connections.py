"""The WebSocket connections between workers and this replica."""

import asyncio
import contextlib
import time

import msgspec
import sqlalchemy as sa
from starlette.websockets import WebSocket, WebSocketDisconnect

from soba.core import hub_protocol
from soba.core.hub_protocol import (
    CompletionChunk,
    EventBatch,
    TakeRuns,
    WorkerMessage,
    WorkerStatus,
)
from soba.hub import (
    accounts,
    bus,
    completion_relay,
    dispatch,
    late_receipts,
    machine_leases,
    machines,
    queue_deadlines,
    run_queue,
    webhook_events,
)
from soba.hub.database import DatabaseUnavailable
from soba.hub.machine_presence import MachinePresence
from soba.hub.run_sender import RunSender
from soba.hub.state import Hub
from soba.hub.websocket_ping import PingableWebSocketProtocol
from soba.hub.worker_events import WorkerEventReceiver
from soba.hub.worker_messages import OversizedBatch, decode_worker_message, refuse_batch

_SERVICE_RESTART_CODE = 1012


class _CloseConnection(Exception):
    """Raised to close a worker's WebSocket with a code and a reason."""

    def __init__(self, code: int, reason: str) -> None:
        self.code, self.reason = code, reason


class WorkerConnections:
    """Accepts and tracks this replica's workers. An idle one causes no queries of its own."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._connections: set[_WorkerConnection] = set()
        self._last_renewal = time.monotonic()

    @property
    def busy(self) -> bool:
        """Whether any connection is relaying a completion."""
        return any(connection.relay.chunk_counts for connection in self._connections)

    async def serve(self, socket: WebSocket) -> None:
        """Authenticate a worker's WebSocket, and serve it until it closes."""
        hub = self._hub
        token = socket.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            if hub.refusing_work or hub.db.unreachable:
                raise DatabaseUnavailable
            machine = await hub.db.run(machines.find_by_token, token)
        except DatabaseUnavailable:
            return await socket.close()
        await socket.accept()
        connection = _WorkerConnection(hub, socket, machine.id if machine else "")
        try:
            if not machine:
                raise _CloseConnection(
                    hub_protocol.REVOKED, "This machine is not paired, or was revoked."
                )
            self._connections.add(connection)
            with hub.workers.track_inprogress():
                await connection.serve()
        except* _CloseConnection as closes:
            close = closes.exceptions[0]
            assert isinstance(close, _CloseConnection)
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                await socket.close(close.code, close.reason)
        except* (WebSocketDisconnect, bus.BusQueueOverflow, TimeoutError):
            pass
        finally:
            self._connections.discard(connection)

    async def heartbeat(self) -> None:
        """Send each completion's heartbeat, and dismiss workers that should move elsewhere.

        A worker is dismissed once it has no completion in progress, if this replica is stopping or
        has lost its database.
        """
        cannot_serve = self._hub.refusing_work or self._hub.db.unreachable
        for connection in self._connections:
            connection.relay.heartbeat()
            if 0 in connection.relay.chunk_counts.values():  # another match could still serve it
                connection.runs.check_machine()
            if cannot_serve and not connection.relay.chunk_counts:
                connection.dismissed.set()

    async def renew_leases(self) -> None:
        """Renew the machines' leases when due, and wake any that missed a notification."""
        if not self._connections:
            return
        to_wake = await self._hub.db.run(dispatch.machines_with_pending_messages)
        if time.monotonic() - self._last_renewal > machine_leases.LEASE_SECONDS / 3:
            held = [
                (connection.machine_id, connection.id, connection.presence.last_heard)
                for connection in self._connections
                if not connection.presence.asleep
            ]
            to_wake += await self._hub.db.run(machine_leases.renew, held)
            self._last_renewal = time.monotonic()
        for machine_id in to_wake:
            self._hub.bus.deliver_locally(bus.machine_subject(machine_id))


class _WorkerConnection:
    """One worker's WebSocket: sends it runs and completions, and stores what it reports."""

    def __init__(self, hub: Hub, socket: WebSocket, machine_id: str) -> None:
        self.machine_id = machine_id
        self.id = accounts.new_id("con")
        self.relay = completion_relay.CompletionRelay(hub.bus)
        self.dismissed = asyncio.Event()
        self._hub = hub
        self._socket = socket
        self.presence = MachinePresence(
            hub, machine_id, self.id, PingableWebSocketProtocol.of(socket)
        )
        self.runs = RunSender(
            hub, machine_id, self.presence, self._require_latest_connection, self._send
        )
        self._events = WorkerEventReceiver(
            hub, machine_id, self.id, self._require_latest_connection, self._send
        )

    async def serve(self) -> None:
        """Check the worker's protocol version, then exchange messages until either side closes."""
        hub = self._hub
        first = await asyncio.wait_for(self._receive(), machine_leases.LEASE_SECONDS)
        if not isinstance(first, WorkerStatus) or first.version != hub_protocol.VERSION:
            raise _CloseConnection(
                hub_protocol.INCOMPATIBLE,
                f"This hub speaks version {hub_protocol.VERSION} of the protocol.",
            )
        self.runs.worker_asks = hub_protocol.QUEUE_FEATURE in first.features
        if not self.runs.worker_asks:
            self.relay.max_completions = run_queue.MAX_OPEN_ON_OLD_WORKER
        with (
            hub.bus.subscribe(bus.machine_subject(self.machine_id)) as notifications,
            hub.bus.subscribe(completion_relay.connection_subject(self.id)) as relayed,
        ):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._close_when_dismissed())
                    if await hub.db.run_with_retry(self._register, first):
                        # Wake the connection that this one replaces, so that it closes.
                        hub.bus.notify(bus.machine_subject(self.machine_id))
                    for cancel in await hub.db.run_with_retry(
                        late_receipts.cancels_for, self.machine_id
                    ):
                        await self._send(msgspec.json.encode(cancel))
                    # Before any acknowledgement: a worker that had been told to forget a run, and
                    # then to start it, would do it twice.
                    await self.runs.send_pending()
                    group.create_task(self._events.serve())
                    group.create_task(self._handle_messages())
                    group.create_task(self.runs.watch(notifications))
                    group.create_task(self.runs.ping_while_busy())
                    group.create_task(self._forward_relayed(relayed, group))
            finally:
                self.relay.close()
                # A machine that the hub disconnects will be back, so runs may wait for it.
                will_return = hub.closing.is_set() or self.dismissed.is_set()
                until = time.time() + (machine_leases.LEASE_SECONDS if will_return else 0)
                last_heard = self.presence.last_heard
                hub.db.run_in_background(
                    machine_leases.release_connection,
                    self.machine_id,
                    self.id,
                    last_heard if self.presence.asleep else until,
                    last_heard,
                    dismissed=will_return and not self.presence.asleep,
                )

    def _register(self, db: sa.Connection, status: WorkerStatus) -> bool:
        """Make this the machine's current connection, and return whether it replaced another."""
        earlier = machine_leases.lock_connection(db, self.machine_id)
        webhook_events.machine_connected(db, self.machine_id, self.id, self._hub.db.healthy_seconds)
        if away := machine_leases.register_connection(db, self.machine_id, self.id, status):
            queue_deadlines.machine_returned(db, self.machine_id, away)
        return bool(earlier)

    async def _close_when_dismissed(self) -> None:
        await self.dismissed.wait()
        raise _CloseConnection(_SERVICE_RESTART_CODE, "This replica cannot serve for now.")

    async def _receive(self) -> WorkerMessage | OversizedBatch | None:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return decode_worker_message(message.get("bytes") or message.get("text") or b"")

    async def _send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(data)
        except RuntimeError as error:  # it has just closed
            raise WebSocketDisconnect from error

    async def _handle_messages(self) -> None:
        hub = self._hub
        while True:
            match message := await self._receive():
                case WorkerStatus():
                    await hub.db.run_with_retry(
                        machine_leases.store_status, self.machine_id, self.id, message
                    )
                case EventBatch():
                    await self._events.receive(message)
                    if message.events and not message.first:
                        self.runs.run_started()
                case TakeRuns():
                    await self.runs.send_pending(message)
                case OversizedBatch():
                    ack = await refuse_batch(hub, self.machine_id, message)
                    await self._send(msgspec.json.encode(ack))
                case CompletionChunk():
                    self.relay.send_chunk(message)

    async def _forward_relayed(
        self, relayed: bus.BusSubscription, group: asyncio.TaskGroup
    ) -> None:
        while True:
            for message in await relayed.receive():
                header = completion_relay.read_header(message)
                if not self.relay.should_forward(header, draining=self._hub.refusing_work):
                    continue
                if header.type == "complete":
                    group.create_task(self._start_completion(header.id, message))
                else:
                    await self._send(message)

    async def _start_completion(self, completion_id: str, message: bytes) -> None:
        """Send a completion only if the machine is awake, or it would serve it on waking too."""
        if not await self.presence.ping():
            self.runs.check_machine()
            self.relay.send_chunk(completion_relay.machine_lost_chunk(completion_id))
        elif completion_id in self.relay.chunk_counts:
            await self._send(message)

    def _require_latest_connection(self, db: sa.Connection) -> None:
        """Close this connection unless it is the machine's current one.

        The row stays locked until the commit, so a replaced connection can never write.
        """
        if (latest := machine_leases.lock_connection(db, self.machine_id)) is None:
            raise _CloseConnection(hub_protocol.REVOKED, "This machine was revoked.")
        if latest != self.id:
            raise _CloseConnection(hub_protocol.REPLACED, "This machine has connected again.")
