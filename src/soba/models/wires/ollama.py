"""Ollama's native wire, the only one that can set its window and turn off silent truncation."""

from typing import Any

import msgspec
from msgspec import Struct

from soba.core.messages import Message, ToolMessage, UserMessage
from soba.core.models import ReasoningEffort, ReasoningToggle
from soba.core.protocols import ModelRequest
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.conversions import (
    arguments_as_json,
    own_provider_state,
    parse_arguments,
    with_tool_images_as_user_messages,
)
from soba.models.wires.stream_parser import ModelStreamParser, PartialToolCall
from soba.models.wires.strict_servers import fit_request

ROUTE = "^/api/chat"


def request_body(request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
    """Build an `/api/chat` request that sets the window and forbids truncating the prompt."""
    request = fit_request(with_tool_images_as_user_messages(request), settings)
    options: dict[str, Any] = {
        "num_ctx": settings.context_window,
        "num_predict": settings.max_output,
    }
    if settings.temperature is not None:
        options["temperature"] = settings.temperature
    fields: dict[str, Any] = {
        "model": settings.model,
        "stream": settings.stream,
        "options": options,
    }
    fields |= settings.extra | {"options": settings.extra.get("options", {}) | options}
    fields |= {"truncate": False, "shift": False}
    match settings.reasoning:
        case ReasoningToggle(enabled):
            fields["think"] = enabled
        case ReasoningEffort(effort):
            fields["think"] = effort != "none" and effort
    if request.tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    if request.output_schema:
        fields["format"] = request.output_schema.schema
    system = [{"role": "system", "content": request.system}] if request.system else []
    messages = [_message(message, settings) for message in request.messages]
    return fields | {"messages": [*system, *messages]}


def _message(message: Message, settings: RequestSettings) -> dict[str, Any]:
    match message:
        case UserMessage():
            images = (
                {"images": [image.base64 for image in message.images]} if message.images else {}
            )
            return {"role": "user", "content": message.text, **images}
        case ToolMessage():
            call_fields = {"tool_name": message.name, "tool_call_id": message.call_id}
            return {"role": "tool", "content": message.text, **call_fields}
    fields: dict[str, Any] = {"role": "assistant", "content": message.text}
    if isinstance(state := own_provider_state(message, settings), dict):
        fields["content"] = state["think_block"] + message.text
    elif state and message.reasoning:
        fields["thinking"] = message.reasoning
    for call in message.calls:
        function = {"name": call.name, "arguments": parse_arguments(call) or {}}
        fields.setdefault("tool_calls", []).append({"id": call.id, "function": function})
    return fields


class _Function(Struct):
    name: str = ""
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Struct):
    message: _Message | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_decode = msgspec.json.Decoder(_Line).decode


class Reader(ModelStreamParser):
    """Parses an Ollama chat response."""

    def read_chunk(self, data: bytes | str) -> None:
        """Parse one line of the stream. A response that is not streamed has the same form."""
        if data[:1] in (":", b":"):  # a proxy's keep-alive
            return
        line = _decode(data)
        if line.error:
            raise provider_error(200, {"error": line.error})
        if message := line.message:
            self.add_reasoning(message.thinking)
            self.add_text(message.content)
            for call in message.tool_calls or ():
                arguments = arguments_as_json(call.function.arguments)
                self.calls.append(PartialToolCall(call.id, call.function.name, [arguments]))
        if line.done:
            self.usage = Usage(line.prompt_eval_count, line.eval_count)
            self.finish(line.done_reason or "stop")

    read_whole = read_chunk

    def provider_state(self) -> Any:
        """Return the tagged reasoning, or else whether the message's reasoning is this model's."""
        if block := self.think_block():
            return {"think_block": block}
        return bool(self._reasoning)
