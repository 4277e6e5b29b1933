"""The HTTP side of the proxy: serving one connection from a sandboxed command."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from soba.config.host_entries import Destination, parse_destination
from soba.tools.network.connector import (
    HostConnection,
    HostConnector,
    HostRefused,
    HostUnreachable,
    Scheme,
    Streams,
)
from soba.tools.network.relay import relay, reset

Headers = list[tuple[bytes, bytes]]
OnProblem = Callable[[HostRefused | HostUnreachable], None]

_CHUNK_BYTES = 1 << 16
_MAX_HEAD_BYTES = 1 << 16
_IDLE_SECONDS = 60
_LINGER_SECONDS = 2
_SLOW_CONNECT_SECONDS = 1
_URL = re.compile(r"(?i)http://(?:[^/?#]*@)?([^/?#]*)([^#]*)(?:#.*)?")
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"upgrade", b"proxy-connection"}
_HOP_BY_HOP |= {b"proxy-authorization", b"proxy-authenticate"}
_FRAMING = {b"content-length", b"transfer-encoding"}


class _BadRequest(Exception):
    """A request is valid HTTP, but not one that the proxy serves."""


class _Peer:
    """One HTTP/1 connection, read and written as h11's events."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], streams: Streams) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self.reader, self.writer = streams

    async def receive(self) -> h11.Event:
        while not isinstance(event := self.http.next_event(), h11.Event):
            self.http.receive_data(await self.reader.read(_CHUNK_BYTES))
        return event

    async def send(self, event: h11.Event) -> None:
        """Send an event, and wait while the peer is behind with reading."""
        self.writer.write(self.http.send(event) or b"")
        await self.writer.drain()


