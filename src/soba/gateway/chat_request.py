"""Translating an app's Chat Completions request for a model that uses another wire."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.images import Image, parse_image
from soba.core.json_values import MAX_JSON_VALUES, arguments_have_too_many_values
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from soba.core.models import (
    DefaultReasoning,
    Effort,
    Reasoning,
    ReasoningEffort,
    ReasoningSupport,
    ReasoningToggle,
)
from soba.core.protocols import ModelRequest, ToolSpec
from soba.models import reasoning
from soba.models.request_settings import RequestSettings

# Fields that a ModelRequest cannot express. Each is mapped to the wire's own field or rejected,
# because dropping it silently would change the answer.
_OLLAMA_OPTIONS = ("top_p", "stop", "seed", "frequency_penalty", "presence_penalty")
_WIRE_SPECIFIC_FIELDS = (*_OLLAMA_OPTIONS, "response_format", "logit_bias", "logprobs")


class _Part(Struct):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: dict[str, str] = {}


class _Function(Struct):
    name: str
    arguments: str = "{}"
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.type == "text")
        return self.content or ""

    @property
    def images(self) -> tuple[Image, ...]:
        parts = self.content if isinstance(self.content, list) else ()
        return tuple(_image(part.image_url.get("url", "")) for part in parts if part.type != "text")


class _Body(Struct):
    messages: list[_Message]
    tools: list[_Call] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(gt=0)] | None = None
    temperature: float | None = None
    reasoning_effort: Effort | None = None


def translate_request(
    body: dict[str, Any], settings: RequestSettings, support: ReasoningSupport | None
) -> tuple[ModelRequest, RequestSettings]:
    """Convert a Chat Completions body to a ModelRequest and the settings to send it with.

    Raises ModelError if the body is malformed, or the model's wire cannot express it.
    """
    try:
        parsed = msgspec.convert(body, _Body)
        messages = _messages(parsed.messages)
        extra = _extra_fields(body, settings)
    except ValueError as error:
        raise ModelError(
            "rejected", f"This model's wire cannot take the request: {error}."
        ) from error
    system = "\n\n".join(m.text for m in parsed.messages if m.role in ("system", "developer"))
    functions = [tool.function for tool in parsed.tools or () if parsed.tool_choice != "none"]
    tools = [
        ToolSpec(f.name, f.description or "", f.parameters or {"type": "object"}) for f in functions
    ]
    sent = _reasoning(parsed.reasoning_effort, settings, support)
    fixed = reasoning.refuses_temperature(sent, settings.wire, settings.dialect)
    return ModelRequest(system, messages, tools), replace(
        settings,
        max_output=parsed.max_completion_tokens or parsed.max_tokens or settings.max_output,
        temperature=None if fixed else parsed.temperature,
        reasoning=sent,
        compact_threshold=None,
        extra=extra,
    )


def _reasoning(
    effort: Effort | None, settings: RequestSettings, support: ReasoningSupport | None
) -> Reasoning:
    if not effort:
        return DefaultReasoning()
    # Where the levels are unknown, as in Ollama's listing, the app's level is sent as it is.
    if not support or (settings.wire == "ollama" and support.control == "toggle"):
        return ReasoningEffort(effort)
    if effort == "none" and ReasoningToggle(False) in reasoning.supported_choices(support):
        return ReasoningToggle(False)
    return reasoning.resolve_reasoning(
        ReasoningEffort(effort), support, settings.wire, settings.dialect
    )[0]


def _messages(parsed: list[_Message]) -> list[Message]:
    names = {call.id: call.function.name for message in parsed for call in message.tool_calls or ()}
    texts = [call.function.arguments for message in parsed for call in message.tool_calls or ()]
    if arguments_have_too_many_values(texts):
        raise ValueError(f"its calls' arguments hold over {MAX_JSON_VALUES:,} JSON values")
    messages: list[Message] = []
    for message in parsed:
        if message.role == "user":
            messages.append(UserMessage(message.text, images=message.images))
        elif message.role == "tool":
            messages.append(
                ToolMessage(message.tool_call_id, names.get(message.tool_call_id, ""), message.text)
            )
        elif message.role == "assistant" and (message.text.strip() or message.tool_calls):
            calls = (
                ToolCall(c.id, c.function.name, c.function.arguments)
                for c in message.tool_calls or ()
            )
            messages.append(AssistantMessage(message.text, calls=tuple(calls)))
    return messages


def _image(url: str) -> Image:
    if not url.startswith("data:"):
        raise ValueError("an image must be a data: URL, as no address is fetched")
    try:
        return parse_image(base64.b64decode(url.partition(",")[2]))
    except ValueError as error:
        raise ValueError(f"an image {error}") from error


def _extra_fields(body: dict[str, Any], settings: RequestSettings) -> dict[str, Any]:
    """Map the wire-specific fields to this wire's own, or raise ValueError if it lacks one."""
    neutral = {"top_p": 1, "response_format": {"type": "text"}}
    requested = {
        key: body[key]
        for key in _WIRE_SPECIFIC_FIELDS
        if body.get(key) and body[key] != neutral.get(key)
    }
    if body.get("parallel_tool_calls") is False:
        requested["parallel_tool_calls"] = False
    extra: dict[str, Any] = {}
    if isinstance(requested.get("stop"), str):
        requested["stop"] = [requested["stop"]]
    if settings.wire == "ollama":
        requested |= {key: 0 for key in ("seed", "top_p") if body.get(key) == 0}
        extra["options"] = {key: requested.pop(key) for key in _OLLAMA_OPTIONS if key in requested}
        match requested.pop("response_format", None):
            case {"json_schema": {"schema": schema}}:
                extra["format"] = schema
            case {"type": "json_object"}:
                extra["format"] = "json"
    elif settings.wire == "anthropic":
        if "stop" in requested:
            extra["stop_sequences"] = requested.pop("stop")
        match requested.get("response_format"):
            case {"json_schema": {"schema": schema}}:
                extra["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
                del requested["response_format"]
    if requested:
        raise ValueError(f"it has no {', '.join(requested)}")
    return extra
