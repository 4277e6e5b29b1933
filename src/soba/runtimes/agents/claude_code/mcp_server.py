"""An MCP server that offers Soba's and the app's tools to Claude Code over its control channel."""

from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import Json


async def handle_mcp_message(bridge: AgentBridge, message: Json) -> Json:
    """Answer an `mcp_message` request. Claude Code waits for an answer even to a notification."""
    params = message.get("params") or {}
    reply: Json = {"jsonrpc": "2.0", "id": message.get("id"), "result": {}}
    match message.get("method"):
        case "initialize":
            reply["result"] = {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "app", "version": "1"},
            }
        case "tools/list":
            specs = [tool.spec for tool in bridge.tools()]
            reply["result"]["tools"] = [
                {"name": spec.name, "description": spec.description, "inputSchema": spec.parameters}
                for spec in specs
            ]
        case "tools/call":
            call_id = params.get("_meta", {}).get("claudecode/toolUseId", "")
            result = await bridge.call_soba_tool(
                call_id, params["name"], params.get("arguments") or {}
            )
            images = [
                {"type": "image", "data": image.base64, "mimeType": image.media_type}
                for image in result.images
            ]
            content = [{"type": "text", "text": result.text}, *images]
            reply["result"] = {"content": content, "isError": result.is_error}
        case method if "id" in message and method != "ping":
            del reply["result"]
            reply["error"] = {"code": -32601, "message": "Method not found"}
    return {"mcp_response": reply}
