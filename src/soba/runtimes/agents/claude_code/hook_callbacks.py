"""The callbacks at which Claude Code waits for Soba's notes, and for the user's hooks.

A call that Claude Code asks about meets the PreToolUse hooks in `permissions.py`.
"""

from soba.core.errors import ToolError
from soba.core.protocols import ToolResult
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import Json
from soba.runtimes.agents.claude_code.native_tools import NATIVE_TOOLS, PLAN_TOOL

TURN_CALLBACK = "turn"
COMPACTED_CALLBACK = "compacted"
USER_HOOK_CALLBACK = "user"

# A callback that times out lets Claude Code continue. Soba keeps each hook's own timeout.
_TIMEOUT_SECONDS = 20 * 24 * 3600


def callbacks(bridge: AgentBridge) -> Json:
    """Build the `hooks` of the `initialize` request."""
    hooks = {
        "PostToolBatch": _callback(TURN_CALLBACK),
        "SessionStart": _callback(COMPACTED_CALLBACK, matcher="compact"),
    }
    if bridge.hooks:
        hooks |= {
            "PreToolUse": _callback(USER_HOOK_CALLBACK, matcher=PLAN_TOOL),
            # Claude Code reads a file again after this, so a formatter does not make it stale.
            "PostToolUse": _callback(USER_HOOK_CALLBACK, matcher="|".join(NATIVE_TOOLS)),
            "PreCompact": _callback(USER_HOOK_CALLBACK),
        }
    return hooks


async def handle_compacted(bridge: AgentBridge) -> Json:
    """Give Claude Code again what its compaction has dropped, in time for its next request."""
    await bridge.restore_notes()
    return notes_answer(bridge, "SessionStart")


async def handle_hook_callback(bridge: AgentBridge, request: Json) -> Json:
    """Run the user's hooks for one of Claude Code's events, and return the answer for it."""
    assert bridge.hooks
    match request["input"]:
        case {"hook_event_name": "PreToolUse", "tool_use_id": call_id, "tool_input": arguments}:
            try:
                updated = await bridge.before_call(call_id, PLAN_TOOL, arguments)
            except ToolError as error:
                denial = {"permissionDecision": "deny", "permissionDecisionReason": str(error)}
                return _answer("PreToolUse", denial)
            return {} if updated == arguments else _answer("PreToolUse", {"updatedInput": updated})
        case {"hook_event_name": "PostToolUse", "tool_use_id": call_id, "tool_response": response}:
            output = await bridge.after_call(call_id, ToolResult(""), response)
            return {} if output is None else _answer("PostToolUse", {"updatedToolOutput": output})
        case {"hook_event_name": "PreCompact"}:
            if reason := await bridge.hooks.before_compaction(manual=False):
                return {"decision": "block", "reason": reason}
    return {}


def notes_answer(bridge: AgentBridge, event: str) -> Json:
    """The part of a callback's answer that gives the model the waiting notes, if there are any."""
    notes = bridge.take_notes()
    return _answer(event, {"additionalContext": notes}) if notes else {}


def _callback(callback_id: str, **fields: str) -> list[Json]:
    return [{"hookCallbackIds": [callback_id], "timeout": _TIMEOUT_SECONDS, **fields}]


def _answer(event: str, fields: Json) -> Json:
    return {"hookSpecificOutput": {"hookEventName": event, **fields}}
