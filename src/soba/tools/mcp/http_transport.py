"""The HTTP transports for an MCP server, and signing in to one with OAuth."""

import asyncio
import functools
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.oauth import OAuthApp, OAuthError, UserAuth, authorize_in_browser
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from soba.config.home import HomePaths
from soba.core.errors import SobaError
from soba.core.version import __version__
from soba.system.http import UnusableProxy, httpx_proxy
from soba.tools.mcp.message_text import decode_lines
from soba.tools.mcp.oauth_tokens import OAuthTokenStore
from soba.tools.mcp.server_config import McpServerAddress

# Starts and calls have deadlines of their own, and a stream of events may rightly be silent.
_TIMEOUT = httpx2.Timeout(30, read=None)


class McpHttpSession:
    """One session with an MCP server over HTTP.

    It refreshes saved tokens, and never asks anyone to sign in.
    """

    alive = True

    def __init__(self, address: McpServerAddress, home: HomePaths, max_message_bytes: int) -> None:
        self._address, self._home, self._max_bytes = address, home, max_message_bytes
        self._status = 200

    def failure_details(self) -> str:
        """Return text to append to an error: the last POST's status, if that was a failure."""
        return f" It answered HTTP {self._status}." if self._status >= 400 else ""

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        """Connect by Streamable HTTP or HTTP+SSE, and yield the SDK's message streams."""
        url, size = self._address.url, self._max_bytes
        await asyncio.to_thread(_ssl_context)
        auth = None if self._address.has_credentials else _auth(url, self._home)
        hooks = {"response": [self._on_response]}
        http = _client(_TextRepairer(size), auth=auth, event_hooks=hooks)
        http.headers.update(self._address.headers)
        if self._address.legacy:
            async with sse_client(
                url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=size
            ) as streams:
                yield streams
            return
        transport = streamable_http_client(
            url, http_client=http, max_sse_event_size=size, keep_open_on_network_error=True
        )
        async with http, transport as streams:
            yield streams

    async def _on_response(self, response: httpx2.Response) -> None:
        if response.request.method != "POST":
            return
        self._status = response.status_code
        # Servers that copy the reference one answer 400, not 404, to a session that they lost.
        refused = response.status_code == 400 and MCP_SESSION_ID in response.request.headers
        if refused and b"session" in (await response.aread()).lower():
            response.status_code = 404


class _ProxyRouter(httpx2.AsyncBaseTransport):
    """Chooses the proxy for each request, as OAuth calls hosts that it learns of on the way."""

    def __init__(self) -> None:
        self._transports: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            proxy = httpx_proxy(str(request.url))
        except UnusableProxy as error:
            raise httpx2.ProxyError(str(error), request=request) from None
        if proxy not in self._transports:
            self._transports[proxy] = httpx2.AsyncHTTPTransport(verify=_ssl_context(), proxy=proxy)
        return await self._transports[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


class _TextRepairer(_ProxyRouter):
    """Makes the body of each response valid Unicode."""

    def __init__(self, max_line_bytes: int) -> None:
        super().__init__()
        self._max_line_bytes = max_line_bytes

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await super().handle_async_request(request)
        response.request = request
        headers = response.headers.copy()
        for name in ("Content-Encoding", "Content-Length"):
            headers.pop(name, None)
        body = _RepairedBody(response, self._max_line_bytes)
        return httpx2.Response(
            response.status_code, headers=headers, stream=body, extensions=response.extensions
        )


class _RepairedBody(httpx2.AsyncByteStream):
    """A response's uncompressed body, by whole lines, as a chunk can end inside a character."""

    def __init__(self, response: httpx2.Response, max_line_bytes: int) -> None:
        self._response, self._max_line_bytes = response, max_line_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._response.aiter_bytes():
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if end or len(held) > self._max_line_bytes:  # the SDK reports one that is too long
                yield decode_lines(held + chunk[:end]).encode()
                held.clear()
            held += chunk[end:]
        yield decode_lines(held).encode()

    async def aclose(self) -> None:
        await self._response.aclose()


def log_in(url: str, home: HomePaths) -> None:
    """Have the user sign in with a browser, and save the tokens for this URL."""
    try:
        asyncio.run(authorize_in_browser(_auth(url, home)))
    except OAuthError as error:
        raise SobaError(f"Cannot sign in. {describe_oauth_error(error)}") from error


def describe_oauth_error(error: OAuthError) -> str:
    """Describe an OAuth failure, preferring the token store's own error to the SDK's wrapper."""
    cause = error.__cause__
    if isinstance(cause, SobaError):
        return str(cause)
    why = f": {cause}" if isinstance(cause, httpx2.TransportError) and str(cause) else ""
    return f"{str(error).rstrip('.')}{why.rstrip('.')}."


def _auth(url: str, home: HomePaths) -> UserAuth:
    app = OAuthApp("Soba", store=OAuthTokenStore(home), http_client_factory=_client)
    return app.auth(url, user_id="local")


def _client(transport: _ProxyRouter | None = None, **options: Any) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        transport=transport or _ProxyRouter(),
        headers={"User-Agent": f"soba/{__version__}"},
        timeout=_TIMEOUT,
        **options,
    )


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    """Load the certificates once: that is slow, and the SDK makes a client per OAuth request."""
    return httpx2.create_ssl_context()
