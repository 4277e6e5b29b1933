"""One GET request over a connection that the host rules have opened.

An httpx client would look the name up again, and would keep cookies and read credentials. So this
gives the open connection to httpcore, and uses httpx only for trust and to decode the response.
"""

import asyncio

import httpcore2
import httpx2

from soba.core.version import __version__
from soba.tools.network.connector import HostConnection
from soba.tools.web_fetch.urls import WebUrl

REQUEST_ERRORS = (OSError, httpcore2.ProtocolError, httpx2.DecodingError)
"""What `send_get`, or reading its response, raises if the server or the network fails."""

_HEADERS = (
    (b"User-Agent", f"Soba/{__version__}".encode()),
    (b"Accept", b"text/markdown, text/html;q=0.9, */*;q=0.8"),
    (b"Accept-Encoding", b"gzip"),
    (b"Connection", b"close"),
)


async def send_get(url: WebUrl, connection: HostConnection) -> httpx2.Response:
    """Request `url`, and return the response with its body unread."""
    host = url.destination.host
    stream = _Stream(connection.reader, connection.writer.transport)
    if url.scheme == "https":
        stream = await _start_tls(connection.writer.transport, host)
    proxy = connection.proxy
    request = httpcore2.Request(
        "GET",
        httpcore2.URL(
            scheme=url.scheme,
            host=host,
            port=url.destination.port,
            target=str(url) if proxy else url.target,
        ),
        headers=[(b"Host", url.authority.encode()), *_HEADERS, *(proxy.headers if proxy else ())],
    )
    client = httpcore2.AsyncHTTP11Connection(request.url.origin, stream)
    response = await client.handle_async_request(request)
    return httpx2.Response(
        response.status, headers=response.headers, content=response.aiter_stream()
    )


class _Stream(httpcore2.AsyncNetworkStream):
    """A connection, with the methods that httpcore calls. Its owner limits the time."""

    def __init__(self, reader: asyncio.StreamReader, transport: asyncio.WriteTransport) -> None:
        self._reader = reader
        self._transport = transport

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        await asyncio.sleep(0)  # the reader does not yield while it has bytes
        return await self._reader.read(max_bytes)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            self._transport.write(buffer)

    async def aclose(self) -> None:
        self._transport.abort()


async def _start_tls(transport: asyncio.WriteTransport, host: str) -> _Stream:
    # The reader is new, so that bytes which came before the handshake cannot pass for the host's.
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    trust = await asyncio.to_thread(httpx2.create_ssl_context)
    if transport.is_closing():
        raise ConnectionResetError
    loop = asyncio.get_running_loop()
    if not (secured := await loop.start_tls(transport, protocol, trust, server_hostname=host)):
        raise ConnectionResetError
    protocol.connection_made(secured)
    return _Stream(reader, secured)
