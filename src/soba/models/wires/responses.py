"""OpenAI's Responses wire. Nothing is stored on the server, so every item is sent back."""

import hashlib
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import ReasoningEffort
from soba.core.protocols import ModelRequest
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.cache_markers import CACHE_CONTROL
from soba.models.wires.conversions import own_provider_state, portable_call_id, valid_arguments_json
from soba.models.wires.stream_parser import ModelStreamParser, PartialToolCall
from soba.models.wires.strict_servers import fit_request
from soba.models.wires.usage_reports import reported_cost

ROUTE = "/responses"

_Item = dict[str, Any]


def request_body(request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
    """Build a stateless Responses request that carries the conversation as input items."""
    request = fit_request(request, settings)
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
    if "cache_markers" in settings.compatibility:
        fields |= CACHE_CONTROL  # the gateway applies it to the last item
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
            {"type": "function", **msgspec.structs.asdict(tool)}
            | {"strict": tool.name in settings.strict_tools}
            for tool in request.tools
        ]
    if request.output_schema:
        from soba.models.output_format import openai_format

        fields["text"] = {"format": {"type": "json_schema", **openai_format(request.output_schema)}}
    items = [item for message in request.messages for item in _items(message, settings)]
    return fields | settings.extra | {"input": _since_compaction(items)}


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
    id: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    incomplete_details: dict[str, Any] | None = None


class _Event(Struct):
    type: str = "error"
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    item: _Item | None = None
    response: _Response | None = None


_decode = msgspec.json.Decoder(_Event).decode


def _item_keys(
    kind: str, position: int | None, item_id: str | None
) -> set[tuple[str, int | str | None]]:
    """The ways to recognise an item. Some gateways give no position, and some change the id."""
    return {(kind, key) for key in (position, item_id) if key is not None} or {(kind, None)}


class Reader(ModelStreamParser):
    """Parses an OpenAI Responses response."""

    def __init__(self, settings: RequestSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._items: list[tuple[int, _Item]] = []
        """The items that are done, each with its position. They can be done in any order."""
        self._streamed: set[tuple[str, int | str | None]] = set()
        """The type, with the position and the id, of each open item whose text came as deltas."""
        self._argument_deltas: list[str] = []

    def read_chunk(self, data: bytes | str) -> None:
        """Parse one stream event, raising ModelError for a failed or filtered response."""
        if data == "[DONE]":
            return
        event = _decode(data)
        match kind := event.type.removeprefix("response."):
            case "output_text.delta" | "refusal.delta" if event.delta:
                self._streamed |= _item_keys("message", event.output_index, event.item_id)
                self.add_text(str(event.delta))
            case "reasoning_summary_text.delta" | "reasoning_text.delta" if event.delta:
                self._streamed |= _item_keys("reasoning", event.output_index, event.item_id)
                self.add_reasoning(str(event.delta))
            case "function_call_arguments.delta" if event.delta:
                self._argument_deltas.append(str(event.delta))
            case "reasoning_summary_part.added":
                if self._streamed & _item_keys("reasoning", event.output_index, event.item_id):
                    self.add_reasoning("\n\n")
            case "output_item.done" if event.item:
                self._add_item(event.item, event.output_index)
            case "completed" | "done" | "incomplete" | "failed" if event.response:
                status = event.response.status
                self._finish(event.response, status if status and status != "in_progress" else kind)
            case "error":
                raise provider_error(200, msgspec.json.decode(data))

    def argument_fragments(self) -> list[str]:
        """Take them from the deltas until the reply's end, when `calls` is filled."""
        return super().argument_fragments() or self._argument_deltas

    def read_whole(self, data: bytes | str) -> None:
        """Parse a complete `response` object."""
        response = msgspec.json.decode(data, type=_Response)
        if response.output is None and not response.error:
            raise msgspec.DecodeError("it holds no output")
        self._finish(response, response.status or "completed")

    def provider_state(self) -> Any:
        """Return the output items to send back, or None if any reasoning lacks its content."""
        # A call's arguments are kept once, in the message itself.
        items = [
            {k: v for k, v in item.items() if k != "arguments" or item["type"] != "function_call"}
            for _, item in self._items
        ]
        while items and items[-1]["type"] == "reasoning":  # the server rejects trailing reasoning
            items.pop()
        # The server stores nothing, so a reasoning item with only an id cannot be sent back.
        reasoning_items = [item for item in items if item["type"] == "reasoning"]
        replayable = all(
            item.get("encrypted_content") or item.get("content") for item in reasoning_items
        )
        return items if replayable else None

    def _add_item(self, item: _Item, position: int | None) -> None:
        output = msgspec.convert(item, _Output)
        keys = _item_keys(output.type, position, output.id) | {(output.type, None)}
        if not keys & self._streamed:
            parts = [part.text or part.refusal for part in output.summary or output.content or ()]
            if output.type == "message":
                self.add_text("".join(parts))
            elif output.type == "reasoning":
                self.add_reasoning("\n\n".join(parts))
        self._streamed -= keys
        self.compacted |= output.type == "compaction"
        kept = {k: v for k, v in item.items() if k != "created_by" and v is not None}
        self._items.append((len(self._items) if position is None else position, kept))

    def _add_remaining_items(self, output: list[_Item]) -> None:
        """Add the items of the final response that had no `done` event. Their ids may differ."""
        kinds = [msgspec.convert(item, _Output).type for item in output]
        done = [(position, item["type"]) for position, item in self._items]
        missing = Counter(kinds) - Counter(kind for _, kind in done)
        for position, kind in enumerate(kinds):
            if missing[kind] and (position, kind) not in done:
                missing[kind] -= 1
                self._add_item(output[position], position)

    def _finish(self, response: _Response, status: str) -> None:
        if response.usage:
            self._record_usage(msgspec.convert(response.usage, _Usage))
            self.cost = reported_cost(response.usage)
        if response.error or status == "failed":
            raise provider_error(200, {"error": response.error or "the response failed"})
        reason = (response.incomplete_details or {}).get("reason")
        self.finish(str(reason or ("length" if status == "incomplete" else status)))
        self._add_remaining_items(response.output or [])
        self._items.sort(key=lambda entry: entry[0])
        outputs = (msgspec.convert(item, _Output) for _, item in self._items)
        self.calls = [
            PartialToolCall(output.call_id, output.name, [output.arguments])
            for output in outputs
            if output.type == "function_call"
        ]

    def _record_usage(self, usage: _Usage) -> None:
        details = usage.input_tokens_details or _TokenDetails()
        self.usage = Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_tokens=details.cached_tokens or 0,
            cache_write_tokens=details.cache_write_tokens or 0,
            reasoning_tokens=(usage.output_tokens_details or _TokenDetails()).reasoning_tokens or 0,
        )
