"""The replies of the MCP server through which an agent gets Soba's and the app's tools."""

from collections.abc import Awaitable, Callable
from typing import Any

from soba.core.protocols import ToolResult, Toolset

Json = dict[str, Any]


async def mcp_reply(
    message: Json, tools: Toolset, call_tool: Callable[[str, Json], Awaitable[ToolResult]]
) -> Json:
    """Answer one MCP message. `call_tool` takes a tool's name and its arguments."""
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
            specs = [tool.spec for tool in tools()]
            reply["result"]["tools"] = [
                {"name": spec.name, "description": spec.description, "inputSchema": spec.parameters}
                for spec in specs
            ]
        case "tools/call":
            result = await call_tool(params["name"], params.get("arguments") or {})
            images = [
                {"type": "image", "data": image.base64, "mimeType": image.media_type}
                for image in result.images
            ]
            content = [{"type": "text", "text": result.text}, *images]
            reply["result"] = {"content": content, "isError": result.is_error}
        case method if "id" in message and method != "ping":
            del reply["result"]
            reply["error"] = {"code": -32601, "message": "Method not found"}
    return reply
