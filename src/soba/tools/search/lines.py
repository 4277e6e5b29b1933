"""Reading the matching lines of given files from ripgrep, each cut to the part that matches."""

import os
import re
from collections.abc import AsyncGenerator, Sequence

from msgspec import Struct

from soba.tools.search.process import Ripgrep, run_ripgrep
from soba.tools.search.query import Query

_MAX_COLUMNS = 300
_COLUMNS_BEFORE = 100
_MAX_CHARACTER_BYTES = 4
_WINDOW_BYTES = (_MAX_COLUMNS + 1) * _MAX_CHARACTER_BYTES
# A match is `name NUL line:column:text`, and a line of context is `name NUL line-text`.
_HEADER = re.compile(rb"\./([^\0]*)\0(\d+)(?::(\d+):|-)")
_OPTIONS = ("--text", "--threads=1", "--line-number", "--column", "--with-filename", "--no-heading")


class Line(Struct, frozen=True):
    """A line to show: a match, or context around one."""

    name: str
    number: int
    is_match: bool
    text: str


async def read_lines(query: Query, names: Sequence[str]) -> AsyncGenerator[Line]:
    """Yield the lines of the files in order. Raises OutOfMemory."""
    options = [*_OPTIONS, *query.pattern_options]
    options += [f"--context={query.context}", "--no-context-separator"]
    async with run_ripgrep(query, options, names) as ripgrep:
        output = _Output(ripgrep)
        continuation = None
        while header := await output.header():
            name, number, column = os.fsdecode(header[1]), int(header[2]), int(header[3] or 0)
            # Each line of a match across lines is given the column of the first.
            text = await output.excerpt(max(0, column - 1), (name, number, column) == continuation)
            yield Line(name, number, column > 0, text)
            if "--multiline" in options:
                continuation = (name, number + 1, column)
        await ripgrep.finish()


class _Output:
    """ripgrep's output, read so that a line of any length takes little memory."""

    def __init__(self, ripgrep: Ripgrep) -> None:
        self._ripgrep = ripgrep
        self._buffer = b""

    async def header(self) -> re.Match[bytes] | None:
        while not (header := _HEADER.match(self._buffer)):
            if not (chunk := await self._ripgrep.read()):
                return None
            self._buffer += chunk
        self._buffer = self._buffer[header.end() :]
        return header

    async def excerpt(self, offset: int, with_start: bool) -> str:
        """Read to the end of the line, and return the part to show for a match at `offset`."""
        start = max(0, offset - _WINDOW_BYTES)
        head, window, length = b"", b"", 0
        while True:
            piece, newline, self._buffer = self._buffer.partition(b"\n")
            head += piece[: _WINDOW_BYTES - len(head)]
            window += piece[max(0, start - length) : max(0, offset + _WINDOW_BYTES - length)]
            length += len(piece)
            if newline:
                break
            self._buffer = await self._ripgrep.read()
            if not self._buffer:
                break
        if offset > length:
            return _cut(b"", head)
        text = _cut(window[: offset - start], window[offset - start :])
        if with_start and text.startswith("[...] "):
            return f"{_cut(b'', head)[:_COLUMNS_BEFORE]} {text}"
        return text


def _cut(before: bytes, after: bytes) -> str:
    """Join the text before a match to the rest, dropping what does not fit in the columns."""
    left, right = (part.decode(errors="replace") for part in (before, after))
    text = (left + right).removesuffix("\r").replace("\0", "\N{SYMBOL FOR NULL}")
    if len(text) <= _MAX_COLUMNS:
        return text
    start = max(0, min(len(left) - _COLUMNS_BEFORE, len(text) - _MAX_COLUMNS))
    end = start + _MAX_COLUMNS
    return ("[...] " if start else "") + text[start:end] + (" [...]" if end < len(text) else "")
