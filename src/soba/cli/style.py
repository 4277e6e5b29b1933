"""Colour for plain output, in the few codes that every terminal has."""

import os
from typing import TextIO

from soba.core.text import strip_control_characters

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


class AnsiStyle:
    """Colours text with ANSI codes, if `stream` is a terminal and colour is not turned off."""

    def __init__(self, stream: TextIO, no_color: bool = False) -> None:
        self.can_redraw = stream.isatty() and os.environ.get("TERM") != "dumb"
        """Whether the stream is a terminal on which a line can be redrawn."""
        self._coloured = self.can_redraw and not no_color and not os.environ.get("NO_COLOR")

    def __call__(self, text: str, colour: str | None = None) -> str:
        """Return `text` in `colour`, without any control sequences of its own."""
        text = strip_control_characters(text)
        return f"\x1b[{_CODES[colour]}m{text}\x1b[0m" if colour and self._coloured else text

    def diff_line(self, line: str) -> str:
        """Colour one line of a unified diff by its first character."""
        return self(line, {"+": "green", "-": "red", "@": "cyan"}.get(line[:1]))
