"""The diffs of Claude Code's file tools, before and after they run."""

import contextlib
import difflib
from pathlib import Path

from soba.runtimes.agents.claude_code.control_protocol import Json

_MOST_BYTES = 1_000_000


def proposed(name: str, target: Path, given: Json) -> str:
    """What a call would do. Where the file cannot be compared, it is just the call's own text."""
    before = None
    with contextlib.suppress(OSError, ValueError):
        if target.is_file() and target.stat().st_size <= _MOST_BYTES:
            before = target.read_text(encoding="utf-8")
    old = given.get("old_string", "")
    new = given.get("new_string") or given.get("content") or given.get("new_source") or ""
    if before is not None and "content" in given:
        old = before
    elif before and old and old in before:
        old, new = before, before.replace(old, new, -1 if given.get("replace_all") else 1)
    return _header(name, target.exists()) + _hunks(old, new)


def made(name: str, outcome: Json) -> str:
    """What a call did, from its `tool_use_result`."""
    if outcome.get("type") == "create":
        return _header(name, False) + _hunks("", outcome.get("content", ""))
    hunks = "".join(
        "@@ -{oldStart},{oldLines} +{newStart},{newLines} @@\n".format_map(hunk)
        + "".join(f"{line}\n" for line in hunk["lines"])
        for hunk in outcome.get("structuredPatch") or ()
    )
    return hunks and _header(name, True) + hunks


def _header(name: str, exists: bool) -> str:
    return f"--- {f'a/{name}' if exists else '/dev/null'}\n+++ b/{name}\n"


def _hunks(old: str, new: str) -> str:
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    lines = list(difflib.unified_diff(before, after, lineterm=""))
    return "".join(f"{line}\n" for line in lines[2:])
