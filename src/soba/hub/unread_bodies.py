"""Lets a client finish sending a body that the hub has answered without reading.

Closing a socket that has unread data resets it, and most clients read nothing until they have sent
everything, so they would see the reset and not the answer.
"""

import asyncio
import contextlib
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_READ_BYTES = 256 << 20
_DISCARD_SECONDS = 60
_IDLE_SECONDS = 5
_KEEP_ALIVE_BYTES = 64 << 10
"""The largest unread body after which the connection serves another request."""


class DiscardUnreadBodies:
    """ASGI middleware that sends a response at once, and ends it when the request has ended too.

    What it discards is limited in size and in time, after which the connection is closed.
    """

    def __init__(self, app: ASGIApp, closing: asyncio.Event) -> None:
        """Nothing more is read once `closing` is set."""
        self._app, self._closing = app, closing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request."""
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            length = int(headers.get("content-length", 0))
            if (is_chunked := "transfer-encoding" in headers) or length:
                is_large = is_chunked or length > _KEEP_ALIVE_BYTES
                exchange = _Exchange(receive, send, self._closing, is_large)
                receive, send = exchange.receive, exchange.send
        await self._app(scope, receive, send)


class _Exchange:
    """A request that has a body, and its response."""

    def __init__(
        self, receive: Receive, send: Send, closing: asyncio.Event, is_large: bool
    ) -> None:
        self._receive, self._send, self._closing = receive, send, closing
        self._is_large = is_large
        self._more_body = True
        self._read_bytes = 0

    async def receive(self) -> Message:
        if self._read_bytes > _MAX_READ_BYTES:
            return {"type": "http.disconnect"}
        message = await self._receive()
        self._read_bytes += len(message.get("body", b""))
        self._more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if self._more_body and message["type"] == "http.response.start":
            if self._is_large:  # or the server would itself discard the rest, with no limit
                headers = [*message["headers"], (b"connection", b"close")]
                message = {**message, "headers": headers}
        elif self._more_body and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            await self._discard_rest()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _discard_rest(self) -> None:
        started = last_read = time.monotonic()
        while self._more_body and not self._closing.is_set():
            if time.monotonic() > min(started + _DISCARD_SECONDS, last_read + _IDLE_SECONDS):
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    if (await self.receive())["type"] == "http.disconnect":
                        return
                last_read = time.monotonic()
