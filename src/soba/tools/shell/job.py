"""A job: a command that keeps running after its call has returned."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack

from soba.core.events import Emit, Notice
from soba.sandbox.file_identity import file_identities
from soba.tools.shell.job_log import JobLog
from soba.tools.shell.launcher import Sandbox
from soba.tools.shell.process import CommandProcess

_POLL_SECONDS = 0.1
_PROTECTED_PATH_REPLACED = (
    "A background command was stopped: git's controls, .soba/ or the user's settings were changed "
    "outside its sandbox, which could then no longer keep them read-only."
)


class Job:
    """One background command, from just before its process starts until after it has ended."""

    def __init__(
        self, number: int, command: str, sandbox: Sandbox | None, log: JobLog, emit: Emit
    ) -> None:
        self.id = number
        self.command = command
        self.sandbox = sandbox
        self.log = log
        self.emit = emit
        """Tells the user something, even if the run that started the job is over."""
        self.resources = AsyncExitStack()
        """What lasts as long as the job. It is closed when the job ends, or fails to start."""
        self.task: asyncio.Task[None] | None = None

    def add_note(self, note: str) -> None:
        """Add a line from Soba, in brackets, to the job's output. It is ignored after the end."""
        self.log.add_note(note)

    def supervise(
        self, process: CommandProcess, seconds: float, restore: Callable[[], str]
    ) -> asyncio.Task[None]:
        """Watch `process` until it exits, times out or must be stopped, and then clean up.

        `restore` puts the protected paths back, and describes what it undid.
        """
        self.task = asyncio.create_task(self._supervise(process, seconds, restore))
        return self.task

    async def abandon(self) -> None:
        """Clean up after a process that could not be started."""
        try:
            await self.resources.aclose()
        finally:
            self.log.close([])

    async def _supervise(
        self, process: CommandProcess, seconds: float, restore: Callable[[], str]
    ) -> None:
        deadline, code, log = time.monotonic() + seconds, None, self.log
        try:
            protected = self.sandbox.profile.guarded_mount_points() if self.sandbox else set()
            mounted = {
                path: found for path, found in process.mount_identities.items() if path in protected
            }
            while code is None and not log.file.deleted and time.monotonic() < deadline:
                if file_identities(mounted) != mounted:
                    message = _PROTECTED_PATH_REPLACED
                    self.add_note(message)
                    self.emit(Notice(code="command_stopped", message=message, level="warning"))
                    break
                code = await process.wait(_POLL_SECONDS)
                log.refresh()
        finally:
            try:
                async with self.resources:
                    await process.end()
                    log.output.finish()
            finally:
                log.close([restore(), "Stopped." if code is None else f"Exit code {code}."])
