"""The `edit` tool: replace exact text, and leave every other byte alone."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import MASK, Secrets
from soba.tools.files.content import common_ends, crlf_note, is_binary, shown, split_bom, with_lf
from soba.tools.files.nearest import explain_miss
from soba.tools.files.writer import LOADED_BYTES, MASK_REFUSAL, FileWriter, OriginalFile

_MOST_MATCHES = 50_000
_LONGEST_SHOWN = 160
_MATCHES_NAMED = 10


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    old: str
    new: str
    all: bool | None = None


class EditTool:
    read_only = False
    spec = ToolSpec(
        "edit",
        "Replace text in a file that you have read. "
        "`old` must match exactly, whitespace included, and only once.",
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "old": {"type": "string"},
                "new": {"type": "string"},
                "all": {"type": "boolean", "description": "Replace every match"},
            },
            "required": ["path", "old", "new"],
        },
    )

    def __init__(self, changes: FileWriter, secrets: Secrets) -> None:
        self._changes = changes
        self._secrets = secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        given = msgspec.convert(arguments, _Arguments, strict=False)
        original = self._changes.load_existing(given.path)
        _require_editable(original)
        old, new = with_lf(given.old.encode()), with_lf(given.new.encode())
        if not old:
            raise ToolError(
                "`old` is empty. To insert, give a nearby line as `old` and repeat it in `new`. "
                "To fill an empty file, use write."
            )
        if old == new:
            note = crlf_note(original.data)
            raise ToolError(f"`old` and `new` are the same, so there is nothing to change.{note}")

        bom, body = split_bom(original.data)
        text = with_lf(body)
        # Overlapping matches make one edit ambiguous, but cannot all be replaced.
        step, most = (len(old), _MOST_MATCHES) if given.all else (1, _MATCHES_NAMED)
        places = list(islice(_find(text, old, step), most + 1))
        mask = MASK.encode()
        uses_mask = new.count(mask) > old.count(mask) or (mask in old and not places)
        if uses_mask and self._secrets.found_in(shown(body)):
            raise ToolError(MASK_REFUSAL)
        if not places:
            hint = explain_miss(text, old, new, context.max_bytes // 2)
            raise ToolError(f"`old` was not found in {given.path}. {hint}")
        if len(places) > 1 and not given.all:
            raise _ambiguous(given.path, text, old, places)
        if len(places) > most or len(places) * (len(new) - len(old)) > LOADED_BYTES:
            raise ToolError(f"That is too much to replace at once in {given.path}. Use bash.")

        line = _line_at(text, places[0])
        where = f"at line {line}" if len(places) == 1 else f"in {len(places)} places"
        data = bom + _replace(body, places, old, new)
        summary = f"Edited {given.path} {where}."
        return await self._changes.apply("edit", original, data, summary, context)


def _require_editable(original: OriginalFile) -> None:
    if not original.whole:
        raise ToolError(
            f"{original.path} is over {LOADED_BYTES >> 20} MiB, too large for edit. Use bash."
        )
    if is_binary(original.data):
        raise ToolError(f"{original.path} is binary or UTF-16, and edit changes only UTF-8 text.")


def _find(text: bytes, old: bytes, step: int) -> Iterator[int]:
    place = text.find(old)
    while place >= 0:
        yield place
        place = text.find(old, place + step)


def _line_at(text: bytes, place: int) -> int:
    return text.count(b"\n", 0, place) + 1


def _line_around(text: bytes, place: int) -> str:
    """A line too long to show is left out whole, as half of a key would not be masked."""
    end = text.find(b"\n", place)
    line = text[text.rfind(b"\n", 0, place) + 1 : end if end >= 0 else None]
    return f"{_line_at(text, place)}: {shown(line) if len(line) <= _LONGEST_SHOWN else '...'}"


def _ambiguous(path: str, text: bytes, old: bytes, places: list[int]) -> ToolError:
    lines = ", ".join(str(_line_at(text, place)) for place in places[:_MATCHES_NAMED])
    more = ", ..." if len(places) > _MATCHES_NAMED else ""
    return ToolError(
        f"`old` matches {max(text.count(old), len(places))} places in {path} (lines {lines}{more})."
        " Add nearby lines to `old` to pick one, or set `all` to true to replace every one.\n"
        + "\n".join(dict.fromkeys(_line_around(text, place) for place in places[:_MATCHES_NAMED]))
    )


def _replace(body: bytes, places: list[int], old: bytes, new: bytes) -> bytes:
    """`body` with `new` for `old` at each of `places`, which count a CRLF as one byte."""
    # What the two share is not rewritten, so in a file of mixed endings it keeps its own.
    head, tail = common_ends(old, new)
    removed, added = len(old) - head - tail, new[head : len(new) - tail]
    result = bytearray()
    end = counted = 0
    line_end, ending = -1, b"\n"
    for place in places:
        start = _advance(body, end, place + head - counted)
        if start > line_end:
            line_end, ending = _ending_at(body, start)
        result += body[end:start]
        result += added.replace(b"\n", ending)
        end, counted = _advance(body, start, removed), place + head + removed
    return bytes(result) + body[end:]


def _advance(body: bytes, place: int, count: int) -> int:
    """The place `count` bytes further on, where a CRLF is one byte and is never split."""
    while count:
        place, count = place + count, body.count(b"\r\n", place, place + count + 1)
    return place


def _ending_at(body: bytes, place: int) -> tuple[int, bytes]:
    """Where the line at `place` ends, and how. An unfinished line goes by the one before."""
    found = body.find(b"\n", place)
    newline = found if found >= 0 else body.rfind(b"\n")
    ending = b"\r\n" if body.endswith(b"\r\n", 0, newline + 1) else b"\n"
    return found if found >= 0 else len(body), ending
