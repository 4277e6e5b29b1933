"""Short descriptions of calls and amounts, which every front end shows alike."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from soba.core.results import Result
from soba.core.text import escape_control_characters

_MOST_PATHS = 20
_SUBJECTS = {
    "read": ("path",),
    "write": ("path",),
    "edit": ("path",),
    "search": ("pattern", "glob", "path"),
    "bash": ("command",),
    "web_search": ("query",),
    "recall": ("query",),
    "plan": (),
}


def call_subject(tool: str, arguments: dict[str, Any]) -> str:
    """What a call is about."""
    if tool not in _SUBJECTS and (main := arguments.get("command") or arguments.get("path")):
        return str(main)
    if tool in _SUBJECTS:
        return " ".join(str(arguments[key]) for key in _SUBJECTS[tool] if arguments.get(key))
    return msgspec.json.encode(arguments).decode() if arguments else ""


def one_line(text: str, length: int) -> str:
    line = " ".join(escape_control_characters(text[: 4 * length]).split())
    return line if len(line) <= length and len(text) <= 4 * length else f"{line[: length - 1]}…"


def receipt(result: Result, quote: Callable[[str], str] = str) -> list[tuple[str, str]]:
    """What changed and what was checked afterwards: each line, and its colour in a terminal."""
    if not result.changed:
        return []
    more = len(result.changed) - _MOST_PATHS
    paths = ", ".join(quote(one_line(path, 200)) for path in result.changed[:_MOST_PATHS])
    lines = [(f"Changed: {paths}" + f", and {more} more" * (more > 0), "bold")]
    for check in result.checks:
        how = "did not finish" if check.exit_code is None else f"exit {check.exit_code}"
        text = f"Checked: {quote(one_line(check.command, 120))} ({how})"
        lines.append((text, "green" if check.exit_code == 0 else "red"))
    if not result.checks:
        lines.append(("Not checked: no command ran after the last change.", "yellow"))
    return lines


def plural(count: int, noun: str) -> str:
    """A count with its noun, as in "1 turn" and "2 turns"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def tokens(count: int) -> str:
    if count >= 999_500:
        return f"{count / 1e6:.3g}M"
    return f"{count / 1000:.3g}k" if count >= 1000 else str(count)


def dollars(cost: float) -> str:
    if 0 < cost < 0.00005:
        return "<$0.0001"
    return f"${cost:.4f}" if 0 < cost < 1 else f"${cost:.2f}"


def local_time(stamp: str) -> str:
    """A stored UTC time, in the user's zone."""
    try:
        return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")
    except ValueError:
        return stamp
