"""The two fixed tools that stand in for MCP tools when there are too many to send every schema."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from soba.config.setting_names import did_you_mean
from soba.core.errors import ToolError
from soba.core.formatting import one_line, plural
from soba.core.messages import ToolCall
from soba.core.protocols import ToolContext, ToolProtocol, ToolResult, ToolSpec
from soba.core.tool_arguments import decode_arguments
from soba.tools.mcp.ranking import rank
from soba.tools.mcp.tools import McpTool

# An app's tool cannot start with `mcp__`, and a server's has a second `__`.
SEARCH, CALL = "mcp__search", "mcp__call"

_MAX_CATALOGUE_BYTES = 2000
_MAX_QUERY_CHARACTERS = 1000
_MAX_DESCRIBED = 5
_MAX_MENTIONED = 15
_HEADING_BYTES = 100

Tools = Callable[[], Sequence[McpTool]]


class McpSearchTool:
    """Finds MCP tools, and gives the model their schemas."""

    read_only = True

    def __init__(self, tools: Tools) -> None:
        """The description names the tools that there are now, and never changes."""
        self._tools = tools
        self.spec = ToolSpec(
            SEARCH,
            f"Get the parameters of MCP tools, to run them with {CALL}. `query` is keywords, or "
            "tools' names, or a server's name to list its tools. The servers:\n"
            f"{_catalogue(tools())}",
            {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
        )

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Describe the tools that the query names, or else its best matches."""
        query = msgspec.convert(arguments.get("query", ""), str).strip()[:_MAX_QUERY_CHARACTERS]
        tools = self._tools()
        if not query:
            return ToolResult(_catalogue(tools, context.max_bytes))
        if own := [tool for tool in tools if tool.server.casefold() == query.casefold()]:
            listing = "\n".join(map(_mention, own))
            fits = len(listing.encode()) <= context.max_bytes
            return ToolResult(listing if fits else _catalogue(own, context.max_bytes))
        words = re.split(r"[\s,]+", query.strip(","))
        # Models often put the server's name before those of its tools.
        own = [tool for tool in tools if tool.server.casefold() == words[0].casefold()]
        named = [_named(word, own or tools) for word in (words[1:] if own else words)]
        # A lone plain word may be a keyword as well as a name.
        if named and all(named) and not query.isalpha():
            found = list({tool.spec.name: tool for some in named for tool in some}.values())
            return ToolResult(_describe(found, len(found), context.max_bytes))
        ranked = [tools[n] for n in rank(query, [tool.spec for tool in tools])]
        if not ranked:
            return ToolResult(f"No tool matches. Try other words. There are:\n{_catalogue(tools)}")
        return ToolResult(_describe(ranked, _MAX_DESCRIBED, context.max_bytes))


