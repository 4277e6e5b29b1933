"""Starting commands, each in a sandbox of its own.

Setting bubblewrap up takes longer than a short command, so a spare sandbox is started for the next
command in advance. It is used only if nothing that it was made from has changed.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from msgspec import Struct

from soba.sandbox.backend import MAX_SETUP_ATTEMPTS, SandboxBackend, SandboxLaunchSpec
from soba.sandbox.placeholders import Placeholders
from soba.sandbox.profile import SandboxProfile
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.tools.shell.prestarted_shell import WAITING_SHELL, PrestartedShell
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.reaper import OrphanReaper

_SPARE_SECONDS = 60
"""How long a spare is kept. An idle sandbox stops its file systems from being unmounted."""


class Sandbox(Struct, frozen=True):
    """The back end and the profile that confine one command."""

    backend: SandboxBackend
    profile: SandboxProfile


class CommandLauncher:
    """Starts a session's commands, keeping a spare sandbox ready for the next one."""

    def __init__(self, folder: Path, restorer: ProtectedPathRestorer) -> None:
        self._folder = folder
        self._restorer = restorer
        self._placeholders = Placeholders()
        self._reaper: OrphanReaper | None = None
        self._spare: tuple[PrestartedShell, asyncio.TimerHandle] | None = None

    async def start(
        self,
        argv: Sequence[str],
        sandbox: Sandbox | None,
        variables: dict[str, str],
        on_output: Callable[[bytes], None],
        *,
        stdin: bytes = b"",
    ) -> CommandProcess:
        """Start `argv`, and pass its output to `on_output` as it comes.

        For a sandboxed command this calls the restorer's `enter`, and the caller must call `leave`
        when the command ends.
        """
        pending = await self._acquire(sandbox, variables)
        if sandbox:
            self._restorer.enter(pending.launch.unenforced_paths)
        try:
            process = CommandProcess(pending, argv, on_output, self._ensure_reaper(), stdin)
        except BaseException:
            pending.discard()
            if sandbox:
                self._restorer.leave()
            raise
        if pending.launch.fingerprint and not self._spare:
            with suppress(OSError):  # the next command will meet the same error, and report it
                self._keep_spare(self._spawn(sandbox, variables))
        return process

    def close(self) -> None:
        """End the spare sandbox and the orphan reaper, and give up the placeholders."""
        self._discard_spare()
        self._placeholders.release()
        if self._reaper:
            self._reaper.close()

    async def _acquire(self, sandbox: Sandbox | None, variables: dict[str, str]) -> PrestartedShell:
        for _ in range(MAX_SETUP_ATTEMPTS):
            pending = self._spawn(sandbox, variables)
            if spare := self._take_spare():
                # Only a new launch shows if the spare is current. It becomes the next spare.
                if spare.can_replace(pending):
                    self._keep_spare(pending)
                    pending = spare
                else:
                    spare.discard()
            try:
                if await pending.wait_ready():
                    return pending
            except BaseException:
                pending.discard()
                raise
            pending.discard()
        message = pending.startup_output.decode(errors="replace").strip()
        raise OSError(message or "its shell ended as it started")

    def _spawn(self, sandbox: Sandbox | None, variables: dict[str, str]) -> PrestartedShell:
        if sandbox and sandbox.backend.needs_placeholders:
            self._placeholders.hold(sandbox.profile.pinned)
        spec = (
            sandbox.backend.launch_spec(sandbox.profile, WAITING_SHELL)
            if sandbox
            else nullcontext(SandboxLaunchSpec(WAITING_SHELL))
        )
        with spec as launch:
            return PrestartedShell(launch, self._folder, variables, self._ensure_reaper().token)

    def _ensure_reaper(self) -> OrphanReaper:
        if not (self._reaper and self._reaper.alive):
            self._reaper = OrphanReaper()
        return self._reaper

    def _keep_spare(self, pending: PrestartedShell) -> None:
        expiry = asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._discard_spare)
        self._spare = pending, expiry

    def _take_spare(self) -> PrestartedShell | None:
        if not self._spare:
            return None
        (pending, expiry), self._spare = self._spare, None
        expiry.cancel()
        return pending

    def _discard_spare(self) -> None:
        if pending := self._take_spare():
            pending.discard()
