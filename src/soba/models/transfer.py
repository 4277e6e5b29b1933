"""One HTTP exchange on libcurl, whose answer is read as it comes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import pycurl

from soba.core.errors import ModelError

MAX_RESPONSE_BYTES = 64 << 20


class Transfer:
    """Reading raises pycurl.error, or TimeoutError after `seconds` of silence."""

    def __init__(self, curl: pycurl.Curl, seconds: float) -> None:
        self.status = 0
        self.errno = 0
        """The system's reason, once a transfer that could not connect is over."""
        self.headers: dict[str, str] = {}
        self.seconds = seconds
        self._parts: list[bytes] = []
        self._room = MAX_RESPONSE_BYTES
        self._news = asyncio.Event()
        self._done: asyncio.Future[pycurl.Curl]
        curl.setopt(pycurl.HEADERFUNCTION, self._take_header)
        curl.setopt(pycurl.WRITEFUNCTION, self._take)

    async def head(self) -> None:
        """Wait for the body to begin, as a head before that may be a proxy's."""
        while not (self._parts or self._done.done()):
            await self._wait()
        if not self._parts:
            self._done.result()

    async def blocks(self) -> AsyncIterator[bytes]:
        """All that has come since the last, however many pieces it was sent in."""
        while self._parts or not self._done.done():
            if self._parts:
                parts, self._parts = self._parts, []
                yield b"".join(parts)
            else:
                await self._wait()
        if self._room < 0:
            raise ModelError("bad_response", f"its answer is over {MAX_RESPONSE_BYTES >> 20} MiB")
        self._done.result()

    async def read(self, most: int = MAX_RESPONSE_BYTES) -> bytes:
        """The body, or once it is over `most`, as much as has come."""
        data = bytearray()
        async for block in self.blocks():
            data += block
            if len(data) > most:
                break
        return bytes(data)

    async def lines(self) -> AsyncIterator[list[bytes]]:
        """Whole lines, some at a time, without their ends."""
        begun: list[bytes] = []
        after_return = False
        async for block in self.blocks():
            lines = block.splitlines()[after_return and block.startswith(b"\n") :]
            after_return = block.endswith(b"\r")
            rest = [] if block.endswith((b"\n", b"\r")) else [lines.pop()]
            if lines:
                lines[0], begun = b"".join([*begun, lines[0]]), []
                yield lines
            begun += rest
        if begun:
            yield [b"".join(begun)]

    def follow(self, done: "asyncio.Future[pycurl.Curl]") -> None:
        self._done = done
        done.add_done_callback(self._end)

    async def _wait(self) -> None:
        self._news.clear()
        async with asyncio.timeout(self.seconds):
            await self._news.wait()

    def _take_header(self, line: bytes) -> None:
        name, _, value = line.decode("latin-1").partition(":")
        if line.startswith(b"HTTP/"):
            self.status, self.headers = int(line.split()[1][:3]), {}
        elif line.strip():
            self.headers[name.lower()] = value.strip()
        else:
            self._news.set()

    def _take(self, data: bytes) -> int | None:
        self._room -= len(data)
        if self._room < 0:
            return 0  # which ends the transfer
        if data:
            self._parts.append(data)
            self._news.set()
        return None

    def _end(self, done: "asyncio.Future[pycurl.Curl]") -> None:
        if not done.cancelled():
            done.exception()  # a reader that has stopped early will never ask
        self._news.set()


@contextlib.contextmanager
def transfer(
    multi: pycurl.AsyncCurlMulti, options: Mapping[int, Any], seconds: float
) -> Iterator[Transfer]:
    with contextlib.closing(pycurl.Curl()) as curl:
        for option, value in options.items():
            curl.setopt(option, value)
        begun = Transfer(curl, seconds)
        begun.follow(multi.add_handle(curl))
        try:
            yield begun
        finally:
            begun.errno = curl.getinfo(pycurl.OS_ERRNO)
            if not multi.closed:
                with contextlib.suppress(RuntimeError):  # it has ended, and is removed already
                    multi.remove_handle(curl)
