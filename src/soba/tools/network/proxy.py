"""The proxy through which sandboxed commands reach other hosts.

Each running command has a listening port to itself, so a connection is attributed to its call
with no credentials. Until a command connects, nothing that speaks HTTP is imported.
"""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.config.host_entries import LOCALHOST_NAMES
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.protocols import ToolContext
from soba.policy.permissions import Permissions
from soba.sandbox.backend import SandboxBackend
from soba.sandbox.profile import SandboxProfile

if TYPE_CHECKING:
    from soba.tools.network.connector import HostConnector

_MAX_CONNECTIONS = 256
"""For one command. Further ones wait in the listener's backlog."""
_MAX_NOTES = 5
"""Of refusals, and again of failures, so that failures never hide a host to allow."""
_MODE_POLL_SECONDS = 0.2
_RETRY_SECONDS = 0.05
_STANDARD_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
# These outrank the standard ones, so they are replaced if `commandEnv` passes them.
_TOOL_VARIABLES = (
    *("ftp_proxy", "pip_proxy", "npm_config_proxy", "npm_config_https_proxy"),
    *("cargo_http_proxy", "yarn_http_proxy", "yarn_https_proxy"),
)
PROXY_VARIABLES = (*_STANDARD_VARIABLES, *_TOOL_VARIABLES)
"""The variables that name a proxy, in lower case."""


class SandboxProxy:
    """Lends a session's commands a proxy each, and keeps the ports for later commands."""

    def __init__(self, permissions: Permissions, tool: str, notify: Emit) -> None:
        """`notify` must take events between runs too."""
        self._permissions = permissions
        self._tool = tool
        self._notify = notify
        self._idle: list[socket.socket] = []

    def open(
        self,
        backend: SandboxBackend,
        profile: SandboxProfile,
        command: str,
        context: ToolContext,
        on_note: Callable[[str], None] = lambda note: None,
    ) -> "CommandProxy | None":
        """Start serving a command, or return None if its network is closed. Raises OSError.

        `on_note` gets each of the result's `notes` as it is added.
        """
        return self._open(backend, profile, command, context, self._notify, on_note)

    def open_for_program(
        self, backend: SandboxBackend, profile: SandboxProfile, name: str, notify: Emit
    ) -> "CommandProxy | None":
        """Do as `open` for a hook or a server, which reaches only allowed hosts in any mode."""
        return self._open(backend, profile, name, None, notify, lambda note: None)

    def _open(
        self,
        backend: SandboxBackend,
        profile: SandboxProfile,
        command: str,
        context: ToolContext | None,
        notify: Emit,
        on_note: Callable[[str], None],
    ) -> "CommandProxy | None":
        permissions = self._permissions
        if permissions.workspace.confined or not (profile.network or backend.localhost == "shared"):
            return None

        def create_connector() -> "HostConnector":
            from soba.tools.network.connector import HostConnector

            return HostConnector(permissions, context, self._tool, command=command, emit=notify)

        listener = self._idle.pop() if self._idle else self._listen(profile)
        if backend.localhost == "shared":
            ports = (listener.getsockname()[1], *sorted(permissions.open_local_ports()))
            profile = replace(profile, local_ports=ports)
        return CommandProxy(
            listener,
            profile,
            create_connector,
            is_network_closed=lambda: permissions.network_is_closed,
            release=self._idle.append,
            notify=notify,
            on_note=on_note,
        )

    def close(self) -> None:
        """Give up the ports. Call it when every command's proxy has been closed."""
        while self._idle:
            self._idle.pop().close()

    def _listen(self, profile: SandboxProfile) -> socket.socket:
        while True:
            listener = profile.network.open_socket() if profile.network else socket.socket()
            try:
                listener.setblocking(False)
                listener.bind(("127.0.0.1", 0))
                listener.listen(socket.SOMAXCONN)
            except OSError:
                listener.close()
                raise
            if listener.getsockname()[1] not in self._permissions.hosts.local_ports():
                return listener
            listener.close()


