"""JSON-RPC over a language server's standard input and output.

pygls is not used: importing its client takes a quarter of the time that an edit may be delayed.
"""

import asyncio
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

T = TypeVar("T")

MAX_MESSAGE_BYTES = 8 << 20
_MAX_UNSENT_BYTES = 64 << 20
_MAX_HEADER_LINES = 100
_MESSAGES_BETWEEN_PAUSES = 100
_METHOD_NOT_FOUND = -32601
_NULL = Raw(b"null")


class ConnectionLost(Exception):
    """The server has exited, or does not follow the protocol. The message says which."""


class RequestFailed(Exception):
    """The server answered a request with an error, or with a result of the wrong shape."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class _Error(Struct):
    code: int = 0
    message: str = ""


class _Message(Struct):
    id: int | str | None = None
    method: str | None = None
    params: Raw = _NULL
    result: Raw = _NULL
    error: _Error | None = None


class Connection:
    """The client's end of a connection. Its owner must call `close`."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        handle: Callable[[str, Raw], object],
    ) -> None:
        """`handle` gets the server's requests and notifications, and returns a request's result.

        It raises LookupError for a method that it does not know.
        """
        self.lost = ""
        """Why the connection has ended. It is empty until then."""
        self._reader, self._writer, self._handle = reader, writer, handle
        self._ids = itertools.count(1)
        self._pending: dict[int | str | None, asyncio.Future[_Message | None]] = {}
        self._reading = asyncio.create_task(self._read_messages())

    def notify(self, method: str, params: object) -> None:
        """Send a notification. This never waits, even for a server that has stopped reading."""
        self._send(method=method, params=params)

    async def request(self, method: str, params: object, kind: type[T]) -> T:
        """Send a request and return its result. Raises ConnectionLost or RequestFailed."""
        self.require_open()
        number = next(self._ids)
        answer = self._pending[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(id=number, method=method, params=params)
            message = await answer
        except asyncio.CancelledError:
            self.notify("$/cancelRequest", {"id": number})
            raise
        finally:
            del self._pending[number]
        if message is None:
            raise ConnectionLost(self.lost)
        if message.error:
            raise RequestFailed(message.error.message, message.error.code)
        try:
            return msgspec.json.decode(message.result, type=kind)
        except (ValueError, msgspec.DecodeError) as error:
            raise RequestFailed(f"its answer is malformed: {error}") from error

    def require_open(self) -> None:
        """Raise ConnectionLost if the connection has ended."""
        if self.lost:
            raise ConnectionLost(self.lost)

    async def close(self) -> None:
        """Stop reading, and fail the requests that are waiting."""
        self._lose("it was stopped")
        self._reading.cancel()
        await asyncio.wait([self._reading])

    def _send(self, **fields: Any) -> None:
        if self._writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self._lose("it does not read its input")
        if not (self.lost or self._writer.is_closing()):
            body = msgspec.json.encode({"jsonrpc": "2.0", **fields})
            self._writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

    def _lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        for answer in self._pending.values():
            if not answer.done():
                answer.set_result(None)

    async def _read_messages(self) -> None:
        try:
            while not self.lost:
                for _ in range(_MESSAGES_BETWEEN_PAUSES):
                    self._dispatch(msgspec.json.decode(await self._read_body(), type=_Message))
                    await asyncio.sleep(0)
                await asyncio.sleep(0.01)  # a server that writes without pause must not occupy Soba
        except (asyncio.IncompleteReadError, OSError):
            self._lose("it exited")
        except ConnectionLost as error:
            self._lose(str(error))
        except (ValueError, RecursionError, msgspec.DecodeError, asyncio.LimitOverrunError):
            self._lose("its output is not the Language Server Protocol")

    async def _read_body(self) -> bytes:
        """Read the next message's body, passing over a banner or log lines before its header."""
        length = None
        for _ in range(_MAX_HEADER_LINES):
            line = await self._reader.readuntil(b"\n")
            if header := re.search(rb"(?i)content-length: *(\d+)\s*$", line):
                length = int(header[1])
            elif length is not None and not line.strip():
                if length > MAX_MESSAGE_BYTES:
                    raise ConnectionLost(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")
                return await self._reader.readexactly(length)
        raise ValueError("There is no header.")

    def _dispatch(self, message: _Message) -> None:
        if message.method is None:
            if (answer := self._pending.get(message.id)) and not answer.done():
                answer.set_result(message)
            return
        try:
            reply = {"result": self._handle(message.method, message.params)}
        except LookupError:
            reply = {"error": _Error(_METHOD_NOT_FOUND, "Soba does not support this request.")}
        if message.id is not None:
            self._send(id=message.id, **reply)
