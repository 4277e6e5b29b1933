"""Adapting an MCP server's tools and resources into tools that every model provider accepts."""

import hashlib
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from soba.core.actions import McpCallAction
from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail
from soba.tools.mcp import results

if TYPE_CHECKING:
    from mcp import types

    from soba.tools.mcp.connection import McpConnection

_MAX_NAME_LENGTH = 64
_MAX_DESCRIPTION_BYTES = 2000
_COMBINATORS = ("allOf", "anyOf", "oneOf")

SendRequest = Callable[[dict[str, Any]], Awaitable[ToolResult]]


class McpToolNames:
    """Assigns each MCP tool a unique name that is valid for every provider.

    A name means the same tool for the whole session, because approvals are remembered by name.
    """

    def __init__(self) -> None:
        self._assigned: dict[tuple[str, str | None], str] = {}

    def name_for(self, server: str, tool: str | None) -> str:
        """The name of a server's tool, or of its resource-reading tool if `tool` is None."""
        if (server, tool) not in self._assigned:
            server_part, tool_part = (
                re.sub(r"[^\w-]", "_", n, flags=re.ASCII) for n in (server, tool or "")
            )
            tool_part = tool_part or "read_resource"
            name, attempts = f"mcp__{server_part}__{tool_part}", itertools.count()
            while len(name) > _MAX_NAME_LENGTH or name in self._assigned.values():
                digest = hashlib.sha256(ascii((server, tool, next(attempts))).encode()).hexdigest()
                name = (
                    f"mcp__{server_part[:16]}__{tool_part}"[: _MAX_NAME_LENGTH - 7]
                    + f"_{digest[:6]}"
                )
            self._assigned[server, tool] = name
        return self._assigned[server, tool]


@dataclass
class McpTool:
    """A tool that forwards the model's calls to an MCP server."""

    spec: ToolSpec
    read_only: bool
    send: SendRequest
    secrets: Secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Authorize the call unless the tool is read-only, send it, and mask any secrets."""
        if not self.read_only:
            shown = json.dumps(arguments, ensure_ascii=False)
            await context.authorize(McpCallAction(self.spec.name, shown))
        try:
            result = await self.send(arguments)
        except ToolError as error:
            result = ToolResult(f"The MCP server failed. {error}", is_error=True)
        return msgspec.structs.replace(result, text=self.secrets.scrub(result.text))


def adapt_tool(
    name: str, tool: "types.Tool", connection: "McpConnection"
) -> tuple[ToolSpec, bool, SendRequest]:
    """Build the spec, read-only flag and send function of an `McpTool` for a server's tool."""

    async def send(arguments: dict[str, Any]) -> ToolResult:
        return results.convert_call_result(await connection.call(tool.name, arguments))

    description = head_and_tail(tool.description or tool.name, _MAX_DESCRIPTION_BYTES)
    read_only = bool(tool.annotations and tool.annotations.read_only_hint)
    return ToolSpec(name, description, _plain_object_schema(tool.input_schema)), read_only, send


def resource_tool(name: str, connection: "McpConnection") -> tuple[ToolSpec, bool, SendRequest]:
    """Build the spec, read-only flag and send function of an `McpTool` that reads resources."""

    async def send(arguments: dict[str, Any]) -> ToolResult:
        if uri := msgspec.convert(arguments.get("uri"), str | None):
            return results.convert_resource_result(await connection.read(uri))
        return ToolResult(
            format_resources(await connection.resources()) or "There are no resources."
        )

    description = "Read one of this server's resources. With no uri, list them all."
    parameters = {"type": "object", "properties": {"uri": {"type": "string"}}}
    return ToolSpec(name, description, parameters), True, send


def format_resources(resources: Sequence[tuple[str, str]]) -> str:
    """Format (URI, description) pairs as a bulleted list."""
    return "\n".join(f"- {uri}: {one_line(about, 100)}" for uri, about in resources)


def _plain_object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Flatten the top level of an input schema into a plain object schema.

    Providers refuse a whole request if one schema is anything else. What is dropped only constrains
    the arguments, and the server checks them in any case.
    """
    branches = [
        b for word in _COMBINATORS if isinstance(schema.get(word), list) for b in schema[word]
    ]
    properties: dict[str, Any] = {}
    for holder in (*branches, schema):
        if isinstance(holder, dict) and isinstance(holder.get("properties"), dict):
            properties |= holder["properties"]
    kept = {k: v for k, v in schema.items() if k not in ("$schema", "not", "enum", *_COMBINATORS)}
    return kept | {"type": "object", "properties": properties}
