"""Starting commands, with or without a sandbox."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from msgspec import Struct

from soba.sandbox.backend import MAX_SETUP_ATTEMPTS, SandboxBackend, SandboxLaunchSpec
from soba.sandbox.placeholders import Placeholders
from soba.sandbox.profile import SandboxProfile
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.reaper import OrphanReaper
from soba.tools.shell.waiting_shell import WAITING_SHELL, WaitingShell


class Sandbox(Struct, frozen=True):
    """The back end and the profile that confine one command."""

    backend: SandboxBackend
    profile: SandboxProfile


class CommandLauncher:
    """Starts a session's commands."""

    def __init__(self, folder: Path, restorer: ProtectedPathRestorer) -> None:
        self._folder = folder
        self._restorer = restorer
        self._placeholders = Placeholders()
        self._reaper: OrphanReaper | None = None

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
        pending = await self._acquire(sandbox, variables)
        if sandbox:
            self._restorer.enter(pending.launch.unenforced_paths)
        try:
            process = CommandProcess(
                pending, argv, on_output, self._ensure_reaper(), stdin, keep_input=background
            )
        except BaseException:
            pending.discard()
            if sandbox:
                self._restorer.leave()
            raise
        return process

    def close(self) -> None:
        """End the orphan reaper, and give up the placeholders."""
        self._placeholders.release()
        if self._reaper:
            self._reaper.close()

    async def _acquire(self, sandbox: Sandbox | None, variables: dict[str, str]) -> WaitingShell:
        for _ in range(MAX_SETUP_ATTEMPTS):
            pending = self._spawn(sandbox, variables)
            try:
                if await pending.wait_ready():
                    return pending
            except BaseException:
                pending.discard()
                raise
            pending.discard()
        message = pending.startup_output.decode(errors="replace").strip()
        raise OSError(message or "its shell ended as it started")

    def _spawn(self, sandbox: Sandbox | None, variables: dict[str, str]) -> WaitingShell:
        if sandbox and sandbox.backend.needs_placeholders:
            self._placeholders.hold(sandbox.profile.pinned)
        spec = (
            sandbox.backend.launch_spec(sandbox.profile, WAITING_SHELL)
            if sandbox
            else nullcontext(SandboxLaunchSpec(WAITING_SHELL))
        )
        with spec as launch:
            return WaitingShell(launch, self._folder, variables, self._ensure_reaper().token)

    def _ensure_reaper(self) -> OrphanReaper:
        if not (self._reaper and self._reaper.alive):
            self._reaper = OrphanReaper()
        return self._reaper
