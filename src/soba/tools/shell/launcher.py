"""Starting commands, each in a sandbox of its own.

Setting bubblewrap up takes longer than a short command, so the next one's sandbox is made ahead.
It is used only if nothing that it was made from has changed.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from msgspec import Struct

from soba.sandbox.backend import ATTEMPTS, Launch, SandboxBackend
from soba.sandbox.profile import SandboxProfile
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.tools.shell.pending_process import WAITER, PendingProcess
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.reaper import OrphanReaper

_SPARE_SECONDS = 60
"""An idle sandbox keeps the file systems that it shows from being unmounted."""


class Sandbox(Struct, frozen=True):
    backend: SandboxBackend
    policy: SandboxProfile


class CommandLauncher:
    def __init__(self, folder: Path, guard: ProtectedPathRestorer) -> None:
        self._folder = folder
        self._guard = guard
        self._watcher: OrphanReaper | None = None
        self._spare: tuple[PendingProcess, asyncio.TimerHandle] | None = None

    async def start(
        self,
        argv: Sequence[str],
        sandbox: Sandbox | None,
        variables: dict[str, str],
        sink: Callable[[bytes], None],
    ) -> CommandProcess:
        """A sandboxed process has entered the guard, which its owner must leave when it ends."""
        gate = await self._ready(sandbox, variables)
        if sandbox:
            self._guard.enter(gate.launch.exposed)
        try:
            process = CommandProcess(gate, argv, sink, self._watching())
        except BaseException:
            gate.discard()
            if sandbox:
                self._guard.leave()
            raise
        if gate.launch.plan and not self._spare:
            with suppress(OSError):  # the next command will meet the same error, and report it
                self._keep(self._gate(sandbox, variables))
        return process

    def close(self) -> None:
        self._drop()
        if self._watcher:
            self._watcher.close()

    async def _ready(self, sandbox: Sandbox | None, variables: dict[str, str]) -> PendingProcess:
        for _ in range(ATTEMPTS):
            gate = self._gate(sandbox, variables)
            if spare := self._take():
                # Only a new launch shows if the spare is current. It becomes the next spare.
                if spare.can_replace(gate):
                    self._keep(gate)
                    gate = spare
                else:
                    spare.discard()
            try:
                if await gate.ready():
                    return gate
            except BaseException:
                gate.discard()
                raise
            gate.discard()
        said = gate.complaint.decode(errors="replace").strip()
        raise OSError(said or "its shell ended as it started")

    def _gate(self, sandbox: Sandbox | None, variables: dict[str, str]) -> PendingProcess:
        plain = nullcontext(Launch(WAITER))
        with sandbox.backend.launch(sandbox.policy, WAITER) if sandbox else plain as launch:
            return PendingProcess(launch, self._folder, variables, self._watching().token)

    def _watching(self) -> OrphanReaper:
        if not (self._watcher and self._watcher.alive):
            self._watcher = OrphanReaper()
        return self._watcher

    def _keep(self, gate: PendingProcess) -> None:
        self._spare = gate, asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._drop)

    def _take(self) -> PendingProcess | None:
        if not self._spare:
            return None
        (gate, expiry), self._spare = self._spare, None
        expiry.cancel()
        return gate

    def _drop(self) -> None:
        if gate := self._take():
            gate.discard()
