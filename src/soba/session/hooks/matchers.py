"""Which events a hook is for: its group's `matcher`, and its own `if`."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.policy.command_rules import possible_commands
from soba.policy.shell_parser import parse
from soba.tools.search.globs import Globs

_LIST_OF_NAMES = re.compile(r"[\w|, -]+", re.ASCII)
_RULE = re.compile(r"\s*([\w*-]+)\s*(?:\((.*)\))?\s*", re.DOTALL)
_NAMES_FOR_HOOKS = {
    **{name.lower(): name for name in ("Bash", "Read", "Write", "Edit", "Grep", "Glob")},
    "exec_command": "Bash",
    "apply_patch": "Edit|Write",
    "search": "Grep|Glob",
    "web_fetch": "WebFetch",
    "web_search": "WebSearch",
    "plan": "TodoWrite",
    "task": "Agent",
}


class HookMatcher:
    """Nothing or `*` for everything, a list of exact names, or else a regular expression."""

    def __init__(self, text: str) -> None:
        """Raises ValueError for an invalid expression."""
        self.text = text = text.strip()
        self._names: set[str] = set()
        self._pattern = None
        if _LIST_OF_NAMES.fullmatch(text):
            self._names = {name.strip() for name in re.split("[|,]", text)}
            if "Task" in self._names:  # Claude Code's earlier name for the tool
                self._names.add("Agent")
            return
        try:
            self._pattern = re.compile("" if text == "*" else text)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is not a valid regular expression ({error})") from None

    def fits(self, name: str) -> bool:
        """Whether the hooks are for this tool, or for this kind of their event."""
        return bool(self._pattern.search(name)) if self._pattern else name in self._names

    def likely_mistake(self, app_tools: set[str]) -> str:
        """Why a matcher of tools would miss the calls that it seems to be for, if it would."""
        if re.fullmatch(r"(Bash|Read|Write|Edit|WebFetch)\([^|]*\)", self.text):
            return (
                f"it is only for a tool's name. Put `{one_line(self.text, 80)}` in the hook's `if`"
            )
        for name in sorted(self._names - app_tools):
            if (known := _NAMES_FOR_HOOKS.get(name)) and not any(map(self.fits, known.split("|"))):
                return f"hooks know `{name}` as `{known}`"
        return ""


def fits_condition(rule: str, tool: str, tool_input: dict[str, Any], root: Path) -> bool | None:
    """Whether a call fits a rule such as `Bash(git *)` or `Edit(*.ts)`. None if that is unsure."""
    if not rule.strip():
        return True
    if not (parts := _RULE.fullmatch(rule)):
        return None
    name, pattern = parts[1], (parts[2] or "*").strip()
    is_of_server = name.startswith("mcp__") and tool.startswith(f"{name}__")
    if not (fnmatchcase(tool, name) or is_of_server or (name, tool) == ("Edit", "MultiEdit")):
        return False
    if pattern == "*":
        return True
    if tool == "Bash" and isinstance(command := tool_input.get("command"), str):
        return _fits_command(pattern, command)
    if isinstance(path := tool_input.get("file_path"), str):
        return _fits_path(pattern, Path(path), root)
    return None


def _fits_command(pattern: str, command: str) -> bool | None:
    # A program is known by its name alone, wherever it is.
    pattern = re.sub(r"^\S*/", "", re.sub(r":\*$", " *", pattern))
    parts = (re.escape(part) for part in pattern.removesuffix(" *").split("*"))
    expression = ".*".join(parts) + ("(?: .*)?" if pattern.endswith(" *") else "")
    is_sure = parse(command).understood
    for words in filter(None, possible_commands(command)):
        known = [word for word in words if word is not None]
        if len(known) < len(words):  # a variable could stand for anything
            is_sure = False
        elif re.fullmatch(expression, " ".join(known), re.DOTALL):
            return True
    return False if is_sure else None


def _fits_path(pattern: str, path: Path, root: Path) -> bool | None:
    """Match a glob from the workspace, or after `//` or `~/` from those folders."""
    folder = Path("/") if pattern.startswith("//") else root
    if pattern.startswith("~/"):
        folder, pattern = Path.home(), pattern[1:]
    if not path.is_relative_to(folder):
        return False if "/" in pattern else None
    try:
        return Globs(pattern, folder, folder).selects(str(path.relative_to(folder)))
    except ToolError:
        return None
