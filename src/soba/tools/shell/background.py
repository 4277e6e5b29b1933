"""A command that keeps running after its call has returned, and its log."""

import time
from collections.abc import Callable
from pathlib import Path

from soba.core.events import Emit, Notice
from soba.core.secrets import Secrets
from soba.sandbox.file_identity import file_identities
from soba.tools.network.proxy import CommandProxy
from soba.tools.shell.launcher import Sandbox
from soba.tools.shell.output import CommandOutputFile, SpillFiles
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.rendered_output import RenderedOutput

_POLL_SECONDS = 0.1
_PROTECTED_PATH_REPLACED = (
    "A background command was stopped: git's controls, .soba/ or the user's settings were changed "
    "outside its sandbox, which could then no longer keep them read-only."
)


class BackgroundLog:
    """A file that holds what a terminal would be showing of a command's output."""

    def __init__(self, temp: Path, secrets: Secrets, files: SpillFiles) -> None:
        self.file = CommandOutputFile(temp, "background-")
        self.output = RenderedOutput(secrets, files, self.file.append_rotating)
        self._bytes_shown = 0

    def refresh(self) -> None:
        """Bring the file's last lines up to date."""
        if self._bytes_shown == self.output.bytes_read:
            self.output.end_binary()
        self._bytes_shown = self.output.bytes_read
        self.file.set_ending(self.output.screen())

    def add_note(self, note: str) -> None:
        """Add a line from Soba."""
        self.file.append_rotating(f"[{note}]\n")

    def close(self, notes: list[str]) -> None:
        """End the file with `notes`, once the output has been finished."""
        self.file.append_rotating("".join(f"\n[{note}]" for note in notes if note) + "\n")
        self.file.set_ending("")
        self.file.close()


async def supervise(
    process: CommandProcess,
    sandbox: Sandbox | None,
    log: BackgroundLog,
    seconds: float,
    emit: Emit,
    restore: Callable[[], str],
    proxy: CommandProxy | None,
) -> None:
    """Wait until a background command exits, times out or must be stopped, then clean up.

    One sandboxed command cannot signal another, so deleting the log is how the model stops it.
    `restore` puts the protected paths back, and describes what it undid.
    """
    deadline, code, notes = time.monotonic() + seconds, None, []
    try:
        protected = sandbox.profile.guarded_mount_points() if sandbox else set()
        mounted = {
            path: found for path, found in process.mount_identities.items() if path in protected
        }
        while (
            code is None
            and not log.file.deleted
            and time.monotonic() < deadline + (proxy.seconds_asking if proxy else 0)
        ):
            if file_identities(mounted) != mounted:
                notes.append(_PROTECTED_PATH_REPLACED)
                emit(
                    Notice(
                        code="command_stopped", message=_PROTECTED_PATH_REPLACED, level="warning"
                    )
                )
                break
            code = await process.wait(_POLL_SECONDS)
            log.refresh()
    finally:
        try:
            await process.end()
            log.output.finish()
        finally:
            if proxy:
                await proxy.aclose()
            log.close([*notes, restore(), "Stopped." if code is None else f"Exit code {code}."])
