"""The ports that cross between a session's localhost and the machine's, in both directions."""

import asyncio
import errno
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from soba.core.errors import ConfigError
from soba.core.events import Emit, HostContacted, Notice
from soba.core.messages import Message, UserMessage
from soba.core.ports import PortState, PortStatus
from soba.policy.permissions import Permissions
from soba.tools.network import port_hints, port_messages
from soba.tools.network.publish_choices import PublishChoices

if TYPE_CHECKING:
    from soba.tools.network.forwarder import LoopbackForwarder
    from soba.tools.network.publisher import PortPublisher

_POLL_SECONDS = 0.2
_FIRST_UNPRIVILEGED_PORT = 1024
# From here up, Linux assigns ports to servers that ask for any, as a test suite's many servers do.
_FIRST_ASSIGNED_PORT = 32768
_MAX_ASSIGNED_PORTS_PER_JOB = 3


@dataclass(eq=False)
class RunningCommand:
    """A command in the session's network, for as long as it runs."""

    call_id: str
    text: str
    job: int | None = None
    pid: Callable[[], int | None] = lambda: None
    """Returns the root of a job's processes, once it has started."""
    add_note: Callable[[str], None] | None = None
    """Adds a line to a job's output."""
    attempts: dict[int, bool] = field(default_factory=dict)
    """The machine's ports that it has tried, and whether the latest attempt got through."""


