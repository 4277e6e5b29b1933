"""A built-in tool as one model is offered it: with a schema that suits the model's window."""

from typing import Any, Protocol

from soba.core.protocols import ToolContext, ToolProtocol, ToolResult, ToolSpec
from soba.tools.argument_aliases import translate_arguments


class BuiltInTool(ToolProtocol, Protocol):
    """The interface of one of Soba's own tools."""

    @property
    def short_spec(self) -> ToolSpec:
        """The spec for a small window, with fewer options. `run` still takes all of them."""


class OfferedTool:
    """A wrapper that shows one of a built-in tool's specs, and takes other agents' arguments."""

    def __init__(self, tool: BuiltInTool, *, short: bool) -> None:
        self._tool = tool
        self.spec = tool.short_spec if short else tool.spec
        self.read_only = tool.read_only

    def normalize_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments under the tool's own names."""
        return translate_arguments(self.spec.name, arguments, self._tool.spec.parameters)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Run the tool."""
        return await self._tool.run(arguments, context)
