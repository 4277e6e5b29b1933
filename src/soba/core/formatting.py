"""Short descriptions of tool calls, results and amounts, shared by every front end."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec

from soba.core.result_extent import ResultExtent
from soba.core.results import CHECK_FAILED, Result, RuntimeReceipt
from soba.core.text import escape_control_characters

ReceiptLineKind = Literal["runtime", "changed", "passed", "failed", "unchecked"]

_MAX_PATHS = 20
_PATCHED_PATH = r"(?m)^\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.+)"
_DIFF_HEADER = r"(?m)^--- (?:a/(.*)|/dev/null)\n\+\+\+ (?:b/(.*)|/dev/null)(?:\n|$)"
_SUBJECT_ARGUMENTS = {
    "read": ("path",),
    "write": ("path",),
    "edit": ("path",),
    "search": ("pattern", "glob", "path"),
    "bash": ("command",),
    "jobs": ("action", "id", "pattern", "input"),
    "web_fetch": ("url",),
    "web_search": ("query",),
    "recall": ("query",),
    "ask_user": ("question",),
    # Claude Code's own tools
    "Grep": ("pattern", "glob", "path"),
    "Glob": ("pattern", "path"),
    "WebFetch": ("url",),
    "WebSearch": ("query",),
}


def call_subject(tool: str, arguments: dict[str, Any]) -> str:
    """Describe what a tool call acts on, such as its path or its command.

    An app's tool can have a built-in's name and other arguments. It is then described as any
    other tool is: by its `command` or `path`, or else by all its arguments as JSON.
    """
    if tool == "plan" and "steps" in arguments:  # front ends show the steps separately
        return ""
    if tool == "apply_patch" and (paths := re.findall(_PATCHED_PATH, str(arguments.get("patch")))):
        return ", ".join(dict.fromkeys(path.strip() for path in paths))
    if tool == "task" and arguments.keys() == {"agent", "prompt"}:
        return f"{arguments['agent']}: {arguments['prompt']}"
    keys = _SUBJECT_ARGUMENTS.get(tool, ())
    if any(key in arguments for key in keys):
        return " ".join(str(arguments[key]) for key in keys if arguments.get(key))
    if subject := arguments.get("command") or arguments.get("path"):
        return str(subject)
    return msgspec.json.encode(arguments).decode() if arguments else ""


def describe_extent(extent: ResultExtent | None, translate: Callable[..., str] = str.format) -> str:
    """Say what a read or a search returned, as in "lines 1-40 of 120" and "3 matches in 2 files".

    It is empty if that is not known. `translate` is as for `receipt`.
    """
    if extent is None:
        return ""
    if extent.total_lines == 0:
        return translate("empty")
    if extent.first_line is not None:
        first, last = extent.first_line, extent.last_line
        if extent.cut:
            lines = translate("the start of line {line}", line=first)
        elif first == last:
            lines = translate("line {line}", line=first)
        else:
            lines = translate("lines {first}-{last}", first=first, last=last)
        if extent.total_lines is None or (first, last, extent.cut) == (
            1,
            extent.total_lines,
            False,
        ):
            return lines
        return translate("{lines} of {total}", lines=lines, total=extent.total_lines)

    more = "+" if extent.cut else ""
    count = f"{extent.files}{more}"
    special = {"0": translate("no files"), "1": translate("1 file")}
    files = special.get(count) or translate("{count} files", count=count)
    if extent.matches is None:
        return "" if extent.files is None else files
    if (count := f"{extent.matches}{more}") == "0":
        return translate("no matches")
    matches = translate("1 match") if count == "1" else translate("{count} matches", count=count)
    if extent.cut or (extent.files or 0) < 2:
        return matches
    return translate("{matches} in {files}", matches=matches, files=files)


def diff_body(diff: str) -> str:
    """A call's diff, with headers only if it has several files, a move or a deletion."""
    names = re.findall(_DIFF_HEADER, diff)
    needs_headers = len(names) > 1 or any(old not in ("", new) for old, new in names)
    return diff if needs_headers else "".join(diff.split("\n", 2)[2:])


def diff_paths(diff: str) -> tuple[str, ...]:
    """The files that a call's diff names."""
    names = (name for pair in re.findall(_DIFF_HEADER, diff) for name in pair)
    return tuple(dict.fromkeys(filter(None, names)))


def count_changed_lines(diff: str) -> tuple[int, int]:
    """Count the lines that a diff adds, and those that it removes."""
    text = "\n" + re.sub(_DIFF_HEADER, "", diff)
    return text.count("\n+"), text.count("\n-")


def one_line(text: str, length: int) -> str:
    """Fit `text` on one line of at most `length` characters, with control characters escaped."""
    line = " ".join(escape_control_characters(text[: 4 * length]).split())
    return line if len(line) <= length and len(text) <= 4 * length else f"{line[: length - 1]}…"