class McpCallTool:
    """The tool through which the model calls any MCP tool.

    Soba's loop replaces each such call with the one that `route` gives, so that hooks, the policy
    and events see the real tool. `run` gets only the calls that lead nowhere.
    """

    read_only = True
    spec = ToolSpec(
        CALL,
        f"Run an MCP tool. First get its parameters with {SEARCH}.",
        {
            "type": "object",
            "properties": {
                "tool": {"type": "string", "description": "mcp__SERVER__TOOL"},
                "arguments": {"type": "object", "additionalProperties": True},
            },
            "required": ["tool", "arguments"],
        },
    )

    def __init__(self, tools: Tools) -> None:
        self._tools = tools

    def route(self, call: ToolCall) -> tuple[ToolCall, ToolProtocol] | None:
        """The real call and its tool, for a call through this tool or by an MCP tool's own name."""
        if call.name == CALL:
            try:
                tool, arguments = self._unwrap(decode_arguments(call.arguments))
                text = msgspec.json.encode(arguments).decode()
            except (ToolError, msgspec.DecodeError, RecursionError):
                return None
            call = msgspec.structs.replace(call, name=tool.spec.name, arguments=text)
        elif found := [tool for tool in self._tools() if tool.spec.name == call.name]:
            tool = found[0]
        else:
            return None
        return call, replace(tool, explains_parameters=True)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Say why the call leads to no tool."""
        self._unwrap(arguments)
        raise ToolError("Not run: the server's tools have just changed. Call it again.")

    def _unwrap(self, written: dict[str, Any]) -> tuple[McpTool, dict[str, Any]]:
        name, arguments = written.get("tool"), written.get("arguments")
        if not isinstance(name, str) or not name.strip():
            raise ToolError(f"Give the tool's name in `tool`. {SEARCH} finds it.")
        tools = self._tools()
        found = _named(name.strip(), tools)
        if len(found) > 1:
            raise ToolError(f"Give its full name: {' or '.join(t.spec.name for t in found)}.")
        if not found:
            names = (t.spec.name if name.startswith("mcp__") else t.own_name for t in tools)
            raise ToolError(
                f"There is no MCP tool `{one_line(name, 100)}`.{did_you_mean(name, names)} "
                f"{SEARCH} finds those that there are."
            )
        beside = {key: value for key, value in written.items() if key not in ("tool", "arguments")}
        if beside and arguments:
            raise ToolError(f"Put {one_line(', '.join(beside), 200)} inside `arguments`.")
        try:
            if arguments and isinstance(arguments, str):
                arguments = decode_arguments(arguments)
            return found[0], msgspec.convert(arguments or beside, dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ToolError(f"`arguments` must be a JSON object: {error}.") from None


def _named(name: str, tools: Sequence[McpTool]) -> list[McpTool]:
    """The tool with this full name, or else each one that its server calls so."""
    exact = [tool for tool in tools if tool.spec.name == name]
    return exact or [
        tool
        for tool in tools
        if name in (tool.own_name, f"mcp__{tool.server}__{tool.own_name}", _short_name(tool))
    ]


def _short_name(tool: McpTool) -> str:
    return one_line(tool.own_name, 64)


def _catalogue(tools: Sequence[McpTool], max_bytes: int = _MAX_CATALOGUE_BYTES) -> str:
    """List each server with as many of its tools' names as fit in its share of `max_bytes`."""
    servers: dict[str, list[str]] = {}
    for tool in tools:
        servers.setdefault(tool.server, []).append(_short_name(tool))
    lines: dict[str, str] = {}
    # The smallest go first, and leave what they do not need to the others.
    for server, names in sorted(servers.items(), key=lambda item: len("".join(item[1]))):
        share = max_bytes // (len(servers) - len(lines))
        # Names are sorted, so a sample from all over says more than the first few would.
        for step in range(1, len(names) + 2):
            shown = names[::step] if step <= len(names) else []
            listing = ", ".join(shown if step == 1 else [*shown, "…"])
            line = f"- {one_line(server, 64)} ({plural(len(names), 'tool')}): {listing}"
            if len(line.encode()) < share:
                break
        lines[server] = line
        max_bytes -= len(line.encode()) + 1
    return "\n".join(lines[server] for server in servers) or "none"


def _describe(tools: Sequence[McpTool], in_full: int, max_bytes: int) -> str:
    """Give up to `in_full` tools with their schemas, and then a line each for the next few."""
    parts: list[str] = []
    for tool in tools[:in_full]:
        text = f"{tool.spec.name}\n{tool.spec.description}\nParameters: {tool.parameters_text}"
        if parts and len(text.encode()) > max_bytes - _HEADING_BYTES:
            break
        max_bytes -= len(text.encode()) + 2
        parts.append(text)
    others = [_mention(tool) for tool in tools[len(parts) :][:_MAX_MENTIONED]]
    while others and len("\n".join(others).encode()) > max(0, max_bytes - _HEADING_BYTES):
        others.pop()
    if more := len(tools) - len(parts):
        heading = f"{plural(more, 'other tool')} matched. For parameters, search for a name."
        parts.append("\n".join([heading, *others]))
    return "\n\n".join(parts)


def _mention(tool: McpTool) -> str:
    return f"- {tool.spec.name}: {one_line(tool.spec.description, 80)}"
