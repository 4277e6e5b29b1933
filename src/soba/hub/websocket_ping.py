"""Lets the hub ping a worker's WebSocket on demand, which ASGI has no message for."""

import asyncio
import os
import time
from typing import Any

from starlette.websockets import WebSocket
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request
from websockets.protocol import State

SILENCE_SECONDS = 4
"""How long a machine may leave a ping unanswered before it counts as asleep."""

_EXTENSION = "soba.ping"
_TICK_SECONDS = 0.25


class PingableWebSocketProtocol(WebSocketsSansIOProtocol):
    """Uvicorn's WebSocket protocol, with `ping`. Every worker answers one, whatever its release."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.last_heard = time.time()
        """When any byte last came from the worker."""
        self._pongs: dict[bytes, asyncio.Future[None]] = {}

    @staticmethod
    def of(socket: WebSocket) -> "PingableWebSocketProtocol":
        """Return the protocol object that carries a WebSocket."""
        protocol: PingableWebSocketProtocol = socket.scope["extensions"][_EXTENSION]["protocol"]
        return protocol

    async def ping(self) -> bool:
        """Return True at the worker's answer, or False after `SILENCE_SECONDS` with no sign of it.

        Time does not count while bytes move either way, as a large message delays the answer on a
        slow line. Nor does it while this replica is not reading, or is itself frozen.
        """
        self._pongs[payload := os.urandom(8)] = pong = self.loop.create_future()
        try:
            if self.conn.state is State.OPEN and not self.transport.is_closing():
                self.conn.send_ping(payload)
                self.transport.write(b"".join(self.conn.data_to_send()))
            silent_ticks = 0
            while not pong.done() and silent_ticks * _TICK_SECONDS < SILENCE_SECONDS:
                heard, unsent = self.last_heard, self.transport.get_write_buffer_size()
                await asyncio.wait([pong], timeout=_TICK_SECONDS)
                if self.last_heard != heard or self.transport.get_write_buffer_size() < unsent:
                    silent_ticks = 0
                elif not self.read_paused:
                    silent_ticks += 1
            return pong.done()
        finally:
            del self._pongs[payload]

    def handle_connect(self, event: Request) -> None:
        """Start the application, with this object in its scope."""
        super().handle_connect(event)
        if self.response.status_code == 101:
            self.scope["extensions"][_EXTENSION] = {"protocol": self}

    def data_received(self, data: bytes) -> None:
        """Note the time, and parse the bytes."""
        self.last_heard = time.time()
        super().data_received(data)

    def handle_pong(self, event: Frame) -> None:
        """Wake the `ping` that this answers. Other pongs answer Uvicorn's own keepalive."""
        if not (pong := self._pongs.get(bytes(event.data))):
            super().handle_pong(event)
        elif not pong.done():
            pong.set_result(None)