class ProxyConnection:
    """Serves a client's requests: a CONNECT tunnel, or plain HTTP, each authorized by itself."""

    def __init__(
        self,
        streams: Streams,
        connector: HostConnector,
        on_problem: OnProblem,
        may_keep_alive: Callable[[], bool],
    ) -> None:
        self._may_keep_alive = may_keep_alive
        self._client = _Peer(h11.SERVER, streams)
        self._connector = connector
        self._on_problem = on_problem
        self._method = b""

    async def serve(self) -> None:
        """Serve until the client is done, and close the connection. A failure resets it."""
        writer = self._client.writer
        try:
            with suppress(OSError, h11.ProtocolError):
                await self._serve_or_explain()
                writer.close()
                await writer.wait_closed()
        finally:
            reset(writer)

    async def _serve_or_explain(self) -> None:
        try:
            await self._serve_requests()
        except (HostRefused, HostUnreachable) as error:
            self._on_problem(error)
            await self._send_error(403 if isinstance(error, HostRefused) else 502, str(error))
        except _BadRequest as error:
            await self._send_error(400, str(error))
        except h11.RemoteProtocolError as error:
            await self._send_error(error.error_status_hint, "That is not a valid HTTP/1 request.")

    async def _serve_requests(self) -> None:
        client = self._client
        while True:
            self._method = b""
            try:
                async with asyncio.timeout(_IDLE_SECONDS):
                    request = await client.receive()
            except TimeoutError:
                return
            if not isinstance(request, h11.Request):
                return
            self._method = request.method
            if request.method == b"CONNECT":
                await self._tunnel(request)
                return
            await self._forward(request)
            if client.http.our_state is not h11.DONE or client.http.their_state is not h11.DONE:
                await self._discard_input()
                return
            client.http.start_next_cycle()

    async def _connect(self, destination: Destination, scheme: Scheme) -> HostConnection:
        started = time.monotonic()
        host = await self._connector.connect(destination, scheme)
        # A client that gave up during a question may retry, and its request must not go out twice.
        if time.monotonic() - started > _SLOW_CONNECT_SECONDS and self._client.reader.at_eof():
            reset(host.writer)
            raise ConnectionAbortedError
        return host

    async def _tunnel(self, request: h11.Request) -> None:
        client, destination = self._client, _destination(request.target.decode(), None)
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise _BadRequest("A CONNECT request cannot have a body.")
        host = await self._connect(destination, "https")
        try:
            await client.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
            host.writer.write(client.http.trailing_data[0])
            await relay((client.reader, client.writer), (host.reader, host.writer))
        finally:
            reset(host.writer)

    async def _forward(self, request: h11.Request) -> None:
        """Pass one request on, over a connection of its own, which so cannot have gone stale."""
        if not (url := _URL.fullmatch(request.target.decode())):
            raise _BadRequest("Give a whole http:// URL, or use CONNECT for anything else.")
        if request.method.upper() == b"TRACE":  # its reply would show the user's proxy password
            raise _BadRequest("TRACE is not supported.")
        destination = _destination(url[1], 80)
        authority = str(destination).removesuffix(":80")
        path = url[2] if url[2].startswith("/") else f"/{url[2]}"
        # The Host header is the URL's, or an allowed host would open all that share its server.
        headers = [(b"Host", authority.encode()), *_end_to_end(request), (b"Connection", b"close")]
        host = await self._connect(destination, "http")
        if host.proxy:
            path, headers = f"http://{authority}{path}", [*headers, *host.proxy.headers]
        server = _Peer(h11.CLIENT, (host.reader, host.writer))
        try:
            head = h11.Request(method=request.method, target=path, headers=headers)
            host.writer.write(server.http.send(head))
            # Both at once, as a server may answer `Expect`, or refuse, before the body is sent.
            async with asyncio.TaskGroup() as tasks:
                upload = tasks.create_task(self._pass_request_body(server))
                await self._pass_response(server, host, destination)
                upload.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            host.writer.transport.abort()

    async def _pass_request_body(self, server: _Peer) -> None:
        client = self._client
        while client.http.their_state is h11.SEND_BODY:
            event = await client.receive()
            try:
                await server.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
            except (OSError, h11.LocalProtocolError):
                return  # the server has stopped reading, and its response says why

    async def _pass_response(
        self, server: _Peer, host: HostConnection, destination: Destination
    ) -> None:
        client = self._client
        while client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            try:
                event = await server.receive()
            except (OSError, h11.RemoteProtocolError):
                raise HostUnreachable(f"{destination} sent no complete HTTP response.") from None
            if isinstance(event, h11.Response | h11.InformationalResponse):
                if host.proxy and event.status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                    raise HostUnreachable(
                        f"Cannot reach {destination} through the user's {host.proxy.variable}: "
                        "it answered with status 407."
                    )
                if isinstance(event, h11.Response) or client.http.their_http_version != b"1.0":
                    code, headers = event.status_code, _end_to_end(event)
                    if isinstance(event, h11.Response) and not self._may_keep_alive():
                        headers.append((b"Connection", b"close"))
                    await client.send(
                        type(event)(status_code=code, headers=headers, reason=event.reason)
                    )
            else:
                await client.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())

    async def _send_error(self, status: int, message: str) -> None:
        """Answer with an error. If a response has begun, raise instead, to have it cut off."""
        client, body = self._client, f"Soba's sandbox proxy: {message}\n".encode(errors="replace")
        headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        reason = HTTPStatus(status).phrase
        await client.send(h11.Response(status_code=status, headers=headers, reason=reason))
        if self._method != b"HEAD":
            await client.send(h11.Data(body))
        await client.send(h11.EndOfMessage())
        await self._discard_input()

    async def _discard_input(self) -> None:
        """Let the client finish sending. Closing on unread input would lose it the response."""
        self._client.writer.write_eof()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._client.reader.read(_CHUNK_BYTES):
                    pass


def _destination(authority: str, default_port: int | None) -> Destination:
    try:
        return parse_destination(authority, default_port)
    except ValueError as error:
        raise _BadRequest(f"The request's host cannot be used: {error}.") from None


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers of a message that are meant for its recipient, and not for a proxy."""
    dropped = _HOP_BY_HOP | {b"host"}
    for name, value in message.headers:
        if name == b"connection":
            dropped |= {token.strip().lower() for token in value.split(b",")} - _FRAMING
        elif name == b"transfer-encoding":  # the next recipient must not go by another length
            dropped.add(b"content-length")
    return [pair for pair in message.headers.raw_items() if pair[0].lower() not in dropped]
