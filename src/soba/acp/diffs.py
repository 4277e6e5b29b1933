"""Parsing a unified diff into the old and new text that editors want."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

_RANGES = re.compile(r"@@ -\d+(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")


class DiffHunk(Struct, frozen=True):
    """One changed region of a file, with its context. `line` is where the new text starts."""

    path: str
    line: int
    old: str | None
    """None in a new file."""
    new: str


def parse(diff: str, workspace: Path) -> Iterator[DiffHunk | str]:
    """Yield each hunk, and as a string each other line, such as a note that the diff was cut."""
    lines = _lines(diff)
    path = old_name = ""
    for line in lines:
        if line.startswith("--- "):
            old_name = _name(line)
        elif line.startswith("+++ "):
            name = _name(line)
            path = os.path.normpath(workspace / (name or old_name))
            if old_name not in ("", name):  # which no hunk can show
                yield f"Move {old_name} to {name}\n" if name else f"Delete {old_name}\n"
        elif path and (ranges := _RANGES.match(line)):
            old: list[str] = []
            new: list[str] = []
            sizes = int(ranges[1] or 1), int(ranges[3] or 1)
            note = ""
            while (len(old), len(new)) != sizes and (line := next(lines, "")):
                if line[0] not in " +-":
                    note = line
                    break
                if line[0] != "+":
                    old.append(line[1:])
                if line[0] != "-":
                    new.append(line[1:])
            yield DiffHunk(path, int(ranges[2]), "".join(old) if old_name else None, "".join(new))
            if note:
                yield note
        else:
            yield line


def _name(header: str) -> str:
    """The path in a `---` or `+++` line, which is empty for no file."""
    return re.sub(r"^[ab]/|^/dev/null$", "", header[4:].removesuffix("\n"))


def _lines(diff: str) -> Iterator[str]:
    """Yield each line with its newline, unless the diff marks it as having none."""
    for line, unended in re.findall(r"(.*)\n(\\ .*\n)?", diff.removesuffix("\n") + "\n"):
        yield line if unended else f"{line}\n"
