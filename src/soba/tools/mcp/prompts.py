"""The prompts that an MCP server offers to the user."""

from msgspec import Struct


class McpPromptArgument(Struct, frozen=True):
    """One argument of a prompt."""

    name: str
    required: bool


class McpPrompt(Struct, frozen=True):
    """A prompt template of one server."""

    server: str
    name: str
    description: str
    arguments: tuple[McpPromptArgument, ...]
