"""Replacing exact text in a file's bytes, and leaving every other byte alone."""

from collections.abc import Callable, Iterator
from itertools import islice

from msgspec import Struct

from soba.core.errors import ToolError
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
from soba.tools.files.updates import MAX_LOADED_BYTES, FileBeforeEdit
from soba.tools.files.writer import MASK_REFUSAL

_MAX_MATCHES = 50_000
_MAX_SHOWN_LINE_BYTES = 160
_MAX_LISTED = 10


class Replacement(Struct, forbid_unknown_fields=True):
    """One replacement, as the model gives it."""

    old: str
    new: str
    all: bool | None = None


def require_editable(original: FileBeforeEdit) -> None:
    """Raise ToolError unless the file is text that can be changed in part."""
    if not original.fully_loaded:
        raise ToolError(
            f"{original.path} is over {MAX_LOADED_BYTES >> 20} MiB, too large for edit. Use bash."
        )
    if is_binary_or_wide(original.data):
        raise ToolError(f"{original.path} is binary or UTF-16, and edit changes only UTF-8 text.")


def refuse_masked_key(text: bytes, old: bytes, new: bytes, secrets: Secrets) -> None:
    """Raise ToolError if a change takes the mask for the key in `text` that it stands for."""
    mask = MASK.encode()
    uses_mask = new.count(mask) > old.count(mask) or (mask in old and old not in text)
    if uses_mask and secrets.found_in(display_text(text)):
        raise ToolError(MASK_REFUSAL)


def replace_text(
    path: str,
    data: bytes,
    replacement: Replacement,
    secrets: Secrets,
    max_hint_bytes: int,
    may_match: Callable[[int, int], bool] = lambda start, end: True,
) -> tuple[bytes, list[int]]:
    """Return `data` after a replacement, and where the matches were, or raise ToolError.

    The offsets count a CRLF as one byte and a byte order mark as none, as do those that
    `may_match` gets.
    """
    old, new = with_lf(replacement.old.encode()), with_lf(replacement.new.encode())
    if not old:
        raise ToolError(
            "`old` is empty. To insert, give a nearby line as `old` and repeat it in `new`. "
            "To fill an empty file, use write."
        )
    if old == new:
        note = crlf_note(data)
        raise ToolError(f"`old` and `new` are the same, so there is nothing to change.{note}")

    bom, body = split_bom(data)
    text = with_lf(body)
    # Overlapping matches make one edit ambiguous, but cannot all be replaced.
    step, max_matches = (len(old), _MAX_MATCHES) if replacement.all else (1, _MAX_LISTED)
    found = (offset for offset in _find(text, old, step) if may_match(offset, offset + len(old)))
    offsets = list(islice(found, max_matches + 1))
    refuse_masked_key(text, old, new, secrets)
    require_safe_edit(path, bom + text, old, new, [len(bom) + at for at in offsets])
    if not offsets:
        hint = explain_mismatch(text, old, new, max_hint_bytes)
        raise ToolError(f"`old` was not found in {path}. {hint}")
    if len(offsets) > 1 and not replacement.all:
        raise _ambiguous_match_error(path, text, old, offsets)
    if len(offsets) > max_matches or len(offsets) * (len(new) - len(old)) > MAX_LOADED_BYTES:
        raise ToolError(f"That is too much to replace at once in {path}. Use bash.")
    return bom + replace_at(body, offsets, old, new), offsets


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
    count = max(text.count(old), len(offsets)) if more else len(offsets)
    return ToolError(
        f"`old` matches {count} places in {path} (lines {lines}{more})."
        " Add nearby lines to `old` to pick one, or set `all` to true to replace every one.\n"
        + "\n".join(dict.fromkeys(_quote_line(text, offset) for offset in offsets[:_MAX_LISTED]))
    )


def replace_at(body: bytes, offsets: list[int], old: bytes, new: bytes) -> bytes:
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
