"""The text that tells the model about new errors."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest

from soba.core.text import replace_surrogates, strip_control_characters
from soba.tools.diagnostics.change import Problem

MAX_LISTED = 12
_MESSAGE_CHARS = 240
_CODE_CHARS = 60


def format_report(found: Mapping[str, Sequence[Problem]], notes: Sequence[str]) -> str:
    """List the errors in each named file, then the notes. Both together stay a few kilobytes."""
    files = [
        [(index, problem, name) for problem in sorted(set(problems))]
        for index, (name, problems) in enumerate(found.items())
    ]
    # Files take turns, so that one with many errors does not hide the others.
    listed = sorted(islice(filter(None, chain.from_iterable(zip_longest(*files))), MAX_LISTED))
    lines = ["New errors:"] if listed else []
    for _, problem, name in listed:
        code = f" [{one_line(problem.code, _CODE_CHARS)}]" if problem.code else ""
        message = one_line(problem.message, _MESSAGE_CHARS)
        lines.append(f"{name}:{problem.line}:{problem.column}: {message}{code}")
    if more := sum(map(len, files)) - len(listed):
        lines.append(f"[{more} more not shown.]")
    return replace_surrogates("\n".join([*lines, *(f"[{note}]" for note in notes)]))


def one_line(text: str, width: int) -> str:
    """Fit untrusted text on one line. It is cut between words, as half a key is not masked."""
    words = strip_control_characters(text[: width * 20]).split()
    if len(text) > width * 20:
        words[-1:] = ["..."]
    return textwrap.shorten(" ".join(words), width, placeholder=" ...", break_on_hyphens=False)
