"""Passing each of Claude Code's calls through the tool pipeline before it runs.

Claude Code is told to ask about every call, so the mode in force at that moment decides.
"""

import asyncio
import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from soba.core.actions import Action, FileEditAction, ShellCommandAction, UnsandboxedToolAction
from soba.core.errors import ActionDenied, ToolError
from soba.policy.verdicts import Ask
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import edit_diffs
from soba.runtimes.agents.claude_code.control_protocol import Json
from soba.runtimes.agents.claude_code.native_tools import (
    APP_TOOL_PREFIX,
    EDIT_TOOLS,
    PERMISSION_CHECKED_TOOLS,
    SEARCH_TOOLS,
    WEB_TOOLS,
    path_argument,
)
from soba.runtimes.agents.claude_code.private_files import PrivateFileRules
from soba.runtimes.agents.paths import display_path, searchable_folder

_NO_SANDBOX_REASON = "Claude Code runs commands with no sandbox."


def permission_settings(private: PrivateFileRules) -> Json:
    """Build the settings with which Claude Code asks about every call, and skips private files."""
    # An `ask` rule overrides what the user's settings allow, and what is allowed by default.
    return {
        "permissions": {"ask": PERMISSION_CHECKED_TOOLS, "deny": private.rules()},
        "sandbox": {"autoAllowBashIfSandboxed": False},
    }


async def handle_permission_request(
    bridge: AgentBridge, private: PrivateFileRules, request: Json
) -> Json:
    """Answer a `can_use_tool` request by running the before-hooks and the policy."""
    call_id, tool, arguments = request["tool_use_id"], request["tool_name"], dict(request["input"])
    if tool.startswith(APP_TOOL_PREFIX):  # Soba executes it, and the pipeline sees it then
        return {"behavior": "allow", "updatedInput": arguments}
    try:
        arguments = await bridge.before_call(call_id, tool, arguments)
        if bridge.workspace.private_files:
            await asyncio.to_thread(bridge.workspace.private_files.refresh)
        if action := await _action_of(bridge, tool, arguments):
            await bridge.authorize(call_id, action)
        if tool in SEARCH_TOOLS and bridge.workspace.private_files:
            await asyncio.to_thread(private.require_searchable, _search_start(tool, arguments))
    except (ToolError, OSError) as error:
        bridge.call_stopped(call_id, error)
        return {"behavior": "deny", "message": str(error)}
    return {"behavior": "allow", "updatedInput": arguments}


async def _action_of(bridge: AgentBridge, tool: str, arguments: Json) -> Action | None:
    """Return the action to authorize, or None if the call needs none.

    Raises ToolError for a path that the call may not read or write.
    """
    permissions = bridge.permissions
    if tool == "Bash":
        if permissions.read_only_for:  # the policy's reason would suggest that some commands run
            reason = f"{_NO_SANDBOX_REASON} So none runs now: use Read, Glob and Grep."
            raise ActionDenied(permissions.level.explain(reason))
        return ShellCommandAction(tool, arguments["command"], _NO_SANDBOX_REASON, escalation=True)
    if tool in EDIT_TOOLS:
        target = permissions.writable(path_argument(arguments))
        edit = FileEditAction(tool, display_path(bridge.workspace, target))
        if not (bridge.hooks or isinstance(permissions.decide(edit), Ask)):
            return edit  # nobody would see the diff
        diff = await asyncio.to_thread(edit_diffs.proposed_diff, edit.paths, target, arguments)
        return replace(edit, diff=diff)
    if tool == "Read" or tool in SEARCH_TOOLS:
        _check_read(bridge, tool, arguments)
        return None
    return UnsandboxedToolAction(
        tool, msgspec.json.encode(arguments).decode(), network=tool in WEB_TOOLS
    )


def _check_read(bridge: AgentBridge, tool: str, arguments: Json) -> None:
    """Raise ToolError if a read or search is not allowed.

    Paths in `arguments` may be replaced by the resolved ones that were checked.
    """
    permissions = bridge.permissions
    field = {"Read": "file_path", "Grep": "path"}.get(tool)
    if field and (saved := _saved_output(bridge, arguments.get(field) or "")):
        arguments[field] = str(saved)
    elif tool == "Read":
        permissions.readable(path_argument(arguments))
    else:
        # Claude Code gets the folder that was checked, since it reads `..` and spaces differently.
        arguments["path"] = str(searchable_folder(permissions, arguments.get("path") or "."))
        searchable_folder(permissions, str(_search_start(tool, arguments)))


def _search_start(tool: str, arguments: Json) -> Path:
    """The folder that a search walks. Glob's pattern can lead out of its `path`."""
    start = re.split(r"[*?[{]", arguments["pattern"].strip())[0] if tool == "Glob" else ""
    start = os.path.join(arguments["path"], os.path.expanduser(os.path.dirname(start)))
    return Path(os.path.realpath(os.path.normpath(start)))


def _saved_output(bridge: AgentBridge, path: str) -> Path | None:
    """Resolve `path` if it is a long output that Claude Code saved for this thread."""
    if bridge.workspace.confined or not bridge.thread or not os.path.isabs(path) or "\0" in path:
        return None
    real = Path(os.path.realpath(path))
    is_this_threads = real.parent.match(f"projects/*/{bridge.thread.id}/tool-results")
    return real if is_this_threads and os.path.isfile(real) else None
