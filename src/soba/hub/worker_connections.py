"""A worker's connection."""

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
    HubMessage,
    WorkerMessage,
    WorkerStatus,
)
from soba.hub import accounts, bus, dispatch, machines, relay, runs
from soba.hub.database import DatabaseUnavailable
from soba.hub.state import Hub

_decode = msgspec.json.Decoder(WorkerMessage).decode
_MAX_STATUS_BYTES = 2 << 20
_RESTARTING = 1012
_LOOK_SECONDS = 10
"""For a run that the hub has ended by itself, if the nudge about that was lost."""


class _Close(Exception):
    def __init__(self, code: int, reason: str) -> None:
        self.code, self.reason = code, reason


class Links:
    """This replica's connections. An idle one costs the database nothing of its own."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._open: set[_Link] = set()
        self._renewed = time.monotonic()

    @property
    def busy(self) -> bool:
        return any(one.carrier.counts for one in self._open)

    async def serve(self, socket: WebSocket) -> None:
        hub = self._hub
        token = socket.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            if hub.leaving or hub.db.lost:
                raise DatabaseUnavailable
            machine = await hub.db.run(machines.by_token, token)
        except DatabaseUnavailable:
            return await socket.close()
        await socket.accept()
        own = _Link(hub, socket, machine.id if machine else "")
        try:
            if not machine:
                raise _Close(hub_protocol.REVOKED, "This machine is not paired, or was revoked.")
            self._open.add(own)
            with hub.workers.track_inprogress():
                await own.serve()
        except* _Close as closes:
            close = closes.exceptions[0]
            assert isinstance(close, _Close)
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                await socket.close(close.code, close.reason)
        except* (WebSocketDisconnect, bus.Overrun, TimeoutError):
            pass
        finally:
            self._open.discard(own)

    async def beat(self) -> None:
        """Also send away each machine that another replica should have, once it is idle."""
        for one in self._open:
            one.carrier.beat()
            if (self._hub.leaving or self._hub.db.lost) and not one.carrier.counts:
                one.dismissed.set()

    async def tend(self) -> None:
        """Renew the leases, and make up for any nudge that was lost."""
        if not self._open:
            return
        wake = await self._hub.db.run(dispatch.awaited)
        if time.monotonic() - self._renewed > machines.LEASE_SECONDS / 3:
            held = [(one.machine, one.id) for one in self._open]
            wake += await self._hub.db.run(machines.renew, held)
            self._renewed = time.monotonic()
        for machine_id in wake:
            self._hub.bus.deliver(bus.of_machine(machine_id))


class _Link:
    def __init__(self, hub: Hub, socket: WebSocket, machine_id: str) -> None:
        self.machine = machine_id
        self.id = accounts.new_id("con")
        self.carrier = relay.Carrier(hub.bus)
        self.dismissed = asyncio.Event()
        self._hub = hub
        self._socket = socket
        self._sent: dispatch.Sent = frozenset()

    async def serve(self) -> None:
        hub = self._hub
        first = await asyncio.wait_for(self._receive(), machines.LEASE_SECONDS)
        if not isinstance(first, WorkerStatus) or first.version != hub_protocol.VERSION:
            raise _Close(
                hub_protocol.INCOMPATIBLE,
                f"This hub speaks version {hub_protocol.VERSION} of the protocol.",
            )
        with (
            hub.bus.subscribe(bus.of_machine(self.machine)) as news,
            hub.bus.subscribe(relay.of_connection(self.id)) as passing,
        ):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._until_dismissed())
                    if await hub.db.insist(machines.connect, self.machine, self.id, first):
                        hub.bus.nudge(bus.of_machine(self.machine))  # so that the earlier one ends
                    # Before any acknowledgement: a worker that had been told to forget a run, and
                    # then to start it, would do it twice.
                    await self._look()
                    group.create_task(self._listen())
                    group.create_task(self._tell(news))
                    group.create_task(self._pass_on(passing))
            finally:
                self.carrier.close()
                # A machine that is sent away will be back, so runs may wait for it.
                sent_away = hub.closing.is_set() or self.dismissed.is_set()
                until = time.time() + machines.LEASE_SECONDS * sent_away
                hub.db.soon(machines.leave, self.machine, self.id, until)

    async def _until_dismissed(self) -> None:
        await self.dismissed.wait()
        raise _Close(_RESTARTING, "This replica cannot serve for now.")

    async def _receive(self) -> WorkerMessage | None:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        data = message.get("bytes") or message.get("text") or b""
        with contextlib.suppress(ValueError, RecursionError):
            found: WorkerMessage = _decode(data)
            # A run's row takes names from it, and PostgreSQL's text cannot hold a NUL.
            if not isinstance(found, WorkerStatus) or (
                len(data) <= _MAX_STATUS_BYTES and rb"\u0000" not in msgspec.json.encode(found)
            ):
                return found
        return None

    async def _send(self, data: bytes) -> None:
        try:
            await self._socket.send_bytes(data)
        except RuntimeError as error:  # it has just closed
            raise WebSocketDisconnect from error

    async def _listen(self) -> None:
        hub = self._hub
        while True:
            match message := await self._receive():
                case WorkerStatus():
                    await hub.db.insist(machines.report, self.machine, self.id, message)
                case EventBatch():
                    ack, run = await hub.db.insist(self._ingest, message)
                    hub.announce([run] if run else [], to_machine=False)
                    hub.count_endings([run] if run else [])
                    await self._send(msgspec.json.encode(ack))
                case CompletionChunk():
                    self.carrier.pass_back(message)

    async def _pass_on(self, passing: bus.Subscription) -> None:
        while True:
            for message in await passing.take():
                if self.carrier.admits(message, full=self._hub.leaving):
                    await self._send(message)

    async def _tell(self, news: bus.Subscription) -> None:
        while True:
            await news.take(_LOOK_SECONDS if self._sent else None)
            await self._look()

    async def _look(self) -> None:
        found, self._sent = await self._hub.db.insist(self._orders)
        for order in found:
            await self._send(msgspec.json.encode(order))

    def _orders(self, db: sa.Connection) -> tuple[list[HubMessage], dispatch.Sent]:
        self._fence(db)
        return dispatch.orders(db, self.machine, self._sent)

    def _ingest(
        self, db: sa.Connection, batch: EventBatch
    ) -> tuple[hub_protocol.EventsAck, runs.Run | None]:
        self._fence(db)
        return runs.ingest(db, self.machine, batch, self._hub.hosted)

    def _fence(self, db: sa.Connection) -> None:
        """Only the machine's latest connection may write, and it stays so until the commit."""
        if (latest := machines.hold(db, self.machine)) is None:
            raise _Close(hub_protocol.REVOKED, "This machine was revoked.")
        if latest != self.id:
            raise _Close(hub_protocol.REPLACED, "This machine has connected again.")
