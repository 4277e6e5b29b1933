"""Finding where a patch's hunks belong in a file, and applying them.

A hunk has no line numbers. It is placed by its text, its `@@` lines and the order of the hunks,
and refused if those leave a choice.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from msgspec import Struct

from soba.core.errors import ToolError
from soba.core.secrets import Secrets
from soba.tools.files.content import split_bom, with_lf
from soba.tools.files.edit_hints import explain_mismatch, lines_holding
from soba.tools.files.encoding import require_safe_edit
from soba.tools.files.patch_parser import Hunk
from soba.tools.files.replacement import refuse_masked_key, replace_at

_MAX_MATCHES = 10_000
_MAX_LISTED = 10
_SIDES = ("the hunk", "The new text")


class _LineChange(Struct):
    """Lines `start` to `end`, from 0 and without `end`, and the text that replaces them."""

    start: int
    end: int
    new: bytes


class _Placement(Struct):
    """The lines at which a hunk could start, in order, and its changes relative to that line."""

    number: int
    starts: list[int]
    changes: list[_LineChange]

    @property
    def lead(self) -> int:
        """The lines of context before the first change. Another hunk may share those."""
        return self.changes[0].start if self.changes else 0

    @property
    def reach(self) -> int:
        return self.changes[-1].end if self.changes else 0


def apply_hunks(
    path: str, data: bytes, hunks: Sequence[Hunk], secrets: Secrets, max_hint_bytes: int
) -> bytes:
    """Return `data` with every hunk applied, or raise ToolError.

    The byte order mark, the line endings and the lack of a final one are kept.
    """
    bom, body = split_bom(data)
    unended = bool(body) and not body.endswith(b"\n")
    if unended:
        last_break = body.rfind(b"\n")
        # After a lone CR, a bare LF would make it part of the ending.
        is_crlf = body.endswith(b"\r\n", 0, last_break + 1) or body.endswith(b"\r")
        body += b"\r\n" if is_crlf else b"\n"
    text = with_lf(body)
    lines = text.split(b"\n")[:-1]
    placements = []
    for number, hunk in enumerate(hunks, 1):
        old, new = _side(hunk, " -"), _side(hunk, " +")
        refuse_masked_key(text, old, new, secrets)
        if hunk.has_line_numbers and lines and not old:
            raise ToolError(f"Hunk {number} for {path} needs context. Line numbers are not used.")
        if not (starts := _possible_starts(text, lines, hunk, old)):
            if not old:
                cause = "No line is like the one after its `@@`."
            elif _matching_lines(_rstrip(text), _rstrip(old)):
                cause = "Its text is only above its `@@` line, which must come first."
            else:
                cause = explain_mismatch(text, old, new, max_hint_bytes, _SIDES)
            raise ToolError(f"Hunk {number} does not match {path}. {cause}")
        placements.append(_Placement(number, starts, list(_changes(hunk))))

    offsets = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
    for change in reversed(_place(path, placements)):
        offset = offsets[change.start]
        old = text[offset : offsets[change.end]]
        require_safe_edit(path, bom + text, old, change.new, [len(bom) + offset])
        body = replace_at(body, [offset], old, change.new)
    if unended:
        body = body.removesuffix(b"\n").removesuffix(b"\r")
    return bom + body


def _side(hunk: Hunk, marks: str) -> bytes:
    return "".join(f"{line[1:]}\n" for line in hunk.lines if line[0] in marks).encode()


def _changes(hunk: Hunk) -> Iterator[_LineChange]:
    position = 0
    for is_context, group in itertools.groupby(hunk.lines, lambda line: line[0] == " "):
        part = Hunk(lines=list(group))
        start, position = position, position + sum(line[0] != "+" for line in part.lines)
        if not is_context:
            yield _LineChange(start, position, _side(part, "+"))


def _possible_starts(text: bytes, lines: list[bytes], hunk: Hunk, old: bytes) -> list[int]:
    anchored = _anchor_lines(text, lines, hunk.anchors)
    if not old:  # added lines alone follow their `@@` line, or end the file
        return [at + 1 for at in anchored] if hunk.anchors and not hunk.at_end else [len(lines)]
    length = old.count(b"\n")
    # A misquoted `@@` line does no harm if the text is unique. A true one may be among its lines.
    lowest = anchored[0] - length + 1 if anchored else 0
    starts = [at for at in _matching_lines(text, old) if at >= lowest] or [
        at for at in _matching_lines(_rstrip(text), _rstrip(old)) if at >= lowest
    ]
    if hunk.at_end and len(lines) - length in starts:
        return [len(lines) - length]
    # The first match after each `@@` line.
    following = {bisect_left(starts, line) for line in anchored} - {len(starts)}
    return [starts[index] for index in sorted(following)] or starts


def _rstrip(text: bytes) -> bytes:
    return b"\n".join(line.rstrip() for line in text.split(b"\n"))


def _matching_lines(text: bytes, wanted: bytes) -> list[int]:
    """The lines at which the whole lines of `wanted` start."""
    text, wanted = b"\n" + text, b"\n" + wanted
    found: list[int] = []
    line = counted = 0
    offset = text.find(wanted)
    while offset >= 0:
        line, counted = line + text.count(b"\n", counted, offset), offset
        found.append(line)
        if len(found) > _MAX_MATCHES:
            raise ToolError(f"A hunk matches over {_MAX_MATCHES} places. Add context to it.")
        offset = text.find(wanted, offset + 1)
    return found


def _anchor_lines(text: bytes, lines: list[bytes], anchors: Sequence[str]) -> list[int]:
    """The lines that the last of a hunk's `@@` lines may mean, given those before it."""
    found: list[int] = []
    for depth, anchor in enumerate(map(str.encode, anchors)):
        holding = list(lines_holding(text, anchor))
        matches = [number for number in holding if lines[number].strip() == anchor] or holding
        if depth:
            following = {bisect_left(matches, line + 1) for line in found} - {len(matches)}
            matches = [matches[index] for index in sorted(following)]
        found = matches
    return found


def _place(path: str, placements: list[_Placement]) -> list[_LineChange]:
    """Choose each hunk's start, and return all the changes in the file's order."""
    if all(len(placement.starts) == 1 for placement in placements):
        placements = sorted(placements, key=lambda placement: placement.starts[0] + placement.lead)
    # Only one arrangement exists if the earliest possible one is also the latest.
    earliest, free = [], 0
    for placement in placements:
        index = bisect_left(placement.starts, free - placement.lead)
        if index == len(placement.starts):
            raise ToolError(
                f"Hunk {placement.number} for {path} overlaps another, or is out of order."
            )
        earliest.append(placement.starts[index])
        free = earliest[-1] + placement.reach
    limit = float("inf")
    for placement, first in zip(reversed(placements), reversed(earliest), strict=True):
        fitting = [at for at in placement.starts if first <= at <= limit - placement.reach]
        if len(fitting) > 1 and placement.changes:
            shown = ", ".join(str(at + 1) for at in fitting[:_MAX_LISTED])
            more = ", ..." if len(fitting) > _MAX_LISTED else ""
            raise ToolError(
                f"Hunk {placement.number} matches several places in {path} (lines {shown}{more}). "
                "Add context, or put the line of its class or function after `@@`."
            )
        limit = fitting[-1] + placement.lead
    return [
        _LineChange(start + change.start, start + change.end, change.new)
        for placement, start in zip(placements, earliest, strict=True)
        for change in placement.changes
    ]
