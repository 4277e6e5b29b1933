"""The app's tools, served to Claude Code as an MCP server inside its control channel."""

from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code.control_protocol import Json


async def serve(bridge: AgentBridge, message: Json) -> Json:
    """The answer to `mcp_message`. It waits for one even to a notification."""
    given = message.get("params") or {}
    reply: Json = {"jsonrpc": "2.0", "id": message.get("id"), "result": {}}
    match message.get("method"):
        case "initialize":
            reply["result"] = {
                "protocolVersion": given["protocolVersion"],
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
            call_id = given.get("_meta", {}).get("claudecode/toolUseId", "")
            result = await bridge.call_soba_tool(
                call_id, given["name"], given.get("arguments") or {}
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
