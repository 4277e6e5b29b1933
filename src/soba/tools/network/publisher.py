"""Publishing sandboxed servers at the machine's localhost."""

import errno
import socket
import time
from collections.abc import Mapping
from typing import NamedTuple

from soba.core.ports import PortState, PortStatus
from soba.policy.permissions import Permissions
from soba.sandbox.network_namespace import NetworkNamespace
from soba.tools.network.forwarder import LoopbackForwarder
from soba.tools.network.listeners import find_listeners, socket_counts, socket_inodes, socket_owners
from soba.tools.network.publish_choices import PublishChoices

# One listener can replace another with no change in the number of sockets.
_RESCAN_SECONDS = 2


class _Server(NamedTuple):
    inodes: set[int]
    job: int | None


class PortPublisher:
    """Finds the servers in a session's network, and publishes the chosen ones while they listen."""

    def __init__(
        self, network: NetworkNamespace, permissions: Permissions, choices: PublishChoices
    ) -> None:
        self._network = network
        self._permissions = permissions
        self._choices = choices
        self._forwarder = LoopbackForwarder(
            socket.socket, network.open_socket, self._allows, self._on_attempt
        )
        self._servers: dict[int, _Server] = {}
        self._failures: dict[int, OSError] = {}
        self._counts: dict[str, int] = {}
        self._scan_expires = 0.0

    @property
    def has_servers(self) -> bool:
        """Whether the latest `update` found any server."""
        return bool(self._servers)

    def update(self, jobs: Mapping[int, int], *, rescan: bool = False) -> None:
        """Publish and release ports as needed. `jobs` has the pid of each running job, by id."""
        try:
            folder = self._network.proc_folder()
        except OSError:  # the next update tries again
            return
        counts, now = socket_counts(folder), time.monotonic()
        if rescan or counts != self._counts or now >= self._scan_expires:
            self._counts, self._scan_expires = counts, now + _RESCAN_SECONDS
            self._identify(find_listeners(folder), jobs)
        self._forwarder.close_disallowed()
        for port in self._forwarder.ports - self._servers.keys():
            self._forwarder.release(port)
        # A port that was taken is not tried again by itself: its owner may only be restarting.
        for port in self._servers.keys() - self._forwarder.ports - self._failures.keys():
            if self._allows(port):
                try:
                    self._forwarder.listen(port)
                except OSError as error:
                    self._failures[port] = error

    def release_all(self) -> None:
        """Forget the servers and release their ports, as no command is left to run one."""
        for port in self._forwarder.ports:
            self._forwarder.release(port)
        self._servers, self._failures, self._scan_expires = {}, {}, 0

    def retry(self, port: int) -> None:
        """Let the next `update` try a port that could not be published."""
        self._failures.pop(port, None)

    def statuses(self) -> list[PortStatus]:
        """The servers that the latest `update` found, by port."""
        return [self._status(port, server.job) for port, server in sorted(self._servers.items())]

    async def aclose(self) -> None:
        """Release every port, and reset every connection."""
        await self._forwarder.aclose()

    def _allows(self, port: int) -> bool:
        # A listed port is forwarded the other way, so publishing it would make a loop.
        permissions = self._permissions
        is_barred = permissions.network_is_closed or port in permissions.open_local_ports()
        return port in self._choices and not is_barred

    def _on_attempt(self, port: int, connected: bool) -> None:
        if not connected:
            self._scan_expires = 0

    def _identify(self, listeners: dict[int, set[int]], jobs: Mapping[int, int]) -> None:
        """Keep the listeners that are commands' own, and find the job of each new one."""
        known = {
            port: server
            for port, server in self._servers.items()
            if listeners.get(port) == server.inodes
        }
        self._failures = {port: error for port, error in self._failures.items() if port in known}
        # The proxy's listeners and the forwarded services are sockets of Soba's own process.
        ours = socket_inodes("self") if listeners.keys() - known.keys() else set()
        new = {
            port: inodes
            for port, inodes in listeners.items()
            if port not in known and inodes.isdisjoint(ours)
        }
        owners = socket_owners(jobs) if new else {}
        self._servers = known | {
            port: _Server(inodes, next(filter(None, map(owners.get, inodes)), None))
            for port, inodes in new.items()
        }

    def _status(self, port: int, job: int | None) -> PortStatus:
        if self._permissions.network_is_closed:
            return PortStatus(port, "closed", job)
        if port in self._permissions.open_local_ports():
            return PortStatus(port, "listed", job)
        if port in self._forwarder.ports:
            return PortStatus(port, "published", job)
        if port in self._choices and (error := self._failures.get(port)):
            state: PortState = "taken" if error.errno == errno.EADDRINUSE else "failed"
            return PortStatus(port, state, job, error.strerror or str(error))
        return PortStatus(port, "private", job)
