"""Starting commands, with or without a sandbox."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from pathlib import Path

from msgspec import Struct

from soba.sandbox.backend import MAX_SETUP_ATTEMPTS, Sandbox, SandboxLaunchSpec
from soba.sandbox.file_identity import FileIdentities, file_identities
from soba.sandbox.placeholders import Placeholders
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.sandbox.startup import start_in_sandbox
from soba.system.reaper import OrphanReaper
from soba.tools.shell.child_command import ChildCommand
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.process_tree import MARKER_VARIABLE, ProcessTree
from soba.tools.shell.program_shell import RELEASE, program_shell
from soba.tools.shell.reusable_sandbox import ReusableSandbox, ReusableSandboxCommand, init_program
from soba.tools.shell.waiting_shell import WAITING_SHELL, WaitingShell

_IDLE_SECONDS = 60
"""How long an idle sandbox is kept. It stops its file systems from being unmounted."""
_MAX_FAILED_SET_UPS = 3
"""After this many in a row, Soba's Python is taken not to run inside the sandbox."""


class PipedProcess(Struct, frozen=True):
    """A sandbox that is set up, with three pipes. Its program waits for `release`."""

    process: asyncio.subprocess.Process
    tree: ProcessTree
    mount_identities: FileIdentities
    unenforced_paths: Sequence[Path]

    def release(self) -> None:
        """Let the program run."""
        assert self.process.stdin
        self.process.stdin.write(RELEASE)