class CommandProxy:
    """The proxy of one command. Its owner must call `aclose` when the command has ended."""

    def __init__(
        self,
        listener: socket.socket,
        profile: SandboxProfile,
        create_connector: Callable[[], "HostConnector"],
        *,
        is_network_closed: Callable[[], bool],
        release: Callable[[socket.socket], None],
        notify: Emit,
        on_note: Callable[[str], None],
    ) -> None:
        self.profile = profile
        """The profile to start the command with."""
        self.notes: list[str] = []
        """What was refused or could not be reached, for the model."""
        self._problems = Counter[type[ToolError]]()
        self._listener = listener
        self._create_connector = create_connector
        self._is_network_closed = is_network_closed
        self._release = release
        self._notify = notify
        self._on_note = on_note
        self._connector: HostConnector | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._mode_timer: asyncio.TimerHandle | None = None
        self._closed = False
        self._loop = asyncio.get_running_loop()
        with suppress(OSError):  # what was sent to the idle port is not this command's
            while True:
                listener.accept()[0].close()
        self._resume_accepting()

    @property
    def was_used(self) -> bool:
        """Whether the command has connected to the proxy."""
        return self._connector is not None

    @property
    def seconds_asking(self) -> float:
        """How long the command has waited for the user's answers, which no timeout should count."""
        return self._connector.seconds_asking if self._connector else 0

    def add_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return a command's environment with this proxy in place of any other."""
        url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        ours = dict.fromkeys(_STANDARD_VARIABLES, url) | {"no_proxy": ",".join(LOCALHOST_NAMES)}
        return {
            **{k: url if k.lower() in _TOOL_VARIABLES else v for k, v in variables.items()},
            **ours,
            **{name.upper(): value for name, value in ours.items()},
            "NODE_USE_ENV_PROXY": "1",
        }

    async def wait(
        self, wait_for_exit: Callable[[float], Awaitable[int | None]], seconds: float
    ) -> int | None:
        """Call `wait_for_exit` for `seconds`, not counting the time that questions take."""
        deadline, left = time.monotonic() + seconds, seconds
        while (code := await wait_for_exit(left)) is None:
            if (left := deadline + self.seconds_asking - time.monotonic()) <= 0:
                break
            left = max(left, _RETRY_SECONDS)
        return code

    async def aclose(self) -> None:
        """End the command's connections, and withdraw its question if one is waiting."""
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._listener)
        self._release(self._listener)
        if self._mode_timer:
            self._mode_timer.cancel()
        if self._connector and (destination := self._connector.asking_about):
            self._add_note(f"The command ended before the user answered about {destination}.")
        for connection in self._connections:
            connection.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    def _resume_accepting(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener, self._accept)

    def _pause_accepting(self) -> None:
        self._loop.remove_reader(self._listener)
        self._loop.call_later(_RETRY_SECONDS, self._resume_accepting)

    def _accept(self) -> None:
        if len(self._connections) >= _MAX_CONNECTIONS:
            self._pause_accepting()
            return
        try:
            accepted = self._listener.accept()[0]
        except OSError:  # such as too many open files
            self._pause_accepting()
            return
        self._connector = self._connector or self._create_connector()
        connection = self._loop.create_task(self._serve(accepted, self._connector))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: accepted.close())  # it may never have begun
        if not (self._mode_timer or self._is_network_closed()):
            self._watch_mode()

    def _watch_mode(self) -> None:
        """While there are connections, check the mode, and end them if it closes the network."""
        self._mode_timer = None
        if self._connections and self._is_network_closed():
            self._add_note("Its connections were ended, as the mode became read-only.")
            for connection in self._connections:
                connection.cancel()
        elif self._connections:
            self._mode_timer = self._loop.call_later(_MODE_POLL_SECONDS, self._watch_mode)

    async def _serve(self, accepted: socket.socket, connector: "HostConnector") -> None:
        from soba.tools.network.proxy_protocol import ProxyConnection

        with suppress(OSError):
            # asyncio does this only for a socket that was made with the protocol named.
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            streams = await asyncio.open_connection(sock=socket.socket(fileno=accepted.detach()))
            await ProxyConnection(streams, connector, self._report, self._has_room).serve()

    def _has_room(self) -> bool:
        """Whether a connection may stay open while idle, without making others wait."""
        return len(self._connections) < _MAX_CONNECTIONS // 2

    def _report(self, problem: ToolError) -> None:
        from soba.tools.network.connector import HostRefused

        if (note := str(problem)) in self.notes:
            return
        self._problems[type(problem)] += 1
        if self._problems[type(problem)] > _MAX_NOTES:
            self._add_note("More connections were refused or failed.")
            return
        self._add_note(note)
        if isinstance(problem, HostRefused):
            self._notify(Notice(code="host_refused", message=problem.summary, level="warning"))

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            self._on_note(note)
