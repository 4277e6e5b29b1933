"""The file system as a sandboxed command sees it, for tools that run in Soba's own process."""

import asyncio
import os
import stat
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from soba.sandbox.backend import SandboxBackend, SandboxLaunchSpec, SandboxUnavailable
from soba.sandbox.backend_selection import create_network, requested_backend, select_backend
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import SandboxProfile, hide_private_files, profile_for
from soba.sandbox.startup import start_in_sandbox
from soba.sandbox.workspace import Workspace
from soba.system.process import start_process


class CommandView:
    """The back end that sandboxes one workspace's commands, and what it shows to them."""

    def __init__(self, workspace: Workspace) -> None:
        """Raises ConfigError for a bad SOBA_SANDBOX."""
        self.is_probed = False
        """Whether `backend` answers at once."""
        self.network: NetworkNamespace | None = None
        """The private network of the session's commands, once `find_network` has created it."""
        self.no_network_reason = ""
        """Why there is none, once `find_network` has tried."""
        self._workspace = workspace
        self._requested = requested_backend()
        self._backend: SandboxBackend | None = None
        self._lock = threading.Lock()

    def backend(self) -> SandboxBackend | None:
        """The back end that commands run under, if any. The first call blocks, to try it out."""
        with self._lock:
            if not self.is_probed:
                backend = select_backend(self._probe_profile(), self._requested).backend
                if backend and (backend.can_confine_reads or not self._workspace.confined):
                    self._backend = backend
                self.is_probed = True
        return self._backend

    async def find_backend(self) -> SandboxBackend | None:
        """Return `backend` without blocking the event loop."""
        return self._backend if self.is_probed else await asyncio.to_thread(self.backend)

    async def find_network(self) -> NetworkNamespace | None:
        """Return the commands' private network, if they can have one. The first call creates it."""
        if not (self.network or self.no_network_reason):
            await asyncio.to_thread(self._create_network)
        return self.network

    @property
    def expects_proxy(self) -> bool:
        """Whether commands can reach Soba's proxy, going by what has been tried so far."""
        localhost = self._backend.localhost if self._backend else "none"
        return localhost == "shared" or (localhost == "private" and not self.no_network_reason)

    def with_own_network(self) -> "CommandView":
        """A view with the same back end, for commands that must not share this one's network."""
        other = CommandView(self._workspace)
        other.is_probed, other._backend = self.is_probed, self._backend
        return other

    def close(self) -> None:
        """Let go of the private network."""
        with self._lock:
            if self.network:
                self.network.close()
            self.network, self.no_network_reason = None, "the session has ended"

    def _create_network(self) -> None:
        backend = self.backend()
        with self._lock:
            if self.network or self.no_network_reason:
                return
            try:
                if not backend:
                    raise SandboxUnavailable("there is no sandbox")
                self.network = create_network(backend, self._probe_profile())
            except SandboxUnavailable as reason:
                self.no_network_reason = str(reason) or "it cannot be created"

    def _probe_profile(self) -> SandboxProfile:
        # A profile with no pinned paths makes no placeholders. The writable folders are those that
        # the back end's program and Soba's Python must not come from.
        workspace = self._workspace
        profile = profile_for(workspace, read_only=True)
        installed = tuple(path for path in workspace.installed if profile.access(path) != "none")
        return replace(profile, writable=workspace.folders, installed=installed)

    async def start_reader(
        self, argv: Sequence[str], needed: Iterable[Path] = (), **options: Any
    ) -> tuple[asyncio.subprocess.Process, SandboxLaunchSpec]:
        """Start a program that only reads: as `start_in_sandbox` does, if there is a sandbox.

        `needed` are the folders that it runs from. Raises ToolError if the private files cannot
        be hidden, or the sandbox cannot be set up.
        """
        if not (backend := await self.find_backend()):
            options |= {"stdout": asyncio.subprocess.PIPE, "start_new_session": True}
            return await start_process(*argv, **options), SandboxLaunchSpec(argv)
        readable = (*self._workspace.extra_readable, *needed)
        workspace = replace(self._workspace, extra_readable=readable)
        profile = profile_for(workspace, read_only=True)
        profile = await asyncio.to_thread(hide_private_files, profile, workspace)
        return await start_in_sandbox(backend, profile, argv, **options)

    def host_path(self, path: str, *, read_only: bool) -> str:
        """Where a command's absolute, normalised `path` really is.

        A back end may put the temp folder in the place of /tmp, and mount parts of the real /tmp
        on top of that.
        """
        folder = f"{path}/"
        if not folder.startswith("/tmp/"):
            return path
        if folder.startswith(tuple(f"{own}/" for own in self._workspace.folders)):
            return path
        if not (backend := self.backend()) or not backend.has_tmp:
            return path
        profile = profile_for(self._workspace, read_only=read_only)
        if "/tmp" in profile.entries or profile.access("/tmp") == "write":
            return path
        with backend.launch_spec(profile, []) as launch:
            mounts = launch.mount_points
        real = tuple(f"{point}/" for point in mounts if point.startswith("/tmp/"))
        if "/tmp" not in mounts or folder.startswith(real):
            return path
        return f"{self._workspace.temp}{path.removeprefix('/tmp')}"

    def modes_allow_reading(self, target: Path) -> bool:
        """Whether the modes of `target` and its folders let a command read it.

        This matters only for root: Soba can then read any file, but its commands lose that power.
        """
        if os.geteuid() != 0 or profile_for(self._workspace).needs_dac_override():
            return True
        groups = {os.getegid(), *os.getgroups()}
        for path in (*reversed(target.parents), target):
            try:
                status = path.stat()
            except OSError:  # opening it fails in the same way
                return True
            shift = 6 if status.st_uid == 0 else 3 if status.st_gid in groups else 0
            is_passed = path != target and stat.S_ISDIR(status.st_mode)
            if not status.st_mode >> shift & (stat.S_IXOTH if is_passed else stat.S_IROTH):
                return False
        return True
