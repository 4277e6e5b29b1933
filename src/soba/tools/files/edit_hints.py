"""Telling the model why an edit's text was not found, and what the file has instead."""

import io
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from soba.core.formatting import plural
from soba.tools.files.content import UNDECODED, display_text

_SEARCH_SECONDS = 0.05
_PIECE_BYTES = 5
_MAX_PIECES = 400
_MAX_HITS = 50
_MAX_LINES = 40


def explain_mismatch(
    text: bytes, old: bytes, new: bytes, max_bytes: int, names: tuple[str, str] = ("`old`", "`new`")
) -> str:
    """Explain why `old` is not in `text`, quoting up to `max_bytes` of the nearest match.

    `text`, `old` and `new` must have LF endings. `names` are what the message calls the last two.
    """
    if UNDECODED.encode() in old:
        return f"{UNDECODED} stands for bytes that are not UTF-8. Leave it out of {names[0]}."
    old = old.strip(b"\n")
    stripped, wanted = _strip_spaces(text), _strip_spaces(old)
    offset = stripped.find(wanted) if wanted.strip() else -1
    first = stripped.count(b"\n", 0, offset) if offset >= 0 else _likeliest_line(stripped, wanted)
    if first is None:
        return "Nothing there is like it. Read the file, and copy the text exactly."

    # A near match may be a line or two off, or longer than `old`.
    margin = 0 if offset >= 0 else 2
    count = min(old.count(b"\n") + 1 + 2 * margin, _MAX_LINES)
    first = max(0, first - margin)
    lines = _lines(text, first, count)
    excerpt = b"".join(lines)
    if offset >= 0:
        cause = _whitespace_difference(lines, old, names[0])
    elif new.strip() and new in excerpt and new not in old:
        cause = f"{names[1]} is already there, so this edit may have been made. "
    else:
        cause = ""
    cut = "\n[cut]" if len(excerpt) > max_bytes else ""
    where = f"The nearest text, from line {first + 1}:"
    return f"{cause}{where}\n{display_text(excerpt[:max_bytes])}{cut}"


def _strip_spaces(text: bytes) -> bytes:
    """Remove spaces, tabs and no-break spaces, keeping every line in its place."""
    return text.replace("\N{NO-BREAK SPACE}".encode(), b"").translate(None, b" \t\r")


def _lines(text: bytes, first: int, count: int) -> list[bytes]:
    return list(islice(io.BytesIO(text), first, first + count))


def _whitespace_difference(lines: list[bytes], old: bytes, name: str) -> str:
    pairs = zip(
        display_text(b"".join(lines)).split("\n"), display_text(old).split("\n"), strict=False
    )
    for index, (actual, given) in enumerate(pairs):
        if actual == given:
            continue
        if "\N{NO-BREAK SPACE}" in actual:
            return "Only whitespace differs: the file has no-break spaces (U+00A0). "
        has, got = _describe_indent(actual), _describe_indent(given)
        if has != got and (index or given not in actual):  # `old` may start inside a line
            return f"Only whitespace differs: the file indents with {has} where {name} has {got}. "
        if actual.rstrip() == given.rstrip():
            return "Only whitespace differs, at the end of a line. "
    return "Only whitespace differs. "


def _describe_indent(line: str) -> str:
    indent = line[: len(line) - len(line.lstrip(" \t"))]
    counts = {"tab": indent.count("\t"), "space": indent.count(" ")}
    parts = [plural(count, kind) for kind, count in counts.items() if count]
    return " and ".join(parts) or "nothing"


def _likeliest_line(text: bytes, wanted: bytes) -> int | None:
    """Guess the line at which a near match for `wanted` starts.

    Each piece of `wanted` votes for the lines where the match would start, and rare pieces count
    most.
    """
    deadline = time.monotonic() + _SEARCH_SECONDS
    votes: dict[int, float] = defaultdict(float)
    for index, piece in islice(_pieces(wanted), _MAX_PIECES):
        hits = list(islice(lines_holding(text, piece), _MAX_HITS))
        for line in hits:
            votes[max(0, line - index)] += len(piece) / len(hits)
        if time.monotonic() > deadline:
            break
    return max(votes, key=votes.__getitem__, default=None)


def _pieces(wanted: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the whole lines of `wanted` and then parts of them, each with its line's index.

    Whole lines come first because they are the best evidence.
    """
    lines = list(enumerate(wanted.split(b"\n")[:_MAX_LINES]))
    yield from ((index, line) for index, line in lines if line)
    for index, line in lines:
        for start in range(len(line) - _PIECE_BYTES + 1):
            yield index, line[start : start + _PIECE_BYTES]


def lines_holding(text: bytes, piece: bytes) -> Iterator[int]:
    """Yield the index of each line that has `piece` in it."""
    line = start = 0
    while (offset := text.find(piece, start)) >= 0:
        line += text.count(b"\n", start, offset)
        yield line
        start = text.find(b"\n", offset)
        if start < 0:
            return
