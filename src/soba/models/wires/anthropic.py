"""Anthropic's Messages wire."""

import itertools
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import DefaultReasoning, ReasoningBudget, ReasoningEffort, ReasoningToggle
from soba.core.protocols import ModelRequest
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.conversions import (
    arguments_as_json,
    own_provider_state,
    parse_arguments,
    portable_call_id,
)
from soba.models.wires.stream_parser import ModelStreamParser, PartialToolCall
from soba.models.wires.strict_servers import fit_request
from soba.models.wires.usage_reports import reported_cost

# Gateways give their address with `/v1` or, as Anthropic's own client wants it, without.
ROUTE = "^/v1/messages"

_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
_ADAPTIVE_THINKING = {"type": "adaptive", "display": "summarized"}
_EMPTY = "[Empty.]"


def request_body(request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
    """Build a Messages request, with prompt caching turned on."""
    request = fit_request(request, settings)
    fields: dict[str, Any] = {
        "model": settings.model,
        "stream": settings.stream,
        "max_tokens": settings.max_output,
        **settings.extra,
    }
    if settings.temperature is not None:
        fields["temperature"] = settings.temperature
    match settings.reasoning:
        case ReasoningEffort("none") | ReasoningToggle(False):
            fields["thinking"] = {"type": "disabled"}
        case ReasoningEffort(effort):
            output = fields.get("output_config", {}) | {"effort": effort}
            fields |= {"thinking": _ADAPTIVE_THINKING, "output_config": output}
        case ReasoningToggle(True):
            fields["thinking"] = _ADAPTIVE_THINKING
        case ReasoningBudget(tokens):
            display = {"display": "summarized"} if settings.thinks_by_default else {}
            fields["thinking"] = {"type": "enabled", "budget_tokens": tokens, **display}
        case DefaultReasoning() if settings.thinks_by_default:
            # Such a model thinks anyway, but sends its thinking empty unless it is asked for it.
            fields.setdefault("thinking", _ADAPTIVE_THINKING)
    if request.tools:
        fields["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            | ({"strict": True} if tool.name in settings.strict_tools else {})
            for tool in request.tools
        ]
    if request.output_schema:
        output_format = {"type": "json_schema", "schema": request.output_schema.schema}
        fields["output_config"] = fields.get("output_config", {}) | {"format": output_format}
    if request.system:
        fields["system"] = [{"type": "text", "text": request.system, **_CACHE_CONTROL}]
    messages = _messages(request, settings)
    # Anthropic applies a top-level cache marker to the last block by itself. A gateway may ignore
    # that marker, which makes the input ten times dearer, so there the last block is marked.
    if settings.provider == "anthropic" and not settings.dialect.may_ignore_top_marker:
        fields |= _CACHE_CONTROL
    elif messages:
        messages[-1]["content"][-1] |= _CACHE_CONTROL
    return fields | {"messages": messages}


def _messages(request: ModelRequest, settings: RequestSettings) -> list[dict[str, Any]]:
    """Convert the conversation, putting all the tool results of a turn in one message."""
    messages: list[dict[str, Any]] = []
    for kind, group in itertools.groupby(request.messages, type):
        contents = [_blocks(message, settings) for message in group]
        if kind is ToolMessage:
            contents = [list(itertools.chain(*contents))]
        role = "assistant" if kind is AssistantMessage else "user"
        messages += [{"role": role, "content": content} for content in contents]
    return messages


def _text_and_image_blocks(message: UserMessage | ToolMessage) -> list[dict[str, Any]]:
    sources = (
        {"type": "base64", "media_type": i.media_type, "data": i.base64} for i in message.images
    )
    images = [{"type": "image", "source": source} for source in sources]
    if not message.text.strip():  # a blank block is refused
        return images or [{"type": "text", "text": _EMPTY}]
    return [*images, {"type": "text", "text": message.text}]


def _result_content(result: ToolMessage) -> str | list[dict[str, Any]]:
    if not result.is_error:
        return _text_and_image_blocks(result) if result.images else result.text
    # An error that is empty, or holds anything but text, is refused.
    if result.images:
        return f"{result.text}\n[The images are left out, as an error can hold only text.]".lstrip()
    return result.text if result.text.strip() else _EMPTY


def _blocks(message: Message, settings: RequestSettings) -> list[dict[str, Any]]:
    match message:
        case UserMessage():
            return _text_and_image_blocks(message)
        case ToolMessage():
            content = _result_content(message)
            result = {"tool_use_id": portable_call_id(message.call_id), "content": content}
            return [{"type": "tool_result", **result, "is_error": message.is_error}]
    calls = [
        {
            "type": "tool_use",
            "id": portable_call_id(call.id),
            "name": call.name,
            "input": parse_arguments(call) or {},
        }
        for call in message.calls
    ]
    if blocks := own_provider_state(message, settings):
        return [calls.pop(0) if block["type"] == "tool_use" else dict(block) for block in blocks]
    return [{"type": "text", "text": message.text}, *calls] if message.text.strip() else calls


class _Block(Struct, omit_defaults=True):
    """A content block, or a delta of one."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    partial_json: str = ""
    stop_reason: str | None = None


class _Message(Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] = {}
    error: Any = None


class _Event(Struct):
    type: str = "error"
    index: int = 0
    message: _Message | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    usage: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Reader(ModelStreamParser):
    """Parses an Anthropic Messages response."""

    def __init__(self, settings: RequestSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._blocks: dict[int, list[_Block]] = {}
        """Each block as it started, followed by its deltas."""
        self._counts: dict[str, int] = {}

    def read_chunk(self, data: bytes | str) -> None:
        """Parse one stream event, raising ModelError for an error or a refusal."""
        if data == "[DONE]":
            return
        event = _decode(data)
        match event.type:
            case "message_start" if event.message:
                self._record_usage(event.message.usage)
            case "content_block_start" | "content_block_delta":
                self._add_block(event.index, event.content_block or event.delta or _Block())
            case "message_delta":
                self._record_usage(event.usage or {})
                if event.delta and event.delta.stop_reason:
                    self._finish(event.delta.stop_reason)
            case "error":
                raise provider_error(200, msgspec.json.decode(data))

    def read_whole(self, data: bytes | str) -> None:
        """Parse a complete `message` object."""
        message = msgspec.json.decode(data, type=_Message)
        if message.error:
            raise provider_error(200, {"error": message.error})
        if message.content is None:
            raise msgspec.DecodeError("it holds no content")
        for index, block in enumerate(message.content):
            self._add_block(index, block)
        self._record_usage(message.usage)
        self._finish(message.stop_reason)

    def provider_state(self) -> Any:
        """Return all the reply's blocks if any of them is thinking, else None.

        Thinking must be sent back unchanged and in its original position.
        """
        blocks: list[dict[str, str]] = []
        for parts in self._blocks.values():
            kind = parts[0].type
            text = "".join(part.text or part.thinking for part in parts)
            if kind == "thinking" and (signature := "".join(part.signature for part in parts)):
                blocks.append({"type": kind, "thinking": text, "signature": signature})
            elif kind == "redacted_thinking":
                blocks.append({"type": kind, "data": parts[0].data})
            elif kind == "text" and text.strip():
                blocks.append({"type": kind, "text": text})
            elif kind == "tool_use":
                blocks.append({"type": kind})
        return blocks if any(block["type"].endswith("thinking") for block in blocks) else None

    def argument_fragments(self) -> list[str]:
        """Take them from the blocks until the reply's end, when `calls` is filled."""
        streamed = [part.partial_json for parts in self._blocks.values() for part in parts]
        return super().argument_fragments() or streamed

    def _add_block(self, index: int, part: _Block) -> None:
        self._blocks.setdefault(index, []).append(part)
        self.add_text(part.text)
        self.add_reasoning(part.thinking)

    def _record_usage(self, usage: dict[str, Any]) -> None:
        if (cost := reported_cost(usage)) is not None:
            self.cost = cost
        self._counts |= {name: count for name, count in usage.items() if isinstance(count, int)}
        if self._counts:
            read = self._counts.get("cache_read_input_tokens", 0)
            written = self._counts.get("cache_creation_input_tokens", 0)
            total = self._counts.get("input_tokens", 0) + read + written
            self.usage = Usage(total, self._counts.get("output_tokens", 0), read, written)

    def _finish(self, reason: str | None) -> None:
        self.finish(reason or "end_turn")
        self.calls = [
            PartialToolCall(
                start.id,
                start.name,
                ["".join(part.partial_json for part in rest) or arguments_as_json(start.input)],
            )
            for start, *rest in self._blocks.values()
            if start.type == "tool_use"
        ]
