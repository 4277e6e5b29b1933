"""Ollama's own wire, the only one on which its window can be set and its silent cut turned off."""

from typing import Any

import msgspec
from msgspec import Struct

from soba.core.messages import Message, ToolMessage, UserMessage
from soba.core.models import EffortLevel, Toggle
from soba.core.protocols import ModelRequest
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.stream_parser import (
    PartialCall,
    StreamParser,
    arguments_object,
    as_text,
    images_as_users,
    own_echo,
)

ROUTE = "^/api/chat"


def body(request: ModelRequest, target: RequestSettings) -> dict[str, Any]:
    options: dict[str, Any] = {"num_ctx": target.context_window, "num_predict": target.max_output}
    if target.temperature is not None:
        options["temperature"] = target.temperature
    fields: dict[str, Any] = {"model": target.model, "stream": target.stream, "options": options}
    fields |= target.extra | {"options": target.extra.get("options", {}) | options}
    fields |= {"truncate": False, "shift": False}
    match target.reasoning:
        case Toggle(enabled):
            fields["think"] = enabled
        case EffortLevel(effort):
            fields["think"] = effort != "none" and effort
    if request.tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    system = [{"role": "system", "content": request.system}] if request.system else []
    messages = [_message(message, target) for message in images_as_users(request.messages)]
    return fields | {"messages": [*system, *messages]}


def _message(message: Message, target: RequestSettings) -> dict[str, Any]:
    match message:
        case UserMessage():
            shown = {"images": [image.base64 for image in message.images]} if message.images else {}
            return {"role": "user", "content": message.text, **shown}
        case ToolMessage():
            answered = {"tool_name": message.name, "tool_call_id": message.call_id}
            return {"role": "tool", "content": message.text, **answered}
    fields: dict[str, Any] = {"role": "assistant", "content": message.text}
    if message.reasoning and own_echo(message, target):
        fields["thinking"] = message.reasoning
    for call in message.calls:
        function = {"name": call.name, "arguments": arguments_object(call) or {}}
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


class Reader(StreamParser):
    def read_piece(self, data: bytes | str) -> None:
        line = _decode(data)
        if line.error:
            raise provider_error(200, {"error": line.error})
        if message := line.message:
            self.add_reasoning(message.thinking)
            self.add_text(message.content)
            for call in message.tool_calls or ():
                arguments = as_text(call.function.arguments)
                self.calls.append(PartialCall(call.id, call.function.name, [arguments]))
        if line.done:
            self.finished, self.truncated = True, line.done_reason == "length"
            self.usage = Usage(line.prompt_eval_count, line.eval_count)

    read_whole = read_piece

    def echo(self) -> Any:
        """The thinking itself is in the message. This only says whose it is."""
        return bool(self._reasoning)
