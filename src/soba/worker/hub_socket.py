"""One open WebSocket to a hub."""

import asyncio
import contextlib

import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from soba.core.hub_protocol import WorkerMessage
from soba.worker.sleep_detection import sleep_count


class HubSocket:
    """Sends messages to a hub, and knows whether those from it may be left over from a sleep."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._sleeps = sleep_count()

    @property
    def may_be_stale(self) -> bool:
        """Whether the machine has slept since the connection was last known to be open."""
        return sleep_count() != self._sleeps

    async def send(self, message: WorkerMessage) -> None:
        """Send a message, or drop it if the connection has closed, as the receiver will notice."""
        with contextlib.suppress(ConnectionClosed):
            await self._socket.send(msgspec.json.encode(message))

    async def confirm_open(self) -> bool:
        """Return whether the hub still has this connection. After a sleep, that takes a ping."""
        try:
            while self.may_be_stale:
                sleeps = sleep_count()
                await (await self._socket.ping())
                await asyncio.sleep(0)  # for the messages that came before the answer
                self._sleeps = sleeps
        except ConnectionClosed:
            return False
        return True