class CommandLauncher:
    """Starts a session's commands."""

    def __init__(self, folder: Path, restorer: ProtectedPathRestorer) -> None:
        self._folder = folder
        self._restorer = restorer
        self._placeholders = Placeholders()
        self._reaper: OrphanReaper | None = None
        self._idle: tuple[ReusableSandbox, asyncio.TimerHandle] | None = None
        self._failed_set_ups = 0

    async def start(
        self,
        argv: Sequence[str],
        sandbox: Sandbox | None,
        variables: dict[str, str],
        on_output: Callable[[bytes], None],
        *,
        stdin: bytes = b"",
        background: bool = False,
    ) -> CommandProcess:
        """Start `argv`, and pass its output to `on_output` as it comes.

        A `background` command's input stays open after `stdin`, for `CommandProcess.send_input`.
        For a sandboxed command this calls the restorer's `enter`, and the caller must call `leave`
        when the command ends.
        """
        has_input = background or bool(stdin)
        if sandbox and not has_input and (reusable := await self._reusable_sandbox(sandbox)):
            return await self._start_in(reusable, argv, variables, on_output)

        shell = await self._ready_shell(sandbox, variables)
        if sandbox:
            self._restorer.enter(shell.launch.unenforced_paths)
        try:
            reaper = self._ensure_reaper()
            process = ChildCommand(shell, argv, on_output, reaper, has_input=has_input)
        except BaseException:
            shell.discard()
            if sandbox:
                self._restorer.leave()
            raise
        process.send_input(stdin, close=not background)
        return process

    async def start_piped(
        self,
        argv: Sequence[str],
        variables: dict[str, str],
        folder: Path,
        sandbox: Sandbox,
        resources: AsyncExitStack,
        *,
        is_server: bool,
    ) -> PipedProcess:
        """Set up a new sandbox for `argv`, which is to run in `folder`. Raises ToolError.

        The caller must call the restorer's `leave`, and close `resources`, when it has ended.
        """
        reaper = self._ensure_reaper()
        marker = {MARKER_VARIABLE: reaper.new_marker()}
        shell, script = program_shell(argv, variables | marker, folder)
        self._hold_placeholders(sandbox, is_server=is_server)
        identities = file_identities(sandbox.profile.guarded_mount_points())
        process, launch = await start_in_sandbox(
            sandbox.backend,
            sandbox.profile,
            shell,
            env=script | marker,
            cwd=self._folder,
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        reaper.watch(process.pid)
        resources.callback(reaper.forget, process.pid)
        tree = ProcessTree(
            process.pid, marker[MARKER_VARIABLE], group_kill_ends_all=launch.group_kill_ends_all
        )
        self._restorer.enter(launch.unenforced_paths)
        mounted = {path: identities[path] for path in launch.mount_points if path in identities}
        return PipedProcess(process, tree, mounted, launch.unenforced_paths)

    def close(self) -> None:
        """End the idle sandbox and the orphan reaper, and give up the placeholders."""
        self._close_idle()
        self._placeholders.release()
        if self._reaper:
            self._reaper.close()

    async def _ready_shell(
        self, sandbox: Sandbox | None, variables: dict[str, str]
    ) -> WaitingShell:
        for _ in range(MAX_SETUP_ATTEMPTS):
            shell = self._spawn(sandbox, variables)
            try:
                if await shell.wait_ready():
                    return shell
            except BaseException:
                shell.discard()
                raise
            shell.discard()
        message = shell.startup_output.decode(errors="replace").strip()
        raise OSError(message or "its shell ended as it started")

    def _spawn(self, sandbox: Sandbox | None, variables: dict[str, str]) -> WaitingShell:
        spec = (
            self._launch_spec(sandbox, WAITING_SHELL)
            if sandbox
            else nullcontext(SandboxLaunchSpec(WAITING_SHELL))
        )
        with spec as launch:
            return WaitingShell(launch, self._folder, variables, self._ensure_reaper().new_marker())

    def _launch_spec(
        self, sandbox: Sandbox, argv: Sequence[str], *, as_init: bool = False
    ) -> AbstractContextManager[SandboxLaunchSpec]:
        self._hold_placeholders(sandbox)
        return sandbox.backend.launch_spec(sandbox.profile, argv, as_init=as_init)

    def _hold_placeholders(self, sandbox: Sandbox, *, is_server: bool = False) -> None:
        if not sandbox.backend.needs_placeholders:
            return
        self._placeholders.hold(sandbox.profile.pinned)
        # A server runs while the user works. With a placeholder, a .soba/ that they create
        # meanwhile need not be undone. A command holds the one that another session has made.
        for path in sandbox.profile.protected:
            if path.name == ".soba" and (is_server or os.path.lexists(path)):
                self._placeholders.hold({str(path): "folder"})

    async def _reusable_sandbox(self, sandbox: Sandbox) -> ReusableSandbox | None:
        """Take the idle sandbox if it is current, or else set one up. None is for a shell to do."""
        # A confined sandbox does not hold the Python that would be its first process.
        if not sandbox.backend.can_reuse or sandbox.profile.is_confined:
            return None
        while self._failed_set_ups < _MAX_FAILED_SET_UPS and not sandbox.profile.exposes_python():
            try:
                with self._launch_spec(sandbox, init_program(), as_init=True) as launch:
                    if idle := self._take_idle():
                        if idle.is_same_as(launch):
                            return idle
                        idle.close()
                    new = ReusableSandbox(launch, self._folder, self._ensure_reaper())
            except OSError:  # a shell meets the same error and reports it, unless it is Python's
                return None
            is_ready = False
            try:
                is_ready = await new.wait_ready()
            finally:
                if not is_ready:
                    new.close()
            if is_ready:
                self._failed_set_ups = 0
                return new
            self._failed_set_ups += 1
        return None

    async def _start_in(
        self,
        sandbox: ReusableSandbox,
        argv: Sequence[str],
        variables: dict[str, str],
        on_output: Callable[[bytes], None],
    ) -> CommandProcess:
        self._restorer.enter(sandbox.unenforced_paths)
        try:
            return await ReusableSandboxCommand.start(
                sandbox, argv, variables, on_output, self._keep_idle
            )
        except BaseException:
            sandbox.close()
            self._restorer.leave()
            raise

    def _keep_idle(self, sandbox: ReusableSandbox) -> None:
        self._close_idle()
        expiry = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_idle)
        self._idle = sandbox, expiry

    def _take_idle(self) -> ReusableSandbox | None:
        if not self._idle:
            return None
        (sandbox, expiry), self._idle = self._idle, None
        expiry.cancel()
        return sandbox

    def _close_idle(self) -> None:
        if sandbox := self._take_idle():
            sandbox.close()

    def _ensure_reaper(self) -> OrphanReaper:
        if not (self._reaper and self._reaper.alive):
            self._reaper = OrphanReaper()
        return self._reaper
