"""Adapting an MCP server's tools and resources into tools that every model provider accepts."""

import hashlib
import itertools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from soba.config.mcp_settings import tool_name_part
from soba.core.actions import McpCallAction
from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail
from soba.core.tool_arguments import fit_to_schema
from soba.tools.mcp import results
from soba.tools.mcp.schemas import with_portable_names

if TYPE_CHECKING:
    from mcp import types

    from soba.tools.mcp.connection import McpConnection

RESOURCE_TOOL = "read_resource"

_MAX_NAME_LENGTH = 64
_MAX_DESCRIPTION_BYTES = 2000

SendRequest = Callable[[dict[str, Any]], Awaitable[ToolResult]]


def plain_name(server: str, tool: str) -> str:
    """The name of a server's tool, unless that is too long or taken."""
    return f"mcp__{tool_name_part(server)}__{tool_name_part(tool)}"


class McpToolNames:
    """Assigns each MCP tool a unique name that is valid for every provider.

    A name means the same tool for the whole session, because approvals are remembered by name.
    """

    def __init__(self) -> None:
        self._assigned: dict[tuple[str, str | None], str] = {}

    def name_for(self, server: str, tool: str | None) -> str:
        """The name of a server's tool, or of its resource-reading tool if `tool` is None."""
        if (server, tool) not in self._assigned:
            own_name = tool or RESOURCE_TOOL
            name, attempts = plain_name(server, own_name), itertools.count()
            while len(name) > _MAX_NAME_LENGTH or name in self._assigned.values():
                digest = hashlib.sha256(ascii((server, tool, next(attempts))).encode()).hexdigest()
                name = f"{plain_name(server[:16], own_name)[: _MAX_NAME_LENGTH - 7]}_{digest[:6]}"
            self._assigned[server, tool] = name
        return self._assigned[server, tool]


@dataclass
class McpTool:
    """A tool that forwards the model's calls to an MCP server."""

    spec: ToolSpec
    declared_read_only: bool
    send: SendRequest
    secrets: Secrets
    server: str
    own_name: str
    """The name that its server knows it by."""
    real_properties: dict[str, str] = field(default_factory=dict)
    """The server's name for each property that `spec` has renamed."""
    explains_parameters: bool = False
    """Whether a failed call with the wrong fields gets the schema, which the model may not have."""
    is_trusted: Callable[[], bool] = lambda: True
    """Whether its server's word that it is read-only counts now."""

    @property
    def read_only(self) -> bool:
        """Whether a call needs no approval and no snapshot."""
        return self.declared_read_only and self.is_trusted()

    def normalize_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Fit the arguments to the schema, and give them the names that the server knows."""
        fitted = fit_to_schema(arguments, self.spec.parameters)
        return {self.real_properties.get(key, key): value for key, value in fitted.items()}

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Authorize the call unless the tool is read-only, send it, and mask any secrets."""
        if not self.read_only:
            shown = json.dumps(arguments, ensure_ascii=False)
            await context.authorize(McpCallAction(self.spec.name, shown))
        try:
            result = await self.send(arguments)
        except ToolError as error:
            result = ToolResult(f"The MCP server failed. {error}", is_error=True)
        text = result.text
        if result.is_error and self.explains_parameters and self._has_wrong_fields(arguments):
            text += f"\nIts parameters: {self.parameters_text}"
        return msgspec.structs.replace(result, text=self.secrets.scrub(text))

    @property
    def parameters_text(self) -> str:
        """Its schema, as compact JSON."""
        return msgspec.json.encode(self.spec.parameters).decode()

    def _has_wrong_fields(self, arguments: dict[str, Any]) -> bool:
        known, required = (
            {self.real_properties.get(name, name) for name in self.spec.parameters.get(key, ())}
            for key in ("properties", "required")
        )
        return not required <= arguments.keys() <= known


def adapt_tool(
    name: str, tool: "types.Tool", connection: "McpConnection", secrets: Secrets
) -> McpTool:
    """Build the tool that calls one of a server's own."""

    async def send(arguments: dict[str, Any]) -> ToolResult:
        return results.convert_call_result(await connection.call(tool.name, arguments))

    description = head_and_tail(tool.description or tool.name, _MAX_DESCRIPTION_BYTES)
    read_only = bool(tool.annotations and tool.annotations.read_only_hint)
    schema, real_properties = with_portable_names(tool.input_schema)
    spec = ToolSpec(name, description, schema)
    return McpTool(spec, read_only, send, secrets, connection.name, tool.name, real_properties)


def resource_tool(name: str, connection: "McpConnection", secrets: Secrets) -> McpTool:
    """Build the tool that lists and reads a server's resources."""

    async def send(arguments: dict[str, Any]) -> ToolResult:
        if uri := msgspec.convert(arguments.get("uri"), str | None):
            return results.convert_resource_result(await connection.read(uri))
        return ToolResult(
            format_resources(await connection.resources()) or "There are no resources."
        )

    description = "Read one of this server's resources. With no uri, list them all."
    parameters = {"type": "object", "properties": {"uri": {"type": "string"}}}
    spec = ToolSpec(name, description, parameters)
    return McpTool(spec, True, send, secrets, connection.name, RESOURCE_TOOL)


def format_resources(resources: Sequence[tuple[str, str]]) -> str:
    """Format (URI, description) pairs as a bulleted list."""
    return "\n".join(f"- {uri}: {one_line(about, 100)}" for uri, about in resources)
