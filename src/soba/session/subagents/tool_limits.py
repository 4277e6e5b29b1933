"""Which of its parent's tools a sub-agent has, under every runtime."""

from typing import Any

from soba.core.builtin_tools import BUILTIN_TOOLS, TASK, ToolSelection
from soba.core.errors import NO_OTHER_WAY, ActionDenied
from soba.core.protocols import ToolProtocol
from soba.core.questions import ASK_USER
from soba.sandbox.workspace import Workspace
from soba.session.markdown_files import project_folders
from soba.session.subagents.definitions import Subagent
from soba.session.tool_rules import describe_call

# Claude Code's names for Soba's tools, by which rules know them.
_RULE_NAMES = {
    "search": ("Grep", "Glob", "LS"),
    "edit": ("Edit", "NotebookEdit"),
    "apply_patch": ("Edit", "NotebookEdit"),
    "jobs": ("Bash",),
    "plan": ("TodoWrite",),
    ASK_USER: (ASK_USER, "AskUserQuestion"),
}
_CHANGING_TOOLS = ("write", "edit", "apply_patch", "bash", "jobs")
_NOT_FOR_READERS = ("write", "edit", "apply_patch", "jobs", "plan", ASK_USER)
"""Readers run side by side, so a question of theirs could collide with another's."""
_HARMLESS_NAMES = (
    *("Read", "NotebookRead", "Grep", "Glob", "LS", "WebFetch", "WebSearch", "TodoWrite"),
    *("TodoRead", "recall", "BashOutput", "KillShell", "KillBash", "Agent", "Skill"),
)


def has_tool(agent: Subagent, name: str) -> bool:
    """Whether a definition leaves its sub-agent the tool that Soba calls `name`."""
    names = _RULE_NAMES.get(name, (name,))
    if any(rule.removes(names[0]) for rule in agent.disallowed):
        return False
    return agent.tools is None or any(rule.removes(n) for rule in agent.tools for n in names)


def may_change_things(agent: Subagent) -> bool:
    """Whether a definition lists a tool that edits or runs commands, or that Soba does not know."""
    if agent.tools is None or any(has_tool(agent, name) for name in _CHANGING_TOOLS):
        return True
    return not all(any(map(rule.removes, _HARMLESS_NAMES)) for rule in agent.tools)


class SubagentToolLimits:
    """Applies one definition to the lists of tools, and to each call."""

    def __init__(self, agent: Subagent, workspace: Workspace, *, read_only: bool) -> None:
        self._agent = agent
        self._workspace = workspace
        self._read_only = read_only

    def builtin_tools(self, parents: ToolSelection) -> list[str]:
        """The names of the built-in tools that it keeps. It starts no sub-agents of its own."""
        # An agent runtime's own tools are selected by these names too.
        withheld = (TASK, *(_NOT_FOR_READERS if self._read_only else ()))
        kept = (name for name in BUILTIN_TOOLS if name in parents and name not in withheld)
        return [name for name in kept if name == "recall" or has_tool(self._agent, name)]

    def allows(self, tool: ToolProtocol) -> bool:
        """Whether it keeps one of the app's tools, or of an MCP server's."""
        return has_tool(self._agent, tool.spec.name) and (tool.read_only or not self._read_only)

    async def check_call(self, name: str, arguments: dict[str, Any]) -> None:
        """Raise ActionDenied for a call that the definition rules out."""
        if self._read_only and name == "bash" and arguments.get("background"):
            raise ActionDenied("A read-only sub-agent has no background commands.")
        if self._agent.disallowed:
            call = describe_call(name, arguments, self._workspace)
            for rule in self._agent.disallowed:
                if rule.covers(call, project_folders(self._workspace)):
                    message = f"The sub-agent `{self._agent.name}` may not use {rule.text}."
                    raise ActionDenied(f"{message} {NO_OTHER_WAY}")
