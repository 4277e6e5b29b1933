"""Starting a language server in the sandbox, and ending all of its processes."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from soba.config.settings import LanguageServerSettings
from soba.policy.permissions import Permissions
from soba.sandbox.backend import SandboxBackend, SandboxLaunchSpec
from soba.sandbox.file_identity import FileIdentities, file_identities
from soba.system.process import finishes_within, send_signal
from soba.system.programs import is_in_writable_folder
from soba.system.reaper import OrphanReaper
from soba.tools.shell.environment import private_caches
from soba.tools.shell.process_tree import MARKER_VARIABLE

_STDERR_BYTES = 400
_EXIT_SECONDS = 0.5


class CannotStart(Exception):
    """A server cannot be started as things are. The message says why."""


class ServerProcess:
    """A running language server, with every process that it starts. Its owner must call `end`."""

    def __init__(
        self, process: asyncio.subprocess.Process, reaper: OrphanReaper, launch: SandboxLaunchSpec
    ) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.input, self.output = process.stdin, process.stdout
        self.last_stderr = b""
        self._process, self._reaper = process, reaper
        self._group_kill_ends_all = launch.group_kill_ends_all
        reaper.watch(process.pid)
        self._stderr_task = asyncio.create_task(self._read_stderr(process.stderr))

    async def end(self) -> None:
        """Kill the server. It holds nothing that a clean exit would save."""
        send_signal(self._process.pid, signal.SIGKILL, group=True)
        if not self._group_kill_ends_all:
            _kill_marked(self._reaper.token)
        self._reaper.close()
        if not self.input.is_closing():
            self.input.transport.abort()
        try:
            await finishes_within(self._drain, _EXIT_SECONDS)
        finally:
            self._stderr_task.cancel()

    async def _drain(self) -> None:
        """Read the pipes to their ends, without which asyncio does not close them."""
        while await self.output.read(1 << 20):
            pass
        await self._stderr_task
        await self._process.wait()

    async def _read_stderr(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(1 << 20):
            self.last_stderr = (self.last_stderr + chunk)[-_STDERR_BYTES:]
            await asyncio.sleep(0.01)  # a server that writes without pause must not occupy Soba


class ServerLauncher:
    """Starts a session's language servers, with no network and the workspace read-only."""

    def __init__(self, permissions: Permissions, environment: Callable[[], dict[str, str]]) -> None:
        self._permissions = permissions
        self._workspace = permissions.workspace
        self._environment = environment
        self._backend: SandboxBackend | None = None

    async def require_permission(self) -> None:
        """Raise CannotStart if the current mode needs a sandbox, and there is none."""
        self._backend = await self._permissions.command_view.find_backend()
        if not self._backend and self._permissions.level.restricted:
            raise CannotStart("there is no sandbox to run it in")

    async def identify_private_files(self) -> FileIdentities:
        """Identify the private files. A sandbox hides only those that it was started with."""
        if not (self._backend and (private_files := self._workspace.private_files)):
            return {}
        return await asyncio.to_thread(lambda: file_identities(private_files.find().paths))

    async def start(self, settings: LanguageServerSettings) -> ServerProcess:
        """Start a server. Raises CannotStart if that is not allowed, or its program is missing."""
        await self.require_permission()
        workspace, variables = self._workspace, self._environment()
        folders = os.get_exec_path(variables)
        if self._backend:
            variables = private_caches(workspace.temp) | variables
        else:
            # The server's own lookups use PATH too, as in `#!/usr/bin/env node`.
            folders = [folder for folder in folders if self._is_trusted(folder)]
            variables["PATH"] = os.pathsep.join(folders) or os.defpath
        argv = [self._find_program(settings.command, folders), *settings.args]
        # These could make the sandbox's own program load a library from the workspace.
        if loader := [name for name in variables if name.startswith(("LD_", "DYLD_"))]:
            pairs = shlex.join(f"{name}={variables.pop(name)}" for name in loader)
            argv = ["/bin/sh", "-c", f'export {pairs}; exec "$@"', "sh", *argv]
        reaper = OrphanReaper()
        try:
            process, launch = await self._permissions.command_view.start_reader(
                argv,
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=workspace.root,
                env=variables | {MARKER_VARIABLE: reaper.token},
            )
        except BaseException:
            reaper.close()
            raise
        return ServerProcess(process, reaper, launch)

    def _find_program(self, command: str, folders: list[str]) -> str:
        command = os.path.expanduser(command)
        for folder in [""] if os.sep in command else folders:
            found = shutil.which(os.path.join(self._workspace.root, folder, command))
            if found and (self._backend or os.path.isabs(command) or self._is_trusted(found)):
                return found
        place = "" if self._backend or os.path.isabs(command) else " outside the workspace"
        raise CannotStart(f"`{command}` was not found{place}")

    def _is_trusted(self, path: str) -> bool:
        return os.path.isabs(path) and not is_in_writable_folder(path, self._workspace.folders)


def _kill_marked(token: str) -> None:
    """Kill the processes with `token` in their environment, which may have left their group."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if token.encode() in (process / "environ").read_bytes():
                send_signal(int(process.name), signal.SIGKILL)
