"""A server's tools and resources, as tools that every provider accepts."""

import hashlib
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from soba.core.actions import CallMcpTool
from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail
from soba.tools.mcp import results

if TYPE_CHECKING:
    from mcp import types

    from soba.tools.mcp.connection import McpConnection

_MAX_NAME = 64
_MAX_DESCRIPTION_BYTES = 2000
_COMBINATORS = ("allOf", "anyOf", "oneOf")

Send = Callable[[dict[str, Any]], Awaitable[ToolResult]]


class McpToolNames:
    """Once given, a name means the same tool for the whole session, as approvals go by it."""

    def __init__(self) -> None:
        self._given: dict[tuple[str, str | None], str] = {}

    def of(self, server: str, tool: str | None) -> str:
        """With no `tool`, the name of the one that reads the server's resources."""
        if (server, tool) not in self._given:
            owner, own = (re.sub(r"[^\w-]", "_", n, flags=re.ASCII) for n in (server, tool or ""))
            own = own or "read_resource"
            name, attempts = f"mcp__{owner}__{own}", itertools.count()
            while len(name) > _MAX_NAME or name in self._given.values():
                digest = hashlib.sha256(ascii((server, tool, next(attempts))).encode()).hexdigest()
                name = f"mcp__{owner[:16]}__{own}"[: _MAX_NAME - 7] + f"_{digest[:6]}"
            self._given[server, tool] = name
        return self._given[server, tool]


@dataclass
class McpTool:
    spec: ToolSpec
    read_only: bool
    send: Send
    secrets: Secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        if not self.read_only:
            shown = json.dumps(arguments, ensure_ascii=False)
            await context.authorize(CallMcpTool(self.spec.name, shown))
        try:
            result = await self.send(arguments)
        except ToolError as error:
            result = ToolResult(f"The MCP server failed. {error}", is_error=True)
        return msgspec.structs.replace(result, text=self.secrets.scrub(result.text))


def caller(
    name: str, tool: "types.Tool", connection: "McpConnection"
) -> tuple[ToolSpec, bool, Send]:
    async def send(arguments: dict[str, Any]) -> ToolResult:
        return results.convert_call_result(await connection.call(tool.name, arguments))

    description = head_and_tail(tool.description or tool.name, _MAX_DESCRIPTION_BYTES)
    read_only = bool(tool.annotations and tool.annotations.read_only_hint)
    return ToolSpec(name, description, _parameters(tool.input_schema)), read_only, send


def reader(name: str, connection: "McpConnection") -> tuple[ToolSpec, bool, Send]:
    async def send(arguments: dict[str, Any]) -> ToolResult:
        if uri := msgspec.convert(arguments.get("uri"), str | None):
            return results.convert_resource_result(await connection.read(uri))
        return ToolResult(listing(await connection.resources()) or "There are no resources.")

    description = "Read one of this server's resources. With no uri, list them all."
    parameters = {"type": "object", "properties": {"uri": {"type": "string"}}}
    return ToolSpec(name, description, parameters), True, send


def listing(resources: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"- {uri}: {one_line(about, 100)}" for uri, about in resources)


def _parameters(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers refuse a whole request for one schema that is not a plain object at its top.

    What is dropped only constrains the arguments, and the server checks them in any case.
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