class SessionPorts:
    """Forwards the listed services of the machine, and publishes sandboxed servers.

    It polls only while a job is running, or a command that may have ports to publish or to lose.
    """

    def __init__(
        self, permissions: Permissions, publish: bool | tuple[int, ...], notify: Emit
    ) -> None:
        self._permissions = permissions
        self._choices = PublishChoices(publish)
        self._notify = notify
        self._commands: list[RunningCommand] = []
        self._timer: asyncio.TimerHandle | None = None
        self._services: LoopbackForwarder | None = None
        self._unforwarded: set[int] = set()
        self._publisher: PortPublisher | None = None
        self._announced: dict[tuple[int | None, int], PortState] = {}
        """What the user last heard of each job's ports. A server that restarts is no news."""
        permissions.hosts.on_added += [self._forward_services, self._schedule]

    @contextmanager
    def watch(self, command: RunningCommand) -> Iterator[None]:
        """Serve a sandboxed command, from just before it starts until it has ended."""
        if not self._permissions.command_view.network or self._permissions.workspace.confined:
            yield
            return
        self._commands.append(command)
        try:
            self._forward_services()
            self._schedule()
            yield
        finally:
            self._commands.remove(command)
            if self._jobs():
                self._update_servers(rescan=True)
            elif self._publisher and not self._commands:
                self._publisher.release_all()
            self._schedule()

    def hints(self, command: RunningCommand, output: str, *, failed: bool) -> list[str]:
        """Notes for the result of a command whose trouble may have been with a port."""
        permissions, text = self._permissions, command.text
        attempts = {} if command.add_note else command.attempts  # a job is told as it runs
        notes = [_service_is_down(port) for port, connected in attempts.items() if not connected]
        if (network := permissions.command_view.network) and not permissions.network_is_closed:
            listed = permissions.open_local_ports()
            notes += port_hints.port_in_use_hints(text, output, listed - self._unforwarded)
            with suppress(OSError):
                notes += port_hints.unlisted_port_hints(
                    text, output, network, listed, failed=failed
                )
        return notes

    def statuses(self, *, refresh: bool) -> list[PortStatus]:
        """The ports that sandboxed servers listen on. Without `refresh`, any thread can ask."""
        if refresh:
            self._update_servers(rescan=True)
        return self._publisher.statuses() if self._publisher else []

    async def publish(self, port: int) -> PortStatus | None:
        """Publish a port for the rest of the session. Raises ConfigError if it never could be.

        It returns the port's status, of which there is then no notice, or None if nothing listens.
        """
        permissions = self._permissions
        if permissions.network_is_closed:
            raise ConfigError(port_messages.refusal(PortStatus(port, "closed")))
        if port in permissions.open_local_ports():
            raise ConfigError(port_messages.refusal(PortStatus(port, "listed")))
        if port < _FIRST_UNPRIVILEGED_PORT:
            raise ConfigError("A sandboxed server cannot listen on a port below 1024.")
        if not await permissions.command_view.find_network():
            reason = permissions.command_view.no_network_reason.rstrip(".")
            raise ConfigError(f"Commands have no shared localhost to publish from: {reason}.")
        return self._choose(port, wanted=True)

    def unpublish(self, port: int) -> None:
        """Stop publishing a port for the rest of the session, and reset its connections."""
        self._choose(port, wanted=False)

    def note(self, messages: Iterable[Message]) -> UserMessage | None:
        """A note for the model on the jobs' ports, if their reach is not as `messages` say."""
        if not (self._jobs() and (publisher := self._update_servers())):
            return None
        announced = [one for one in publisher.statuses() if (one.job, one.port) in self._announced]
        return port_messages.note_for_model(announced, messages)

    def describe_reach(self) -> str:
        """A sentence on who can connect to a new sandboxed job, or none if that is unknown."""
        permissions = self._permissions
        if not permissions.command_view.network:
            backend = permissions.command_view.backend()
            is_shared = backend and backend.localhost == "shared"
            return "" if is_shared else "Nothing else can connect to its ports."
        if permissions.network_is_closed:
            return "Your commands can connect to its ports, but the user cannot."
        return "Your commands can connect to any port that it opens."

    async def aclose(self) -> None:
        """Release every port, and reset every connection. The commands must have ended."""
        if self._timer:
            self._timer.cancel()
        for part in (self._services, self._publisher):
            if part:
                await part.aclose()

    def _choose(self, port: int, *, wanted: bool) -> PortStatus | None:
        self._choices.set(port, wanted=wanted)
        if not (publisher := self._running_publisher()):
            return None
        publisher.retry(port)
        publisher.update(self._jobs(), rescan=True)
        self._schedule()
        status = next((one for one in publisher.statuses() if one.port == port), None)
        if status:
            self._announced[status.job, port] = status.state
        return status

    def _jobs(self) -> dict[int, int]:
        """The pid of each running job, by its id."""
        return {one.job: pid for one in self._commands if one.job and (pid := one.pid())}

    def _schedule(self) -> None:
        has_ports = self._choices or self._permissions.hosts.local_ports()
        is_needed = any(command.job or has_ports for command in self._commands)
        if is_needed and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)
        elif self._timer and not is_needed:
            self._timer.cancel()
            self._timer = None

    def _poll(self) -> None:
        self._timer = None
        self._schedule()
        if self._choices or self._jobs():
            self._update_servers()
        self._forward_services()

    def _running_publisher(self) -> "PortPublisher | None":
        if not (self._commands and (network := self._permissions.command_view.network)):
            return None
        if not self._publisher:
            from soba.tools.network.publisher import PortPublisher

            self._publisher = PortPublisher(network, self._permissions, self._choices)
        return self._publisher

    def _update_servers(self, *, rescan: bool = False) -> "PortPublisher | None":
        """Bring the published ports up to date, and tell the user what is new."""
        if not (publisher := self._running_publisher()):
            return None
        publisher.update(self._jobs(), rescan=rescan)
        for status in publisher.statuses():
            if self._is_worth_announcing(status):
                self._announced[status.job, status.port] = status.state
                self._notify(port_messages.notice_for_user(status))
        return publisher

    def _is_worth_announcing(self, status: PortStatus) -> bool:
        if told := self._announced.get((status.job, status.port)):
            return told != status.state
        if status.port >= _FIRST_ASSIGNED_PORT:
            ports = (port for job, port in self._announced if job == status.job)
            if sum(port >= _FIRST_ASSIGNED_PORT for port in ports) >= _MAX_ASSIGNED_PORTS_PER_JOB:
                return False
        is_offer = status.job is not None and status.state == "private"
        return is_offer or status.port in self._choices

    def _forward_services(self) -> None:
        """Listen in the sandbox on exactly the ports that are open now."""
        permissions = self._permissions
        listed, network = permissions.open_local_ports(), permissions.command_view.network
        if listed and network and not self._services:
            from soba.tools.network.forwarder import LoopbackForwarder

            self._services = LoopbackForwarder(
                network.open_socket,
                socket.socket,
                lambda port: port in permissions.open_local_ports(),
                self._record_attempt,
            )
        if not self._services:
            return
        self._services.close_disallowed()
        for port in sorted(listed - self._services.ports):
            try:
                self._services.listen(port)
                self._unforwarded.discard(port)
            except OSError as error:
                if port not in self._unforwarded:
                    self._unforwarded.add(port)
                    self._warn_of_unforwarded(port, error)

    def _warn_of_unforwarded(self, port: int, error: OSError) -> None:
        reason = error.strerror or str(error)
        if error.errno == errno.EADDRINUSE:
            reason = "a sandboxed server is using that port, and gets them until it stops"
        message = f"Commands' connections to localhost:{port} do not reach the machine: {reason}."
        self._notify(Notice(code="port_not_forwarded", message=message, level="warning"))

    def _record_attempt(self, port: int, connected: bool) -> None:
        """Put a connection down to the latest command, as finding its process is too slow."""
        if not self._commands:
            return
        command = self._commands[-1]
        if port not in command.attempts:
            self._notify(HostContacted(call_id=command.call_id, host="localhost", port=port))
        if command.add_note and not connected and command.attempts.get(port, True):
            command.add_note(_service_is_down(port))
        command.attempts[port] = connected


def _service_is_down(port: int) -> str:
    return (
        f"A connection to localhost:{port} was reset: that port leads to the user's machine, "
        "where nothing is listening on it. The user may have to start the service."
    )
