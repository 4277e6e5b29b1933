"""The `task` tool, with which a model hands work to a sub-agent."""

from collections.abc import Mapping
from typing import Any

import msgspec

from soba.core import formatting
from soba.core.approvals import USER_MESSAGE_PREFIX
from soba.core.builtin_tools import TASK, TASK_DESCRIPTION
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ChildRunRequest, ChildRunResult, ToolContext, ToolResult, ToolSpec
from soba.core.text import head_and_tail
from soba.policy.permissions import Permissions
from soba.session.subagents.definitions import EXPLORE, GENERAL, Subagent
from soba.tools.argument_aliases import translate_arguments

_PARAMETERS = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string"},
        "agent": {"type": "string", "description": f"Default: {GENERAL.name}"},
    },
    "required": ["prompt"],
}
_MAX_LISTING_BYTES = 6000
# Models know these from Claude Code and Codex.
_OTHER_NAMES = {"general-purpose": GENERAL.name, "plan": EXPLORE.name, "explorer": EXPLORE.name}


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    agent: str | None = None


class TaskTool:
    """The tool that starts a child run, and returns only its answer and its receipt."""

    read_only = False

    def __init__(self, agents: Mapping[str, Subagent], permissions: Permissions) -> None:
        self.spec = ToolSpec(TASK, _describe(agents), _PARAMETERS)
        self._agents = agents
        self._permissions = permissions

    def normalize_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments under the tool's own names, with the sub-agent's exact name."""
        arguments = translate_arguments(TASK, arguments, _PARAMETERS)
        if isinstance(given := arguments.get("agent") or GENERAL.name, str):
            name = given.strip().lower()
            arguments["agent"] = name if name in self._agents else _OTHER_NAMES.get(name, given)
        return arguments

    def is_read_only_call(self, arguments: dict[str, Any]) -> bool:
        """Whether the sub-agent can change nothing, so that it may run beside others."""
        agent = self._agents.get(str(arguments.get("agent")))
        return bool(agent and agent.read_only) or not self._permissions.level.can_write

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Run the sub-agent to its end. A run that does not complete is an error."""
        args = msgspec.convert(arguments, _Arguments)
        if not args.prompt.strip():
            raise ToolError("`prompt` is empty. The sub-agent sees nothing else.")
        if (name := args.agent or GENERAL.name) not in self._agents:
            names = head_and_tail(", ".join(self._agents), _MAX_LISTING_BYTES)
            raise ToolError(f"There is no agent `{formatting.one_line(name, 80)}`. Use: {names}.")
        child = await context.run_child(ChildRunRequest(args.prompt, name))
        result, said = child.result, "\n".join(child.user_messages)
        effect = ToolEffect(changed=result.changed, user_message=said or None, by_child=True)
        return ToolResult(
            _report(child, context.max_bytes),
            is_error=result.status != "completed",
            effect=effect if result.changed or said else None,
        )


def _describe(agents: Mapping[str, Subagent]) -> str:
    """The tool's description. Where the list is long, the last sub-agents are only named."""
    lines, room = [TASK_DESCRIPTION], _MAX_LISTING_BYTES
    for agent in agents.values():
        facts = ["read-only"] if agent.read_only else []
        if agent.is_from_repository:
            facts.append("the project's")
        name = f"- {agent.name} ({', '.join(facts)})" if facts else f"- {agent.name}"
        room -= len((line := f"{name}: {agent.description}").encode())
        lines.append(line if room >= 0 else name)
    return "\n".join(lines)


def _report(child: ChildRunResult, max_bytes: int) -> str:
    """The child's answer, and after it what Soba itself has seen of the run."""
    result = child.result
    facts = [line for line, _kind in formatting.receipt(result)]
    if result.error:
        facts.insert(0, f"The sub-agent did not finish. {result.error.message}")
    facts += (USER_MESSAGE_PREFIX + words for words in child.user_messages)
    if not facts:
        return result.text
    note = head_and_tail("\n".join(["[Soba's receipt for the sub-agent:", *facts]), max_bytes // 2)
    answer = head_and_tail(result.text, max_bytes - len(note.encode()) - 3)
    return f"{answer}\n\n{note}]".lstrip()
