"""Opening a connection to a host under the session's rules, for the proxy and for tools."""

import asyncio
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from soba.config.host_entries import Destination
from soba.core.actions import NetworkAction
from soba.core.errors import ActionDenied, NobodyToAsk, ToolError, without_advice
from soba.core.events import Emit, HostContacted
from soba.core.protocols import ToolContext
from soba.policy.hosts import suggested_entry
from soba.policy.permissions import Permissions
from soba.policy.verdicts import Allow, Deny
from soba.tools.network.addresses import non_public_kind, resolve
from soba.tools.network.upstream import UpstreamProxy, proxy_for

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Scheme = Literal["http", "https"]

_CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 0.25
# Behind a proxy, the machine's own resolver may never answer.
_RESOLVE_BEHIND_PROXY_SECONDS = 2
_MAX_QUESTIONS = 20


class HostRefused(ToolError):
    """The rules or the user do not allow a connection. The message names the host and the fix."""

    def __init__(self, destination: Destination, reason: str, entry: object = None) -> None:
        """`entry` is what would allow the connection, if anything would."""
        refused, flag = f"The connection to {destination} was refused.", f"`--allow-host {entry}`"
        fix = f" The user can allow it with {flag}." if entry else ""
        super().__init__(f"{refused}{fix} {reason}")  # the reason can end with the user's words
        self.summary = f"{refused} To allow it, use {flag}." if entry else f"{refused} {reason}"
        """The message for the user."""


class HostUnreachable(ToolError):
    """A connection was allowed, but could not be made."""


class HostConnection(Struct, frozen=True):
    """An open connection. Its owner must close `writer`."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    proxy: UpstreamProxy | None = None
    """Set if the other end is the user's proxy, which happens only for plain HTTP.

    A request must then have the whole URL as its target, and include `proxy.headers`.
    """


class HostConnector:
    """Opens the connections of one tool call, or of one command.

    An answer about a host holds for all of its connections, and each host is recorded once.
    """

    def __init__(
        self,
        permissions: Permissions,
        context: ToolContext | None,
        tool: str,
        *,
        command: str = "",
        emit: Emit | None = None,
    ) -> None:
        """`emit` replaces the context's, for a command that may outlive its run.

        A sandboxed hook or server has no `context`. Nobody is asked for it, and it is held to the
        allowed hosts even in `full` mode.
        """
        self.asking_about: Destination | None = None
        """The destination that is waiting for the user's answer, if one is."""
        self._asking_since = self._seconds_asked = 0.0
        self._permissions = permissions
        self._context = context
        self._tool = tool
        self._command = command
        self._emit = emit or (context.emit if context else lambda event: None)
        self._answers: dict[str, ActionDenied | None] = {}
        self._asking = asyncio.Lock()
        self._recorded: set[Destination] = set()

    @property
    def seconds_asking(self) -> float:
        """How long its questions have waited for an answer, the current one included."""
        current = time.monotonic() - self._asking_since if self.asking_about else 0
        return self._seconds_asked + current

    @property
    def _is_restricted(self) -> bool:
        return self._permissions.level.restricted or not self._context

    async def connect(self, destination: Destination, scheme: Scheme) -> HostConnection:
        """Authorize `destination`, and connect to it. Raises HostRefused or HostUnreachable.

        For `https` the connection carries any bytes to the host, and TLS is left to the caller.
        An unlisted port of localhost is the one that sandboxed commands see, if anything is there.
        """
        if destination.is_localhost and (streams := await self._connect_in_sandbox(destination)):
            return HostConnection(*streams)
        await self.authorize(destination)
        try:
            proxy = proxy_for(destination, scheme)
        except ValueError as error:
            raise HostUnreachable(f"Cannot reach {destination}: the user's {error}.") from None
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if proxy:
                    return await self._connect_through(proxy, destination, scheme)
                addresses = await self._checked_addresses(destination)
                self._record(destination)
                return HostConnection(*await _connect_to_first(addresses, destination.port))
        except OSError as error:
            via = f" through the user's {proxy.variable}" if proxy else ""
            raise HostUnreachable(f"Cannot reach {destination}{via}: {_explain(error)}.") from None

    async def authorize(self, destination: Destination) -> None:
        """Apply the policy as it is now, and ask if it says so. Raises HostRefused."""
        action = NetworkAction(self._tool, destination.host, destination.port, self._command)
        is_settled, entry = self._is_settled(action, destination), suggested_entry(destination)
        if not self._context and not self._permissions.hosts.covers(destination):
            raise HostRefused(destination, "It is not in network.allow.", entry)
        if is_settled:
            return
        assert self._context
        async with self._asking:
            if self._is_settled(action, destination):
                return
            if len(self._answers) >= _MAX_QUESTIONS:
                reason = f"The user was already asked about {_MAX_QUESTIONS} hosts."
                raise HostRefused(destination, reason, entry)
            self.asking_about, self._asking_since = destination, time.monotonic()
            try:
                await self._context.authorize(action)
                self._answers[entry] = None
            except NobodyToAsk as error:  # a later run can ask
                raise HostRefused(destination, error.reason, entry) from None
            except ActionDenied as error:
                self._answers[entry] = error
            finally:
                self._seconds_asked, self.asking_about = self.seconds_asking, None
        self._is_settled(action, destination)  # the mode can have changed meanwhile

    def _is_settled(self, action: NetworkAction, destination: Destination) -> bool:
        """Whether the policy or an earlier answer allows it. A denial raises HostRefused."""
        verdict, entry = self._permissions.decide(action), suggested_entry(destination)
        if isinstance(verdict, Deny):
            raise HostRefused(destination, verdict.reason)
        if isinstance(verdict, Allow):
            return True
        if denial := self._answers.get(entry):
            raise HostRefused(
                destination, without_advice(denial.reason) or "The user said no.", entry
            )
        return entry in self._answers

    async def _connect_in_sandbox(self, destination: Destination) -> Streams | None:
        """Connect to the session's own localhost, unless the machine's is meant."""
        permissions = self._permissions
        if not self._is_restricted or destination.port in permissions.open_local_ports():
            return None
        if not (network := await permissions.command_view.find_network()):
            return None
        for address in _localhost_addresses(destination):
            with suppress(OSError):
                opened = network.open_socket(_family(address))
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await _connect(opened, address, destination.port)
                return await asyncio.open_connection(sock=opened)
        # A command that waits for its own server to start must not set off a question.
        if self._command and not permissions.hosts.covers(destination):
            raise HostUnreachable(
                f"Nothing listens on {destination} in the sandbox. For a service on the machine, "
                f"the user can pass `--allow-host {suggested_entry(destination)}`."
            )
        return None

    async def _checked_addresses(self, destination: Destination) -> list[str]:
        """Resolve an allowed destination, and keep the addresses that it may lead to."""
        if destination.is_localhost:
            return _localhost_addresses(destination)
        if destination.address:
            return [destination.host]
        addresses = await resolve(destination.host)
        if not self._is_restricted:
            return addresses
        allowed, refused = [], []
        for address in addresses:
            resolved = Destination(address, destination.port)
            kind = non_public_kind(ipaddress.ip_address(address))
            if kind and not self._permissions.hosts.covers(resolved):
                refused.append((resolved, kind))
            else:
                allowed.append(address)
        if refused and not allowed:
            resolved, kind = refused[0]
            if ipaddress.ip_address(resolved.host).is_unspecified:  # which no entry can list
                reason = f"It resolves to {resolved.host}, as a name that DNS blocks does."
                raise HostRefused(destination, reason)
            reason = f"It resolves to {resolved.host}, {kind}, which must be listed too."
            raise HostRefused(destination, reason, resolved)
        return allowed

    async def _connect_through(
        self, proxy: UpstreamProxy, destination: Destination, scheme: Scheme
    ) -> HostConnection:
        # The proxy gets the name, as it may filter by it, and may know names that we do not.
        with suppress(OSError):
            async with asyncio.timeout(_RESOLVE_BEHIND_PROXY_SECONDS):
                await self._checked_addresses(destination)
        self._record(destination)
        reader, writer = await _connect_to_first(
            await resolve(proxy.destination.host), proxy.destination.port
        )
        try:
            if proxy.uses_tls:
                import ssl

                context = ssl.create_default_context()
                await writer.start_tls(context, server_hostname=proxy.destination.host)
            if scheme == "http":
                return HostConnection(reader, writer, proxy)
            await _open_tunnel(reader, writer, proxy, destination)
        except BaseException:
            writer.transport.abort()
            raise
        return HostConnection(reader, writer)

    def _record(self, destination: Destination) -> None:
        if destination not in self._recorded:
            self._recorded.add(destination)
            call_id = self._context.call_id if self._context else ""
            self._emit(HostContacted(call_id=call_id, host=destination.host, port=destination.port))


