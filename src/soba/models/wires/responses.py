"""OpenAI's Responses wire. Nothing is stored on the server, so every item is sent back."""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import EffortLevel
from soba.core.protocols import ModelRequest
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.stream_parser import (
    PartialCall,
    StreamParser,
    arguments_text,
    own_echo,
    portable_id,
)

ROUTE = "/responses"

_Item = dict[str, Any]


def body(request: ModelRequest, target: RequestSettings) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "model": target.model,
        "stream": target.stream,
        "store": False,
        "max_output_tokens": target.max_output,
        "instructions": request.system,
    }
    if target.echoes:
        fields["include"] = ["reasoning.encrypted_content"]
    if request.messages and isinstance(first := request.messages[0], UserMessage):
        # Requests with one key go to one cache, and a conversation keeps its first message.
        fields["prompt_cache_key"] = hashlib.sha256(first.text.encode()).hexdigest()[:32]
    if target.temperature is not None:
        fields["temperature"] = target.temperature
    if isinstance(target.reasoning, EffortLevel):
        summary = {"summary": "auto"} if target.reasoning_summary else {}
        fields["reasoning"] = {"effort": target.reasoning.effort, **summary}
    if target.compact_threshold:
        rule = {"type": "compaction", "compact_threshold": target.compact_threshold}
        fields["context_management"] = [rule]
    if request.tools:
        fields["tools"] = [
            {"type": "function", **msgspec.structs.asdict(tool), "strict": False}
            for tool in request.tools
        ]
    items = [item for message in request.messages for item in _items(message, target)]
    return fields | {"input": _since_compaction(items)}


def _since_compaction(items: list[_Item]) -> list[_Item]:
    """The latest compaction item stands for all before it, but a result still needs its call."""
    start = max((n for n, item in enumerate(items) if item["type"] == "compaction"), default=0)
    earlier = {item["call_id"] for item in items[:start] if item["type"] == "function_call"}
    return items if any(item.get("call_id") in earlier for item in items[start:]) else items[start:]


def _items(message: Message, target: RequestSettings) -> list[_Item]:
    match message:
        case UserMessage():
            return [{"type": "message", "role": "user", "content": _content(message)}]
        case ToolMessage():
            call_id = portable_id(message.call_id)
            return [
                {"type": "function_call_output", "call_id": call_id, "output": _content(message)}
            ]
    return _assistant(message, target)


def _content(message: UserMessage | ToolMessage) -> str | list[_Item]:
    shown = [{"type": "input_image", "image_url": i.url, "detail": "auto"} for i in message.images]
    return [{"type": "input_text", "text": message.text}, *shown] if shown else message.text


def _assistant(message: AssistantMessage, target: RequestSettings) -> list[_Item]:
    # With no item `id`, the server does not look for the reasoning item that went with a call.
    calls = [
        {
            "type": "function_call",
            "call_id": portable_id(call.id),
            "name": call.name,
            "arguments": arguments_text(call),
        }
        for call in message.calls
    ]
    if items := own_echo(message, target):
        return [item | calls.pop(0) if item["type"] == "function_call" else item for item in items]
    said = {"type": "message", "role": "assistant", "content": message.text}
    return [said, *calls] if message.text.strip() else calls


class _Details(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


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


class Reader(StreamParser):
    def __init__(self, target: RequestSettings, emit: Emit) -> None:
        super().__init__(target, emit)
        self._items: list[_Item] = []
        self._streamed = False
        """Whether the text of the item under way has come as deltas."""

    def read_piece(self, data: bytes | str) -> None:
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
                self._take(event.item)
            case "completed" | "incomplete" | "failed" if event.response:
                self._end(event.response)
            case "error":
                raise provider_error(200, msgspec.json.decode(data))

    def read_whole(self, data: bytes | str) -> None:
        response = msgspec.json.decode(data, type=_Response)
        if response.output is None and not response.error:
            raise msgspec.DecodeError("it holds no output")
        self._end(response)

    def echo(self) -> Any:
        items = self._items
        while items and items[-1]["type"] == "reasoning":  # one that nothing follows is refused
            items.pop()
        # With nothing stored, an id alone refers to nothing.
        thoughts = [item for item in items if item["type"] == "reasoning"]
        whole = all(item.get("encrypted_content") or item.get("content") for item in thoughts)
        return items if whole else None

    def _take(self, item: _Item) -> None:
        output = msgspec.convert(item, _Output)
        parts = [part.text or part.refusal for part in output.summary or output.content or ()]
        if output.type == "function_call":
            self.calls.append(PartialCall(output.call_id, output.name, [output.arguments]))
        elif output.type == "message" and not self._streamed:
            self.add_text("".join(parts))
        elif output.type == "reasoning" and not self._streamed:
            self.add_reasoning("\n\n".join(parts))
        self.compacted |= output.type == "compaction"
        self._streamed = False
        # A call's arguments are kept once, in the message itself.
        dropped = ("created_by", "arguments") if output.type == "function_call" else ("created_by",)
        self._items.append({k: v for k, v in item.items() if k not in dropped and v is not None})

    def _end(self, response: _Response) -> None:
        if response.usage:
            self._count(response.usage)
        if response.error or response.status == "failed":
            raise provider_error(200, {"error": response.error or "the response failed"})
        if (response.incomplete_details or {}).get("reason") == "content_filter":
            raise ModelError("refused", "its content filter stopped the answer")
        for item in (response.output or [])[len(self._items) :]:
            self._take(item)
        self.finished, self.truncated = True, response.status == "incomplete"

    def _count(self, usage: _Usage) -> None:
        given = usage.input_tokens_details or _Details()
        self.usage = Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_tokens=given.cached_tokens or 0,
            cache_write_tokens=given.cache_write_tokens or 0,
            reasoning_tokens=(usage.output_tokens_details or _Details()).reasoning_tokens or 0,
        )
