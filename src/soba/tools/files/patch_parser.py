"""Parsing the patch format of `apply_patch`, which OpenAI's models are trained on."""

import re
from typing import Literal

from msgspec import Struct

from soba.core.errors import ToolError
from soba.core.formatting import one_line

_BEGIN, _END, _END_OF_FILE = "*** Begin Patch", "*** End Patch", "*** End of File"
_FILE_HEADER = re.compile(r"\*\*\* (Add|Update|Delete) File: *(\S.*)")
_MOVE = re.compile(r"\*\*\* Move to: *(\S.*)")
_NAMED_PATH = re.compile(r"^[^\S\n]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)", re.M)
_UNIFIED_RANGES = re.compile(r"^-\d+(,\d+)? \+\d+(,\d+)? @@")
# What models put around a patch: a code fence, or a shell's here-document.
_WRAPPER = re.compile(r"(```\w*|(apply_patch\s*)?<<\s*['\"]?\w+['\"]?|EOF|PATCH)?")
_HEADERS = "`*** Add File: PATH`, `*** Update File: PATH` or `*** Delete File: PATH`"


class Hunk(Struct):
    """One changed region of a file."""

    anchors: list[str] = []
    """The text after each `@@`: lines that come before the region, outermost first."""
    lines: list[str] = []
    """Each starts with a space, `-` or `+`."""
    at_end: bool = False
    has_line_numbers: bool = False
    """Whether its `@@` has the ranges of a unified diff, which do not place it."""


class FilePatch(Struct):
    """What a patch does to one file. An added file's content is its one hunk."""

    action: Literal["Add", "Update", "Delete"]
    path: str
    move_to: str | None = None
    hunks: list[Hunk] = []


def named_paths(patch: str) -> list[str]:
    """Every path that a patch may name, even if `parse_patch` would refuse the patch."""
    return list(dict.fromkeys(map(str.strip, _NAMED_PATH.findall(patch))))


def parse_patch(patch: str) -> list[FilePatch]:
    """Split a patch into its files, or raise ToolError with the line that is wrong."""
    lines = patch.replace("\r\n", "\n").split("\n")
    content = [n for n, line in enumerate(lines) if not _WRAPPER.fullmatch(line.strip())]
    if not content or (lines[content[0]].strip(), lines[content[-1]].strip()) != (_BEGIN, _END):
        # Without its end, a patch may have been cut short.
        raise ToolError(f"A patch starts with the line `{_BEGIN}` and ends with `{_END}`.")
    files: list[FilePatch] = []
    blanks = 0
    for number in range(content[0] + 1, content[-1]):
        if not (line := lines[number]):
            blanks += 1
            continue
        if header := _FILE_HEADER.fullmatch(line.rstrip()):
            files.append(FilePatch(header[1], header[2]))  # type: ignore[arg-type]
        elif problem := _add_line(files[-1], line, blanks) if files else f"Expected {_HEADERS}.":
            raise ToolError(f"Line {number + 1} of the patch, `{one_line(line, 80)}`: {problem}")
        blanks = 0
    if not files:
        raise ToolError(f"The patch is empty. Start each file with {_HEADERS}.")
    for file in files:
        if file.action == "Update":
            _drop_idle_hunks(file)
    return files


def _add_line(file: FilePatch, line: str, blanks: int) -> str:
    """Add a line that follows `blanks` empty ones to its file, or return what is wrong with it."""
    last = file.hunks[-1] if file.hunks else None
    if file.action == "Delete":
        return f"A deleted file has no lines. Expected {_HEADERS}."
    if line.rstrip() == _END_OF_FILE:
        if last:
            last.at_end = True
    elif file.action == "Add" and not line.startswith("+"):
        return "Each line of an added file starts with `+`."
    elif move := _MOVE.fullmatch(line.rstrip()):
        if last or file.move_to:
            return "It must come directly after `*** Update File`."
        file.move_to = move[1]
    elif line.startswith("@@"):
        if not last or last.lines:
            file.hunks.append(Hunk())
        rest, ranges = _UNIFIED_RANGES.subn("", line[2:].strip())
        file.hunks[-1].has_line_numbers |= bool(ranges)
        if anchor := rest.removesuffix("@@").strip():
            file.hunks[-1].anchors.append(anchor)
    elif line[0] in " -+":
        if not last or last.at_end:
            file.hunks.append(last := Hunk())
        # Among a hunk's lines, an empty one is a blank line that has lost its first character.
        # Before the first, it matters only if added lines would otherwise have no context.
        if last.lines or (line[0] == "+" and file.action == "Update"):
            last.lines += ["+" if file.action == "Add" else " "] * blanks
        last.lines.append(line)
    elif not line.startswith("\\ No newline"):
        return "Each line of a hunk starts with a space, `-` or `+`."
    return ""


def _drop_idle_hunks(file: FilePatch) -> None:
    """Drop hunks with no lines. One of context alone stays, as it says where the next ones are."""
    file.hunks = [hunk for hunk in file.hunks if hunk.lines]
    if not file.move_to and all(line[0] == " " for hunk in file.hunks for line in hunk.lines):
        raise ToolError(f"The patch for {file.path} has no line that starts with `-` or `+`.")
