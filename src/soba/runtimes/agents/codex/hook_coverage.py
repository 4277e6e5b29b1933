"""Closing the ways in which a call of Codex's could avoid the user's hooks."""

import re

from soba.core.errors import ToolRefused
from soba.core.events import Notice
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.rpc import Json

_PATCH_IN_COMMAND = r"(?s)\bapply_?patch\b.*\*\*\* Begin Patch"


def unseen_tool_settings(bridge: AgentBridge) -> Json:
    """The thread's settings that turn off what a PreToolUse hook wants to see, and cannot."""
    settings: Json = {}
    if bridge.hooks and bridge.hooks.has("PreToolUse", "Bash"):
        # No hook sees `write_stdin`, and only a command with a terminal takes input from it.
        settings["features.unified_exec_tty"] = False
    if bridge.hooks and bridge.hooks.has("PreToolUse", "WebSearch"):
        settings["web_search"] = "disabled"
        if not bridge.thread:
            message = "Codex's web search is off, as your PreToolUse hook could not see it."
            bridge.emit(Notice(code="hook", message=message))
    return settings


def refuse_patch_in_command(bridge: AgentBridge, command: str) -> None:
    """Raise ToolError for a command that Codex would apply as a patch, if hooks watch edits.

    Codex's hook does not say in which folder it would run, and so which files it would change.
    """
    if not ((hooks := bridge.hooks) and re.search(_PATCH_IN_COMMAND, command)):
        return
    for tool in ("Edit", "Write"):
        if hooks.has("PreToolUse", tool) or hooks.has("PostToolUse", tool):
            raise ToolRefused(
                "Not run: the user's hooks must see each edit. Use the apply_patch tool."
            )
