"""Carries bus messages between replicas over NATS.

A message is split into frames that fit NATS's payload limit. It arrives whole and at most once, or
not at all.
"""

import asyncio
import contextlib
import functools
import logging
import os
import struct
from collections.abc import AsyncIterator, Awaitable, Callable

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from soba.core.errors import ConfigError
from soba.hub.bus import MessageBus

_FRAME_HEADER = struct.Struct("!8sIII")
"""The sender's replica id, its message number, the frame's offset and the message's length."""

_CONNECT_SECONDS = 5
_REPLACE_CLIENT_SECONDS = 10
_MAX_QUEUED_BYTES = 128 << 20
_log = logging.getLogger("soba.hub")


@contextlib.asynccontextmanager
async def nats_transport(bus: MessageBus, addresses: str) -> AsyncIterator[None]:
    """Connect a bus to NATS for the duration of an `async with` block.

    `addresses` is one URL, or a comma-separated list of one NATS cluster's URLs.
    """
    servers = [address.strip() for address in addresses.split(",")]
    if not all(server.startswith(("nats://", "tls://")) for server in servers):
        raise ConfigError("--nats takes a nats:// or tls:// URL.")
    transport = _NatsTransport(bus, servers)
    await transport.connect()
    task = asyncio.create_task(transport.run())
    bus.transport = transport
    try:
        yield
    finally:
        bus.transport = None
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(transport.operations.join(), 1)
        task.cancel()
        await transport.close()


class _NatsTransport:
    """A `ClusterTransport` that queues its calls and performs them in order on a NATS client."""

    def __init__(self, bus: MessageBus, servers: list[str]) -> None:
        self.operations: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._bus = bus
        self._servers = servers
        self._subjects: set[str] = set()
        self._client = Client()
        self._replica_id = os.urandom(8)
        self._message_number = self._queued_bytes = 0
        self._subscriptions: dict[str, Subscription] = {}
        self._last_error = "it does not answer"

    async def connect(self) -> None:
        """Connect a new client, raising `ConfigError` if NATS cannot be reached."""

        async def on_error(error: Exception) -> None:
            self._last_error = str(error) or self._last_error

        async def on_disconnect() -> None:
            if not self._client.is_closed:
                _log.warning("NATS cannot be reached. Runs continue, more slowly.")

        self._client = Client()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self._client.connect(
                    self._servers,
                    name="soba hub",
                    no_echo=True,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=1,
                    ping_interval=5,
                    error_cb=on_error,
                    disconnected_cb=on_disconnect,
                )
        except TimeoutError:
            raise ConfigError(f"Cannot reach NATS: {self._last_error}.") from None
        except (errors.Error, ValueError):  # their messages could contain the password
            raise ConfigError("--nats is not a valid URL.") from None

    async def close(self) -> None:
        """Close the client, ignoring connection errors."""
        with contextlib.suppress(errors.Error, OSError):
            await asyncio.wait_for(self._client.close(), 1)

    @property
    def connected(self) -> bool:
        """Whether the client is connected to a NATS server now."""
        return self._client.is_connected

    def send(self, subject: str, message: bytes) -> None:
        """Queue a message, or drop it if NATS is unreachable or the queue is full."""
        if self.connected and self._queued_bytes < _MAX_QUEUED_BYTES:
            self._queued_bytes += len(message)
            self.operations.put_nowait(functools.partial(self._send, subject, message))

    def subscribe(self, subject: str) -> None:
        """Queue a subscription, and remember it for any replacement client."""
        self._subjects.add(subject)
        self.operations.put_nowait(functools.partial(self._subscribe, subject))

    def unsubscribe(self, subject: str) -> None:
        """Queue the end of a subscription."""
        self._subjects.discard(subject)
        self.operations.put_nowait(functools.partial(self._unsubscribe, subject))

    async def run(self) -> None:
        """Perform queued operations until cancelled, replacing a client that stays offline.

        The client reconnects by itself, unless it is stuck on unsent data or has given up.
        """
        while True:
            processing, offline_seconds = asyncio.create_task(self._process_operations()), 0
            try:
                while (
                    offline_seconds := 0 if self.connected else offline_seconds + 1
                ) < _REPLACE_CLIENT_SECONDS:
                    await asyncio.sleep(1)
            finally:
                processing.cancel()
            await self.close()
            while True:
                with contextlib.suppress(ConfigError):
                    await self.connect()
                    break
                await asyncio.sleep(1)
            self.operations, self._queued_bytes, self._subscriptions = asyncio.Queue(), 0, {}
            for subject in self._subjects:
                self.subscribe(subject)

    async def _process_operations(self) -> None:
        while True:
            operation = await self.operations.get()
            with contextlib.suppress(errors.Error, OSError):  # the bus tolerates a lost message
                await operation()
            self.operations.task_done()

    async def _send(self, subject: str, message: bytes) -> None:
        self._queued_bytes -= len(message)
        self._message_number = (self._message_number + 1) % 2**32
        frame_bytes = self._client.max_payload - _FRAME_HEADER.size
        for offset in range(0, len(message) or 1, frame_bytes):
            header = _FRAME_HEADER.pack(
                self._replica_id, self._message_number, offset, len(message)
            )
            await self._client.publish(
                f"soba.{subject}", header + message[offset : offset + frame_bytes]
            )

    async def _subscribe(self, subject: str) -> None:
        partial: dict[bytes, tuple[int, bytearray]] = {}
        client = self._client

        async def receive(frame: Msg) -> None:
            if client is not self._client:  # a replaced client must not deliver twice
                return
            sender, number, offset, length = _FRAME_HEADER.unpack_from(frame.data)
            partial_number, data = partial.pop(sender, (number, bytearray()))
            if not offset:
                data = bytearray()
            elif (partial_number, len(data)) != (number, offset):
                return
            data += frame.data[_FRAME_HEADER.size :]
            if len(data) < length:
                partial[sender] = number, data
            else:
                self._bus.deliver_locally(subject, bytes(data))

        self._subscriptions[subject] = await self._client.subscribe(f"soba.{subject}", cb=receive)

    async def _unsubscribe(self, subject: str) -> None:
        if subscription := self._subscriptions.pop(subject, None):
            await subscription.unsubscribe()
