"""Turning the bytes that a command prints into the text that is shown and stored."""

from collections.abc import Callable

from soba.core.secrets import Secrets
from soba.tools.shell.binary_output import BinaryFilter
from soba.tools.shell.output import BinaryOutputFile, OutputMasker, SpillFiles
from soba.tools.shell.terminal import Terminal


class RenderedOutput:
    """A command's output as a terminal would show it, with no binary data and no keys.

    Keys are masked last, because removing an escape sequence can put one together.
    """

    def __init__(self, secrets: Secrets, files: SpillFiles, sink: Callable[[str], None]) -> None:
        """`sink` gets the text that later output can no longer change."""
        self._masker = OutputMasker(secrets, sink)
        self._terminal = Terminal(self._masker.feed, secrets.scrub_whole)
        self._binary_file = BinaryOutputFile(secrets, files)
        self._filter = BinaryFilter(self._terminal.write, self._binary_file)
        self.bytes_read = 0
        self.lines_read = 0
        """How many newlines the command printed, whether or not their lines still show."""

    @property
    def has_overwritten(self) -> bool:
        """Whether later output has taken the place of some of a line's text."""
        return self._terminal.has_overwritten

    def feed(self, chunk: bytes) -> None:
        """Take the next chunk of output."""
        self.bytes_read += len(chunk)
        self.lines_read += chunk.count(b"\n")
        self._filter.feed(chunk)

    def screen(self) -> str:
        """The text that follows what the sink has had, as it stands now."""
        return self._masker.peek(self._terminal.screen())

    def end_binary(self) -> None:
        """Stop waiting for more binary data, so that the text after it shows."""
        self._filter.end_binary()

    def finish(self) -> None:
        """Pass all remaining text to the sink. Call it once, when the output has ended."""
        self._filter.finish()
        self._binary_file.close()
        self._masker.feed(self._terminal.screen())
        self._masker.finish()
