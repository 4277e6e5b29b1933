"""The parts of a Messages request that translation reads, as types."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from soba.core.models import Effort


class _Block(Struct, tag_field="type"):
    pass


class TextBlock(_Block, tag="text"):
    """Text."""

    text: str


class MediaSource(Struct):
    """Where an image's or a document's content is."""

    type: Literal["base64", "url", "text", "content"]
    data: str = ""
    url: str = ""
    content: "str | list[TextBlock | ImageBlock]" = ""


class ImageBlock(_Block, tag="image"):
    """An image."""

    source: MediaSource


class DocumentBlock(_Block, tag="document"):
    """A document: text, a list of blocks or a PDF."""

    source: MediaSource
    title: str | None = None
    context: str | None = None
    citations: dict[str, bool] | None = None


class SearchResultBlock(_Block, tag="search_result"):
    """A passage that the app has found."""

    source: str
    title: str
    content: list[TextBlock]
    citations: dict[str, bool] | None = None


class ToolReferenceBlock(_Block, tag="tool_reference"):
    """In a tool's result, a deferred tool that the model may now call."""

    tool_name: str


InputBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(_Block, tag="tool_result"):
    """The result of a call."""

    tool_use_id: str
    content: str | list[InputBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class ToolUseBlock(_Block, tag="tool_use"):
    """A call that the model has made."""

    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(_Block, tag="thinking"):
    """The model's reasoning."""

    thinking: str
    signature: str = ""


class RedactedThinkingBlock(_Block, tag="redacted_thinking"):
    """Reasoning that the app cannot read."""

    data: str


class MessagesTool(Struct):
    """A tool's definition. Only one that Anthropic defines has no schema."""

    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    defer_loading: bool | None = None
    strict: bool | None = None


class ChangedTool(Struct):
    """The tool that a block adds or removes, by its name or its definition."""

    name: str = ""
    definition: MessagesTool | None = None


class ToolAdditionBlock(_Block, tag="tool_addition"):
    """Offers a tool from this point on."""

    tool: ChangedTool


class ToolRemovalBlock(_Block, tag="tool_removal"):
    """Withdraws a tool from this point on."""

    tool: ChangedTool


class OutputFormat(Struct):
    """The schema that the answer must meet."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    """How hard the model works, and the form of its answer."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class _Turn(Struct, tag_field="role"):
    pass


class UserTurn(_Turn, tag="user"):
    """A message from the user, or the results of calls."""

    content: str | list[InputBlock | ToolResultBlock]


class AssistantTurn(_Turn, tag="assistant"):
    """An earlier reply."""

    content: str | list[TextBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock]


class SystemTurn(_Turn, tag="system"):
    """Instructions, or a change of tools or effort, partway through the conversation."""

    content: str | list[TextBlock | ToolAdditionBlock | ToolRemovalBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


Turn = UserTurn | AssistantTurn | SystemTurn


class ThinkingConfig(Struct):
    """Whether the model reasons, and for how long."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(gt=0)] | None = None
    display: str | None = None


class MessagesToolChoice(Struct):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class MessagesBody(Struct):
    """A request that `check_request` has accepted."""

    messages: list[Turn]
    max_tokens: int
    stream: bool = False
    system: str | list[TextBlock] = ""
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """Where clients put the schema before there was `output_config`."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