def receipt(
    result: Result, translate: Callable[..., str] = str.format, quote: Callable[[str], str] = str
) -> list[tuple[str, ReceiptLineKind]]:
    """List what a run changed and what was checked afterwards, as lines with their kinds.

    The list is empty if the run is known to have changed nothing, on one runtime and with no check.
    `translate(message, **values)` puts a message in the user's language and fills it in;
    `bin/translate` finds the messages by that name. `quote` marks up each path and command.
    """
    lines: list[tuple[str, ReceiptLineKind]] = [
        (line, "runtime") for line in runtime_lines(result.runtimes, translate)
    ]
    if not result.changed and result.verified is None and result.receipt_complete:
        return lines

    def listed(paths: Sequence[str]) -> str:
        text = ", ".join(quote(one_line(path, 200)) for path in paths[:_MAX_PATHS])
        if (hidden := len(paths) - _MAX_PATHS) > 0:
            return translate("{paths}, and {count} more", paths=text, count=hidden)
        return text

    if result.changed:
        lines.append((translate("Changed: {paths}", paths=listed(result.changed)), "changed"))
    if not result.receipt_complete:
        text = translate("Incomplete receipt: what else the run changed or spent is unknown.")
        lines.append((text, "unchecked"))
    if result.changed_tests:
        tests = listed(result.changed_tests)
        text = translate("Existing tests changed or deleted: {paths}", paths=tests)
        lines.append((text, "unchecked"))
    for check in result.checks:
        if check.exit_code_hidden:
            outcome = translate("result unknown: a pipe or a later command hid the exit code")
        elif check.exit_code is None and not result.receipt_complete:
            outcome = translate("result unknown")
        elif check.exit_code is None:
            outcome = translate("did not finish")
        else:
            outcome = translate("exit {code}", code=check.exit_code)
        command = quote(one_line(check.command, 120))
        text = translate("Checked: {command} ({outcome})", command=command, outcome=outcome)
        kind: ReceiptLineKind = "passed" if check.exit_code == 0 else "failed"
        lines.append((text, "unchecked" if check.exit_code_hidden else kind))
    if result.verified is not None:
        lines.append((verdict(result, translate), "passed" if result.verified else "failed"))
    elif not result.checks and result.receipt_complete:
        text = translate("Not checked: no check ran after the last change.")
        lines.append((text, "unchecked"))
    return lines


def runtime_lines(
    parts: Sequence[RuntimeReceipt], translate: Callable[..., str] = str.format
) -> list[str]:
    """A line for each runtime of a run. Like runs of one sub-agent share theirs."""
    groups: dict[tuple[str, str], list[RuntimeReceipt]] = {}
    for part in parts:
        name = one_line(f"{part.runtime}/{part.model} ({part.cost_class})", 160)
        label = translate("Runtime {name}", name=name)
        if part.agent:
            agent = one_line(part.agent, 80)
            label = translate("Sub-agent {agent} on {name}", agent=agent, name=name)
        groups.setdefault((label, _runtime_outcome(part, translate)), []).append(part)
    lines = []
    for (label, outcome), group in groups.items():
        costs, cost = [part.cost for part in group], translate("cost unknown")
        if None not in costs:
            cost = run_cost(sum(filter(None, costs)), any(part.cost_estimated for part in group))
        times = f" ×{len(group)}" if len(group) > 1 else ""
        lines.append(f"{label}: {outcome}{times}, {cost}")
    return lines


def _runtime_outcome(part: RuntimeReceipt, translate: Callable[..., str]) -> str:
    by_code = {
        CHECK_FAILED: translate("did not pass the check"),
        "max_turns": translate("reached the turn limit"),
    }
    by_status = {
        "completed": translate("completed"),
        "cancelled": translate("cancelled"),
        "stalled": translate("stalled"),
        "limit": translate("stopped at a limit ({code})", code=one_line(part.error_code, 40)),
        "failed": translate("failed ({code})", code=one_line(part.error_code, 40)),
    }
    return by_code.get(part.error_code) or by_status[part.status]


def verdict(result: Result, translate: Callable[..., str] = str.format) -> str:
    """Say how the check of a run that had one came out."""
    if result.verified:
        return translate("Verified: the check passed.")
    if result.error and result.error.code == CHECK_FAILED:
        return translate("Not verified: the check did not pass.")
    return translate("Not verified: the run ended before its check passed.")


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 turn" and "2 turns"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def tokens(count: int) -> str:
    """Abbreviate a token count, as in "950", "32.8k" and "1.2M"."""
    if count >= 999_500:
        return f"{count / 1e6:.3g}M"
    return f"{count / 1000:.3g}k" if count >= 1000 else str(count)


def dollars(cost: float) -> str:
    """Format a cost in US dollars, with four decimals below $1 so that it never reads as free."""
    if 0 < cost < 0.00005:
        return "<$0.0001"
    return f"${cost:.4f}" if 0 < cost < 1 else f"${cost:.2f}"


def run_cost(cost: float, estimated: bool) -> str:
    """Format a run's cost, and say if it is an estimate."""
    return f"{dollars(cost)} (estimated)" if estimated else dollars(cost)


def local_time(stamp: str) -> str:
    """Format an ISO timestamp in the user's time zone. Other text is returned as it is."""
    try:
        return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")
    except ValueError:
        return stamp
