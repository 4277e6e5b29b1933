"""One HTTP request on libcurl, whose response is read asynchronously as it arrives."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import pycurl

from soba.core.errors import ModelError

MAX_RESPONSE_BYTES = 64 << 20


class HttpTransfer:
    """The response to an HTTP request in progress.

    Reading raises pycurl.error, or TimeoutError after `idle_seconds` with no data.
    """

    def __init__(self, curl: pycurl.Curl, idle_seconds: float) -> None:
        self.status = 0
        self.errno = 0
        """The OS error number of a failure to connect, set when the transfer is closed."""
        self.headers: dict[str, str] = {}
        self.idle_seconds = idle_seconds
        self._parts: list[bytes] = []
        self._remaining_bytes = MAX_RESPONSE_BYTES
        self._activity = asyncio.Event()
        self._done: asyncio.Future[pycurl.Curl]
        curl.setopt(pycurl.HEADERFUNCTION, self._on_header)
        curl.setopt(pycurl.WRITEFUNCTION, self._on_data)

    async def wait_for_body(self) -> None:
        """Wait until the body begins or the transfer ends, when the headers are final.

        Headers that arrive earlier may be a proxy's.
        """
        while not (self._parts or self._done.done()):
            await self._wait_for_activity()
        if not self._parts:
            self._done.result()

    async def blocks(self) -> AsyncIterator[bytes]:
        """Yield the body in blocks, each holding all that has arrived since the last."""
        while self._parts or not self._done.done():
            if self._parts:
                parts, self._parts = self._parts, []
                yield b"".join(parts)
            else:
                await self._wait_for_activity()
        if self._remaining_bytes < 0:
            raise ModelError("bad_response", f"its answer is over {MAX_RESPONSE_BYTES >> 20} MiB")
        self._done.result()

    async def read(self, max_bytes: int = MAX_RESPONSE_BYTES) -> bytes:
        """Read the whole body, or stop with what has arrived once that exceeds `max_bytes`."""
        data = bytearray()
        async for block in self.blocks():
            data += block
            if len(data) > max_bytes:
                break
        return bytes(data)

    async def lines(self) -> AsyncIterator[list[bytes]]:
        """Yield the body as batches of complete lines, without their line endings."""
        partial: list[bytes] = []
        after_return = False
        async for block in self.blocks():
            lines = block.splitlines()
            if after_return and block.startswith(b"\n"):  # a CRLF that was split between blocks
                del lines[0]
            after_return = block.endswith(b"\r")
            rest = [] if block.endswith((b"\n", b"\r")) else [lines.pop()]
            if lines:
                lines[0], partial = b"".join([*partial, lines[0]]), []
                yield lines
            partial += rest
        if partial:
            yield [b"".join(partial)]

    def attach(self, done: "asyncio.Future[pycurl.Curl]") -> None:
        """Set the future that completes when libcurl ends the transfer. Call before reading."""
        self._done = done
        done.add_done_callback(self._on_done)

    async def _wait_for_activity(self) -> None:
        self._activity.clear()
        async with asyncio.timeout(self.idle_seconds):
            await self._activity.wait()

    def _on_header(self, line: bytes) -> None:
        name, _, value = line.decode("latin-1").partition(":")
        if line.startswith(b"HTTP/"):
            self.status, self.headers = int(line.split()[1][:3]), {}
        elif line.strip():
            self.headers[name.lower()] = value.strip()
        else:
            self._activity.set()

    def _on_data(self, data: bytes) -> int | None:
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            return 0  # libcurl aborts the transfer
        if data:
            if not self._parts:  # the reader waits only when it has taken them all
                self._activity.set()
            self._parts.append(data)
        return None

    def _on_done(self, done: "asyncio.Future[pycurl.Curl]") -> None:
        if not done.cancelled():
            done.exception()  # mark it as retrieved, as the reader may have stopped early
        self._activity.set()


@contextlib.contextmanager
def start_transfer(
    multi: pycurl.AsyncCurlMulti, options: Mapping[int, Any], idle_seconds: float
) -> Iterator[HttpTransfer]:
    """Start a request with these curl `options`, and abort it if the block ends first."""
    with contextlib.closing(pycurl.Curl()) as curl:
        for option, value in options.items():
            curl.setopt(option, value)
        response = HttpTransfer(curl, idle_seconds)
        response.attach(multi.add_handle(curl))
        try:
            yield response
        finally:
            response.errno = curl.getinfo(pycurl.OS_ERRNO)
            if not multi.closed:
                with contextlib.suppress(RuntimeError):  # it has ended, and is removed already
                    multi.remove_handle(curl)
