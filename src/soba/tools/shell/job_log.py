"""The output of a job."""

from pathlib import Path

from soba.core.secrets import Secrets
from soba.tools.shell.output import CommandOutputFile, SpillFiles
from soba.tools.shell.rendered_output import RenderedOutput


class JobLog:
    """A file that holds what a terminal would be showing of a command's output."""

    def __init__(self, temp: Path, secrets: Secrets, files: SpillFiles) -> None:
        self.file = CommandOutputFile(temp, "background-")
        self.output = RenderedOutput(secrets, files, self.file.append_rotating)
        self._bytes_shown = 0
        self._closed = False

    def refresh(self) -> None:
        """Bring the file's last lines up to date."""
        if self._bytes_shown == self.output.bytes_read:
            self.output.end_binary()
        self._bytes_shown = self.output.bytes_read
        self.file.set_ending(self.output.screen())

    def add_note(self, note: str) -> None:
        """Add a line from Soba, unless the log is closed."""
        if not self._closed:
            self.file.append_rotating(f"[{note}]\n")

    def close(self, notes: list[str]) -> None:
        """End the file with `notes`, once the output has been finished."""
        self._closed = True
        self.file.append_rotating("".join(f"\n[{note}]" for note in notes if note) + "\n")
        self.file.set_ending("")
        self.file.close()