def _localhost_addresses(destination: Destination) -> list[str]:
    return [destination.host] if destination.address else ["127.0.0.1", "::1"]


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


async def _connect(opened: socket.socket, address: str, port: int) -> socket.socket:
    """Connect a socket to a numeric address, or close it."""
    try:
        opened.setblocking(False)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await asyncio.get_running_loop().sock_connect(opened, (address, port))
    except BaseException:
        opened.close()
        raise
    return opened


async def _connect_to_first(addresses: Sequence[str], port: int) -> Streams:
    """Connect to whichever address answers first, giving each a head start over the next."""

    async def attempt(address: str) -> socket.socket:
        return await _connect(socket.socket(_family(address)), address, port)

    waiting, attempts = list(addresses), set[asyncio.Task[socket.socket]]()
    failure: BaseException = OSError("it has no address")
    try:
        while waiting or attempts:
            if waiting:
                attempts.add(asyncio.create_task(attempt(waiting.pop(0))))
            done, _ = await asyncio.wait(
                attempts,
                timeout=_NEXT_ADDRESS_SECONDS if waiting else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for task in done:
                attempts.remove(task)
                if not (error := task.exception()):
                    return await asyncio.open_connection(sock=task.result())
                if not isinstance(failure, ConnectionError):  # which says more than a lack of IPv6
                    failure = error
        raise failure
    finally:
        for task in attempts:
            if not task.cancel() and not task.exception():
                task.result().close()


async def _open_tunnel(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    proxy: UpstreamProxy,
    destination: Destination,
) -> None:
    """Ask the user's proxy for a tunnel, and leave all that follows its reply in `reader`."""
    import h11

    client, target = h11.Connection(h11.CLIENT), str(destination).encode()
    request = h11.Request(
        method="CONNECT", target=target, headers=[(b"Host", target), *proxy.headers]
    )
    writer.write(client.send(request) + client.send(h11.EndOfMessage()))
    try:
        while not isinstance(reply := client.next_event(), h11.Response):
            if reply is h11.NEED_DATA:
                client.receive_data(await reader.readline())
    except (h11.ProtocolError, ValueError):
        raise OSError("it did not answer in HTTP") from None
    if not 200 <= reply.status_code < 300:
        raise OSError(f"it answered with status {reply.status_code}")


def _explain(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the name could not be resolved"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionError) and error.errno:  # asyncio's own text has no reason
        return os.strerror(error.errno).lower()
    return str(error)
