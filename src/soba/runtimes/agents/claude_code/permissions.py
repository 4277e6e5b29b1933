"""Passing each of Claude Code's calls through the tool pipeline before it runs.

Claude Code is told to ask about every call, so the mode in force at that moment decides.
"""

import asyncio
import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from soba.core.actions import Action, EditFiles, ReachOutside, RunCommand
from soba.core.errors import ToolError
from soba.policy.permissions import Permissions
from soba.policy.verdicts import Ask
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import diffs
from soba.runtimes.agents.claude_code.control_protocol import Json
from soba.sandbox.workspace import Workspace

APP = "mcp__app__"
PLAN = "TodoWrite"
EDITS = ("Edit", "Write", "NotebookEdit")
CHANGING = ("Bash", *EDITS)
_SEARCHES = ("Glob", "Grep")
_WEB = ("WebFetch", "WebSearch")
_GATED = ("Read", *_SEARCHES, *CHANGING, *_WEB)
TOOLS = (*_GATED, PLAN)

# An `ask` rule outranks what the owner's settings allow, and what it would allow by itself.
SETTINGS = {"permissions": {"ask": _GATED}, "sandbox": {"autoAllowBashIfSandboxed": False}}

_UNSANDBOXED = "Claude Code runs commands with no sandbox."


def offered(permissions: Permissions) -> list[str]:
    """The tools of its own that Claude Code gets."""
    return [tool for tool in TOOLS if permissions.level.can_write or tool not in CHANGING]


def path_of(given: Json) -> str:
    return str(given.get("file_path") or given.get("notebook_path") or "")


def display_path(workspace: Workspace, path: str | Path) -> str:
    """A path from Claude Code as people know it: relative if it is in the workspace."""
    return workspace.display(Path(os.path.normpath(workspace.root / os.path.expanduser(path))))


async def permit(bridge: AgentBridge, request: Json) -> Json:
    """The answer to `can_use_tool`."""
    call_id, tool, given = request["tool_use_id"], request["tool_name"], dict(request["input"])
    try:
        await bridge.before_call(call_id, tool.removeprefix(APP), given)
        if action := await _action_of(bridge, tool, given):
            await bridge.authorize(call_id, action)
    except (ToolError, OSError) as error:
        return {"behavior": "deny", "message": str(error)}
    return {"behavior": "allow", "updatedInput": given}


async def _action_of(bridge: AgentBridge, tool: str, given: Json) -> Action | None:
    """What a call would do, or None if checking its paths, as this does, is all that it needs."""
    permissions = bridge.permissions
    if tool == "Bash":
        return RunCommand(tool, given["command"], _UNSANDBOXED, escalation=True)
    if tool in EDITS:
        target = permissions.writable(path_of(given))
        edit = EditFiles(tool, display_path(bridge.workspace, target))
        if not isinstance(permissions.decide(edit), Ask):  # then nobody would see the diff
            return edit
        diff = await asyncio.to_thread(diffs.proposed, edit.paths, target, given)
        return replace(edit, diff=diff)
    if tool == "Read" or tool in _SEARCHES:
        _check_read(bridge, tool, given)
        return None
    if tool.startswith(APP):  # Soba executes it, and the pipeline sees it then
        return None
    return ReachOutside(tool, msgspec.json.encode(given).decode(), network=tool in _WEB)


def _check_read(bridge: AgentBridge, tool: str, given: Json) -> None:
    """Raise ToolError for a path that may not be read, and pin down those in `given` that may."""
    permissions = bridge.permissions
    field = {"Read": "file_path", "Grep": "path"}.get(tool)
    if field and (saved := _saved_output(bridge, given.get(field) or "")):
        given[field] = str(saved)
    elif tool == "Read":
        permissions.readable(path_of(given))
    else:
        # It is handed the folder that was checked, since it reads `..` and spaces differently.
        given["path"] = str(folder := _searchable(permissions, given.get("path") or "."))
        if tool == "Glob":
            start = re.split(r"[*?[{]", given["pattern"].strip())[0]
            start = os.path.expanduser(os.path.dirname(start))
            _searchable(permissions, os.path.normpath(folder / start))


def _saved_output(bridge: AgentBridge, path: str) -> Path | None:
    """The file, if it is a long output that Claude Code has saved in its home for this thread."""
    if bridge.workspace.confined or not bridge.thread or not os.path.isabs(path) or "\0" in path:
        return None
    real = Path(os.path.realpath(path))
    own = real.parent.match(f"projects/*/{bridge.thread.id}/tool-results")
    return real if own and os.path.isfile(real) else None


def _searchable(permissions: Permissions, path: str) -> Path:
    """A search reads all that is below its folder, so none of that may be closed."""
    folder = permissions.readable(path)
    for hidden in permissions.workspace.hidden:
        if hidden.is_relative_to(folder) and os.path.exists(hidden):
            try:
                permissions.readable(str(hidden))
            except ToolError as error:
                raise ToolError(f"{error} Search a folder that does not hold it.") from None
    return folder
