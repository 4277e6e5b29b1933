"""Syntax highlighting one line at a time, at a cost that does not grow with the code block."""

import functools

from pygments.lexer import Lexer  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
from pygments.token import Comment, Error, String  # type: ignore[import-untyped]
from pygments.util import ClassNotFound  # type: ignore[import-untyped]
from rich.style import Style
from rich.syntax import Syntax
from rich.text import Text

from soba.tui.scrollback import plain_text

_MAX_SOURCE_CHARACTERS = 2000


@functools.lru_cache(maxsize=32)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return None


class SyntaxHighlighter:
    """Highlights the lines of one code block as they arrive.

    Of earlier lines it keeps only those that opened a string or comment which is still open.
    """

    def __init__(self, language: str, theme: str) -> None:
        self._lexer = _lexer(language) if language else None
        self._theme = Syntax.get_theme(theme)
        self._open_context = ""

    def highlight_line(self, line: str) -> Text:
        """Colour the block's next line. A very long line, or an unknown language, stays plain."""
        text = plain_text(line)
        if not self._lexer or len(line) > _MAX_SOURCE_CHARACTERS:
            return text
        source = f"{self._open_context}{line}\n"
        end, inside, throughout = -len(self._open_context), False, True
        for kind, value in self._lexer.get_tokens(source):
            start, end = end, end + len(value)
            if end > 0 and value:
                inside = kind in String or kind in Comment.Multiline
                throughout &= inside
                if kind not in Error:  # a line out of its context can look wrong
                    style = self._theme.get_style_for_token(kind)
                    text.stylize(Style(color=style.color, bold=style.bold), max(0, start), end)
        if not inside or len(source) > _MAX_SOURCE_CHARACTERS:
            self._open_context = ""
        elif not (throughout and self._open_context):
            self._open_context = source
        return text
