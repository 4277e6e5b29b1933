"""Forwarding TCP ports from one network's localhost to the same ports on another's."""

import asyncio
import errno
import resource
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

from soba.tools.network.relay import relay, reset

OpenSocket = Callable[[socket.AddressFamily], socket.socket]
"""Makes a TCP socket in one network."""

_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_ACCEPT_RETRY_SECONDS = 0.1
_MAX_CONNECTIONS = 4096


class LoopbackForwarder:
    """Listens on loopback ports in the `source` network, and connects to them in `target`.

    `allows` is asked about the port at each connection. `on_attempt` is then told the port, and
    whether anything took the connection in `target`. Its owner must call `aclose`.
    """

    def __init__(
        self,
        source: OpenSocket,
        target: OpenSocket,
        allows: Callable[[int], bool],
        on_attempt: Callable[[int, bool], None] = lambda port, connected: None,
    ) -> None:
        self._source, self._target = source, target
        self._allows, self._on_attempt = allows, on_attempt
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[int, list[socket.socket]] = {}
        self._connections: dict[asyncio.Task[None], int] = {}
        # A connection takes two descriptors, and a session has two forwarders. A third of the
        # descriptors must stay free for the rest of Soba.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = min(descriptors // 6, _MAX_CONNECTIONS)

    @property
    def ports(self) -> set[int]:
        """The ports that it listens on."""
        return set(self._listeners)

    def listen(self, port: int) -> None:
        """Listen on 127.0.0.1 and, if there is IPv6, on ::1. Raises OSError.

        It takes both or neither, or else `localhost` could lead to two different servers.
        """
        listeners = []
        with ExitStack() as on_failure:
            for family, address in _LOOPBACK.items():
                try:
                    with ExitStack() as unbound:
                        listener = unbound.enter_context(self._source(family))
                        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                        listener.bind((address, port))
                        listener.listen(socket.SOMAXCONN)
                        listener.setblocking(False)
                        on_failure.push(unbound.pop_all())
                    listeners.append(listener)
                except OSError as error:
                    if family == socket.AF_INET or error.errno not in _NO_IPV6:
                        raise
            on_failure.pop_all()
        self._listeners[port] = listeners
        for listener in listeners:
            self._start_accepting(listener, port)

    def release(self, port: int) -> None:
        """Stop listening on a port, and let its connections finish."""
        for listener in self._listeners.pop(port, ()):
            self._loop.remove_reader(listener)
            listener.close()

    def close_disallowed(self) -> None:
        """Release the ports that are no longer allowed, and reset their connections."""
        for port in self.ports:
            if not self._allows(port):
                self.release(port)
        for task, port in self._connections.items():
            if not (self._allows(port) or task.cancelling()):
                task.cancel()

    async def aclose(self) -> None:
        """Release every port, and reset every connection."""
        for port in self.ports:
            self.release(port)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _start_accepting(self, listener: socket.socket, port: int) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener, port)

    def _accept(self, listener: socket.socket, port: int) -> None:
        try:
            accepted = listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # out of descriptors or memory, while the listener stays readable
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._start_accepting, listener, port)
            return
        task = self._loop.create_task(self._forward(accepted, port))
        self._connections[task] = port
        task.add_done_callback(self._connections.pop)
        task.add_done_callback(lambda _: accepted.close())  # it can be cancelled before it starts

    async def _forward(self, accepted: socket.socket, port: int) -> None:
        with suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = await asyncio.open_connection(sock=accepted)
            try:
                if not self._allows(port) or len(self._connections) > self._max_connections:
                    return
                connected = await self._connect(port, accepted.family)
                self._on_attempt(port, bool(connected))
                if connected:
                    await relay(client, await asyncio.open_connection(sock=connected))
            finally:
                reset(client[1])

    async def _connect(self, port: int, preferred: int) -> socket.socket | None:
        """Connect over the `preferred` family or else the other, as many servers bind only one."""
        for family in sorted(_LOOPBACK, key=lambda family: family != preferred):
            with suppress(OSError), ExitStack() as on_failure:
                opened = on_failure.enter_context(self._target(family))
                opened.setblocking(False)
                opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.sock_connect(opened, (_LOOPBACK[family], port))
                # With no listener, TCP can connect a socket to itself if it is given this port.
                if opened.getsockname()[1] != port:
                    on_failure.pop_all()
                    return opened
        return None
