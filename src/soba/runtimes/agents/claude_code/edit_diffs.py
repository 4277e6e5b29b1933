"""Building unified diffs for Claude Code's file edits, before and after they run."""

import contextlib
from pathlib import Path

from soba.runtimes.agents.claude_code.control_protocol import Json
from soba.runtimes.agents.diffs import diff_header, diff_hunks

_MAX_FILE_BYTES = 1_000_000


def proposed_diff(shown_path: str, target: Path, arguments: Json) -> str:
    """Return the diff that an edit would make to `target`.

    If the file cannot be compared, the diff shows only the text in the call's arguments.
    """
    before = None
    with contextlib.suppress(OSError, ValueError):
        if target.is_file() and target.stat().st_size <= _MAX_FILE_BYTES:
            before = target.read_text(encoding="utf-8")
    old = arguments.get("old_string", "")
    new = (
        arguments.get("new_string") or arguments.get("content") or arguments.get("new_source") or ""
    )
    if before is not None and "content" in arguments:
        old = before
    elif before and old and old in before:
        old, new = before, before.replace(old, new, -1 if arguments.get("replace_all") else 1)
    return diff_header(shown_path, target.exists()) + diff_hunks(old, new)


def applied_diff(shown_path: str, tool_use_result: Json) -> str:
    """Return the diff that a finished edit made, from Claude Code's report of it."""
    if tool_use_result.get("type") == "create":
        return diff_header(shown_path, False) + diff_hunks("", tool_use_result.get("content", ""))
    hunks = "".join(
        "@@ -{oldStart},{oldLines} +{newStart},{newLines} @@\n".format_map(hunk)
        + "".join(f"{line}\n" for line in hunk["lines"])
        for hunk in tool_use_result.get("structuredPatch") or ()
    )
    return hunks and diff_header(shown_path, True) + hunks
