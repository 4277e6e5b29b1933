"""A unified diff for people, bounded in size and in the time that it takes."""

import io
import itertools
import time
from collections.abc import Iterator, Sequence

from soba.tools.files.content import common_prefix_and_suffix, is_binary, split_bom

_CONTEXT_LINES = 3
_MAX_LINES = 10_000
_MAX_BYTES = 100_000
_MATCH_SECONDS = 0.1
_TRUNCATED_NOTE = "[The rest of this diff is too large to show.]\n"

_Hunk = Sequence[tuple[str, int, int, int, int]]


def unified_diff(
    old_name: str, name: str, before: bytes | None, after: bytes | None, *, whole: bool = True
) -> str:
    """Format a change to a file as a unified diff, truncated if it is large.

    None stands for no file. Unless `whole`, `before` is only the start of the old file.
    """
    header = f"--- {'/dev/null' if before is None else f'a/{old_name}'}\n"
    header += f"+++ {'/dev/null' if after is None else f'b/{name}'}\n"
    if before == after:  # only moved
        return header
    if before and is_binary(before):
        header += "[The old content is binary, and is not shown.]\n"
        before = b""
    before, after = split_bom(before or b"")[1], split_bom(after or b"")[1]

    start, tail = _unchanged_ends(before, after)
    old, new = _lines(before[start : len(before) - tail]), _lines(after[start : len(after) - tail])
    hunks = _hunks(old, new)
    if max(len(old), len(new)) == _MAX_LINES:
        whole = False
        hunks = hunks[:-1] or hunks  # the last hunk may come only from the truncation

    skipped = before.count(b"\n", 0, start)
    text = bytearray()
    for line in itertools.chain.from_iterable(_format_hunk(h, old, new, skipped) for h in hunks):
        text += line
        if len(text) > _MAX_BYTES:
            # Whole lines only, since half of a key would not be recognised and hidden.
            del text[-len(line) :]
            whole = False
            break
    return (
        header
        + text.replace(b"\r\n", b"\n").decode(errors="replace")
        + ("" if whole else _TRUNCATED_NOTE)
    )


def _unchanged_ends(before: bytes, after: bytes) -> tuple[int, int]:
    """The bytes at the start and at the end that lie beyond the changes and their context."""
    start, tail = common_prefix_and_suffix(before, after)
    end = len(before) - tail
    for _ in range(_CONTEXT_LINES + 1):
        start = max(0, before.rfind(b"\n", 0, start))
        end = before.find(b"\n", end) + 1 or len(before)
    return start and start + 1, len(before) - end


def _lines(data: bytes) -> list[bytes]:
    return list(itertools.islice(io.BytesIO(data), _MAX_LINES))


def _hunks(old: list[bytes], new: list[bytes]) -> list[_Hunk]:
    from difflib import Match, SequenceMatcher

    deadline = time.monotonic() + _MATCH_SECONDS

    class DeadlineMatcher(SequenceMatcher[bytes]):
        """A matcher that stops at the deadline, since matching is cubic at worst.

        What is still unmatched then shows as replaced outright.
        """

        def find_longest_match(
            self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
        ) -> Match:
            if time.monotonic() > deadline:
                return Match(alo, blo, 0)
            return super().find_longest_match(alo, ahi, blo, bhi)

    return list(DeadlineMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES))


def _format_hunk(hunk: _Hunk, old: list[bytes], new: list[bytes], skipped: int) -> Iterator[bytes]:
    def span(start: int, end: int) -> bytes:
        return b"%d,%d" % (skipped + start + (end > start), end - start)

    def marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            yield (
                mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
            )

    yield b"@@ -%b +%b @@\n" % (span(hunk[0][1], hunk[-1][2]), span(hunk[0][3], hunk[-1][4]))
    for kind, old_start, old_end, new_start, new_end in hunk:
        if kind == "equal":
            yield from marked(b" ", old[old_start:old_end])
        else:
            yield from marked(b"-", old[old_start:old_end])
            yield from marked(b"+", new[new_start:new_end])
