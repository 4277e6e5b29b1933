"""A change to one file, and an error in one."""

from pathlib import Path

from msgspec import Struct


class FileChange(Struct, frozen=True):
    """One file's content before and after a change. None stands for no file."""

    target: Path
    before: bytes | None
    after: bytes | None
    moved_from: Path | None = None
    """The old path of a file that is moved to `target`. `before` is then its content there."""


class Problem(Struct, frozen=True, order=True):
    """An error in a file. `line` and `column` count from 1, and a column is one code point."""

    line: int
    column: int
    message: str
    code: str = ""
    """The rule or the parser that found it."""
