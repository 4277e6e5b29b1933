"""The `edit` tool: replace exact text, and leave every other byte alone."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import MASK, Secrets
from soba.tools.files.content import (
    common_prefix_and_suffix,
    crlf_note,
    display_text,
    line_number,
    split_bom,
    with_lf,
)
from soba.tools.files.edit_hints import explain_mismatch
from soba.tools.files.encoding import is_binary_or_wide, require_safe_edit
from soba.tools.files.writer import MASK_REFUSAL, MAX_LOADED_BYTES, FileBeforeEdit, FileWriter

_MAX_MATCHES = 50_000
_MAX_SHOWN_LINE_BYTES = 160
_MAX_LISTED = 10


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    old: str
    new: str
    all: bool | None = None


class EditTool:
    """The tool that replaces exact text in an existing file."""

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

    def __init__(self, writer: FileWriter, secrets: Secrets) -> None:
        self._writer = writer
        self._secrets = secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Replace the one match of `old`, or every match with `all`, keeping line endings."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        original = self._writer.load_existing(args.path)
        _require_editable(original)
        old, new = with_lf(args.old.encode()), with_lf(args.new.encode())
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
        step, max_matches = (len(old), _MAX_MATCHES) if args.all else (1, _MAX_LISTED)
        offsets = list(islice(_find(text, old, step), max_matches + 1))
        mask = MASK.encode()
        uses_mask = new.count(mask) > old.count(mask) or (mask in old and not offsets)
        if uses_mask and self._secrets.found_in(display_text(body)):
            raise ToolError(MASK_REFUSAL)
        require_safe_edit(args.path, bom + text, old, new, [len(bom) + at for at in offsets])
        if not offsets:
            hint = explain_mismatch(text, old, new, context.max_bytes // 2)
            raise ToolError(f"`old` was not found in {args.path}. {hint}")
        if len(offsets) > 1 and not args.all:
            raise _ambiguous_match_error(args.path, text, old, offsets)
        if len(offsets) > max_matches or len(offsets) * (len(new) - len(old)) > MAX_LOADED_BYTES:
            raise ToolError(f"That is too much to replace at once in {args.path}. Use bash.")

        line = line_number(text, offsets[0])
        where = f"at line {line}" if len(offsets) == 1 else f"in {len(offsets)} places"
        data = bom + _replace(body, offsets, old, new)
        summary = f"Edited {args.path} {where}."
        return await self._writer.apply("edit", original, data, summary, context)


def _require_editable(original: FileBeforeEdit) -> None:
    if not original.fully_loaded:
        raise ToolError(
            f"{original.path} is over {MAX_LOADED_BYTES >> 20} MiB, too large for edit. Use bash."
        )
    if is_binary_or_wide(original.data):
        raise ToolError(f"{original.path} is binary or UTF-16, and edit changes only UTF-8 text.")


def _find(text: bytes, old: bytes, step: int) -> Iterator[int]:
    offset = text.find(old)
    while offset >= 0:
        yield offset
        offset = text.find(old, offset + step)


def _quote_line(text: bytes, offset: int) -> str:
    """Show a line with its number. A long one is omitted, as half of a key would not be masked."""
    end = text.find(b"\n", offset)
    line = text[text.rfind(b"\n", 0, offset) + 1 : end if end >= 0 else None]
    quoted = display_text(line) if len(line) <= _MAX_SHOWN_LINE_BYTES else "..."
    return f"{line_number(text, offset)}: {quoted}"


def _ambiguous_match_error(path: str, text: bytes, old: bytes, offsets: list[int]) -> ToolError:
    lines = ", ".join(str(line_number(text, offset)) for offset in offsets[:_MAX_LISTED])
    more = ", ..." if len(offsets) > _MAX_LISTED else ""
    count = max(text.count(old), len(offsets))
    return ToolError(
        f"`old` matches {count} places in {path} (lines {lines}{more})."
        " Add nearby lines to `old` to pick one, or set `all` to true to replace every one.\n"
        + "\n".join(dict.fromkeys(_quote_line(text, offset) for offset in offsets[:_MAX_LISTED]))
    )


def _replace(body: bytes, offsets: list[int], old: bytes, new: bytes) -> bytes:
    """Put `new` in place of `old` at each of `offsets`, which count a CRLF as one byte."""
    # What the two share is not rewritten, so in a file of mixed endings it keeps its own.
    head, tail = common_prefix_and_suffix(old, new)
    removed, added = len(old) - head - tail, new[head : len(new) - tail]
    result = bytearray()
    end = counted = 0
    line_end, ending = -1, b"\n"
    for offset in offsets:
        start = _advance(body, end, offset + head - counted)
        if start > line_end:
            line_end, ending = _ending_at(body, start)
        result += body[end:start]
        result += added.replace(b"\n", ending)
        end, counted = _advance(body, start, removed), offset + head + removed
    return bytes(result) + body[end:]


def _advance(body: bytes, offset: int, count: int) -> int:
    """Move an offset on by `count` bytes, where a CRLF is one byte and is never split."""
    while count:
        offset, count = offset + count, body.count(b"\r\n", offset, offset + count + 1)
    return offset


def _ending_at(body: bytes, offset: int) -> tuple[int, bytes]:
    """Return where the line at `offset` ends, and its line ending.

    A last line with no ending takes that of the line before.
    """
    found = body.find(b"\n", offset)
    newline = found if found >= 0 else body.rfind(b"\n")
    ending = b"\r\n" if body.endswith(b"\r\n", 0, newline + 1) else b"\n"
    return found if found >= 0 else len(body), ending
