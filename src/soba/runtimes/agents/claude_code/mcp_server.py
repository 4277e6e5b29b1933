"""An MCP server that offers Soba's and the app's tools to Claude Code over its control channel."""

from functools import partial

from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import Json
from soba.runtimes.agents.mcp_replies import mcp_reply


async def handle_mcp_message(bridge: AgentBridge, message: Json) -> Json:
    """Answer an `mcp_message` request. Claude Code waits for an answer even to a notification."""
    call_id = (message.get("params") or {}).get("_meta", {}).get("claudecode/toolUseId", "")
    call_tool = partial(bridge.call_soba_tool, call_id)
    return {"mcp_response": await mcp_reply(message, bridge.tools, call_tool)}
