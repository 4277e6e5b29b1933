"""A completion's stream as an HTTP response, which stays open through the model's silences."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import StreamingResponse
from starlette.types import Send

KEEP_ALIVE_SECONDS = 15.0


class EventStreamResponse(StreamingResponse):
    """Server-sent events, with keep-alives between them that the format's clients skip."""

    def __init__(
        self, events: AsyncIterator[bytes], headers: dict[str, str], keep_alive: bytes
    ) -> None:
        """Each of `events` must be whole, as a keep-alive may follow any of them."""
        super().__init__(events, 200, headers | {"X-Accel-Buffering": "no"}, "text/event-stream")
        self._keep_alive = keep_alive

    async def stream_response(self, send: Send) -> None:
        """Send the events. Keep-alives go by the clock alone, so they cost an event nothing."""
        keeping_alive = asyncio.create_task(self._send_keep_alives(send))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for event in self.body_iterator:
                await send({"type": "http.response.body", "body": event, "more_body": True})
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body"})

    async def _send_keep_alives(self, send: Send) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await send({"type": "http.response.body", "body": self._keep_alive, "more_body": True})
