"""OpenAI's Responses wire. Nothing is stored on the server, so every item is sent back."""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import ReasoningEffort
from soba.core.protocols import ModelRequest
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.conversions import own_provider_state, portable_call_id, valid_arguments_json
from soba.models.wires.stream_parser import ModelStreamParser, PartialToolCall

ROUTE = "/responses"

_Item = dict[str, Any]


def request_body(request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
    """Build a stateless Responses request that carries the conversation as input items."""
    fields: dict[str, Any] = {
        "model": settings.model,
        "stream": settings.stream,
        "store": False,
        "max_output_tokens": settings.max_output,
        "instructions": request.system,
    }
    if settings.send_provider_state:
        fields["include"] = ["reasoning.encrypted_content"]
    if request.messages and isinstance(first := request.messages[0], UserMessage):
        # Requests with one key go to one cache, and a conversation keeps its first message.
        fields["prompt_cache_key"] = hashlib.sha256(first.text.encode()).hexdigest()[:32]
    if settings.temperature is not None:
        fields["temperature"] = settings.temperature
    if isinstance(settings.reasoning, ReasoningEffort):
        summary = {"summary": "auto"} if settings.reasoning_summary else {}
        fields["reasoning"] = {"effort": settings.reasoning.effort, **summary}
    if settings.compact_threshold:
        rule = {"type": "compaction", "compact_threshold": settings.compact_threshold}
        fields["context_management"] = [rule]
    if request.tools:
        fields["tools"] = [
            {"type": "function", **msgspec.structs.asdict(tool), "strict": False}
            for tool in request.tools
        ]
    items = [item for message in request.messages for item in _items(message, settings)]
    return fields | {"input": _since_compaction(items)}


def _since_compaction(items: list[_Item]) -> list[_Item]:
    """Drop the items before the latest compaction item, which stands for them.

    All are kept if a later tool result belongs to an earlier call.
    """
    start = max((n for n, item in enumerate(items) if item["type"] == "compaction"), default=0)
    earlier = {item["call_id"] for item in items[:start] if item["type"] == "function_call"}
    return items if any(item.get("call_id") in earlier for item in items[start:]) else items[start:]


def _items(message: Message, settings: RequestSettings) -> list[_Item]:
    match message:
        case UserMessage():
            return [{"type": "message", "role": "user", "content": _content(message)}]
        case ToolMessage():
            call_id = portable_call_id(message.call_id)
            return [
                {"type": "function_call_output", "call_id": call_id, "output": _content(message)}
            ]
    return _assistant_items(message, settings)


def _content(message: UserMessage | ToolMessage) -> str | list[_Item]:
    images = [{"type": "input_image", "image_url": i.url, "detail": "auto"} for i in message.images]
    return [{"type": "input_text", "text": message.text}, *images] if images else message.text


def _assistant_items(message: AssistantMessage, settings: RequestSettings) -> list[_Item]:
    # With no item `id`, the server does not look for the reasoning item that went with a call.
    calls = [
        {
            "type": "function_call",
            "call_id": portable_call_id(call.id),
            "name": call.name,
            "arguments": valid_arguments_json(call),
        }
        for call in message.calls
    ]
    if items := own_provider_state(message, settings):
        return [item | calls.pop(0) if item["type"] == "function_call" else item for item in items]
    text_item = {"type": "message", "role": "assistant", "content": message.text}
    return [text_item, *calls] if message.text.strip() else calls


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None


class _Part(Struct):
    text: str = ""
    refusal: str = ""


class _Output(Struct):
    type: str
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: dict[str, Any] | None = None


class _Event(Struct):
    type: str = "error"
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Reader(ModelStreamParser):
    """Parses an OpenAI Responses response."""

    def __init__(self, settings: RequestSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._items: list[_Item] = []
        self._streamed = False
        """Whether the text of the current item has already arrived as deltas."""

    def read_chunk(self, data: bytes | str) -> None:
        """Parse one stream event, raising ModelError for a failed or filtered response."""
        if data == "[DONE]":
            return
        event = _decode(data)
        match event.type.removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._streamed = True
                self.add_text(str(event.delta))
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                self._streamed = True
                self.add_reasoning(str(event.delta))
            case "reasoning_summary_part.added" if self._streamed:
                self.add_reasoning("\n\n")
            case "output_item.done" if event.item:
                self._add_item(event.item)
            case "completed" | "incomplete" | "failed" if event.response:
                self._finish(event.response)
            case "error":
                raise provider_error(200, msgspec.json.decode(data))

    def read_whole(self, data: bytes | str) -> None:
        """Parse a complete `response` object."""
        response = msgspec.json.decode(data, type=_Response)
        if response.output is None and not response.error:
            raise msgspec.DecodeError("it holds no output")
        self._finish(response)

    def provider_state(self) -> Any:
        """Return the output items to send back, or None if any reasoning lacks its content."""
        items = self._items
        while items and items[-1]["type"] == "reasoning":  # the server rejects trailing reasoning
            items.pop()
        # The server stores nothing, so a reasoning item with only an id cannot be sent back.
        reasoning_items = [item for item in items if item["type"] == "reasoning"]
        replayable = all(
            item.get("encrypted_content") or item.get("content") for item in reasoning_items
        )
        return items if replayable else None

    def _add_item(self, item: _Item) -> None:
        output = msgspec.convert(item, _Output)
        parts = [part.text or part.refusal for part in output.summary or output.content or ()]
        if output.type == "function_call":
            self.calls.append(PartialToolCall(output.call_id, output.name, [output.arguments]))
        elif output.type == "message" and not self._streamed:
            self.add_text("".join(parts))
        elif output.type == "reasoning" and not self._streamed:
            self.add_reasoning("\n\n".join(parts))
        self.compacted |= output.type == "compaction"
        self._streamed = False
        # A call's arguments are kept once, in the message itself.
        dropped = ("created_by", "arguments") if output.type == "function_call" else ("created_by",)
        self._items.append({k: v for k, v in item.items() if k not in dropped and v is not None})

    def _finish(self, response: _Response) -> None:
        if response.usage:
            self._record_usage(response.usage)
        if response.error or response.status == "failed":
            raise provider_error(200, {"error": response.error or "the response failed"})
        if (response.incomplete_details or {}).get("reason") == "content_filter":
            raise ModelError("refused", "its content filter stopped the answer")
        for item in (response.output or [])[len(self._items) :]:
            self._add_item(item)
        self.finished, self.truncated = True, response.status == "incomplete"

    def _record_usage(self, usage: _Usage) -> None:
        details = usage.input_tokens_details or _TokenDetails()
        self.usage = Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_tokens=details.cached_tokens or 0,
            cache_write_tokens=details.cache_write_tokens or 0,
            reasoning_tokens=(usage.output_tokens_details or _TokenDetails()).reasoning_tokens or 0,
        )
