"""The parts of a unified diff, for an edit that an agent describes by its texts."""

import difflib


def diff_header(shown_path: str, exists: bool) -> str:
    """The two lines that name the file."""
    return f"--- {f'a/{shown_path}' if exists else '/dev/null'}\n+++ b/{shown_path}\n"


def diff_hunks(old: str, new: str) -> str:
    """The hunks that turn `old` into `new`."""
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    lines = list(difflib.unified_diff(before, after, lineterm=""))
    return "".join(f"{line}\n" for line in lines[2:])
