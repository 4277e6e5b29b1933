"""Describing a model's surroundings to it: the mode, what is closed, git and the files."""

import json
import re

from soba.core.models import is_small_window
from soba.policy.hosts import closed_network_reason
from soba.policy.modes import LEVELS
from soba.store.prompt_state import Excerpt, PromptState, Situation, WorkspaceOverview

EDITING_TOOLS = ("edit", "apply_patch", "write")
DESCRIBED_TOOLS = ("read", "search", *EDITING_TOOLS, "bash")

_MAX_NAME_LENGTH = 120


def quote(name: str, *, always: bool = False) -> str:
    """Write a file's or a branch's name so that it can be taken for nothing but one name."""
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[: _MAX_NAME_LENGTH // 2]}…{name[-_MAX_NAME_LENGTH // 2 :]}"
    if not always and re.fullmatch(r"[\w./@+-]+", name):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable()).replace("<", "\\u003c")


def quote_path(path: str) -> str:
    """Write a folder that the user chose in full, escaped only if it would not stay on one line."""
    return path if path.isprintable() else json.dumps(path)


def editing_tools(situation: Situation) -> str:
    """Name the tools with which the model can change files, or return "" if it has none."""
    usable = situation.tools if LEVELS[situation.mode].can_write else situation.replaced
    return " or ".join(name for name in EDITING_TOOLS if name in usable)


def describe_situation(state: PromptState) -> dict[str, str]:
    """The sentences that describe the situation, by topic. One that does not apply is empty."""
    situation = state.situation
    level, (default, longest) = LEVELS[situation.mode], situation.timeouts
    built_in = {*situation.tools} - {*situation.replaced}
    mode = [f"Mode: {situation.mode}.", *_limits(state, built_in)]
    if situation.replaced and level.restricted:
        mode.append(f"The mode does not limit the app's own {', '.join(situation.replaced)}.")
    timeout = f"Command timeout: {default:g} s by default, {longest:g} s at most."
    return {
        "added": "\n".join(f"Also open to you: {quote_path(path)}" for path in situation.added),
        "mode": " ".join(mode) if built_in else "",
        "timeout": timeout if "bash" in built_in else "",
        "head": f"Git: {situation.head}." if situation.head else "",
    }


def _limits(state: PromptState, built_in: set[str]) -> list[str]:
    situation, confined = state.situation, state.confined
    level, has_shell = LEVELS[situation.mode], "bash" in built_in
    if not level.restricted:
        return ["There is no sandbox: the network and all paths are open."]
    folders = "the workspace, the added folders" if situation.added else "the workspace"
    sentences = []
    if not level.can_write:
        sentences.append("Do not try to change files.")
    elif level.asks_first:
        sentences.append("The user is asked before edits and commands.")

    if has_shell and situation.sandboxed:
        writable = f"{folders} and $TMPDIR" if level.can_write else "$TMPDIR"
        network = "no network"
        if situation.has_proxy and not closed_network_reason(level, confined=confined):
            network = "network only through the preset proxy (the user is asked about new hosts)"
        sentences.append(f"Commands are sandboxed: {network}, and writes only to {writable}.")
        if confined or not level.can_write:
            sentences.append("They cannot leave the sandbox.")
    elif has_shell:
        outcome = "commands are refused" if confined else "the user is asked before commands"
        sentences.append(f"This machine has no sandbox, so {outcome}.")

    if is_small_window(state.window):  # a small model seldom has a use for files elsewhere
        return sentences
    if confined and has_shell and situation.sandboxed:
        sentences.append("Outside the workspace, only commands can read, and only system folders.")
    elif confined or not has_shell:
        sentences.append(f"File tools are limited to {folders}.")
    elif level.asks_first or not situation.sandboxed:
        sentences.append("Reading outside the workspace asks too.")
    else:
        sentences.append("You can read outside the workspace, except credentials.")
    return sentences


def describe_overview(overview: WorkspaceOverview, *, brief: bool) -> list[str]:
    """The lines that show the workspace as the session found it."""
    lines = []
    if overview.in_repository:
        heading = "Git status at the start"
        if overview.unborn:
            heading += " (no commits yet)"
        if overview.changes is None:
            lines.append(f"{heading}: unknown.")
        elif overview.changes.total == 0:
            lines.append(f"{heading}: clean.")
        else:
            shown = _fit(overview.changes, 150 if brief else 1000)
            lines += [f"{heading}:", *shown]
    if overview.files:
        shown = _fit(overview.files, 200 if brief else 1000) or ["(empty)"]
        lines.append(f"Top level at the start: {' '.join(shown)}")
    return lines


def _fit(excerpt: Excerpt, room: int) -> list[str]:
    """The entries that fit in `room` bytes, followed by a count of the others."""
    shown = []
    for entry in excerpt.entries:
        if (room := room - len(entry.encode()) - 1) < 0:
            break
        shown.append(entry)
    if excerpt.total is None:
        return [*shown, "(and many more)"]
    omitted = excerpt.total - len(shown)
    return [*shown, f"(and {omitted} more)"] if omitted else shown
