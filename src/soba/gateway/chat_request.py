"""Reading an app's Chat Completions request, for a model that speaks another wire."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.images import Image, image_of
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from soba.core.models import (
    Effort,
    EffortLevel,
    ProviderDefault,
    Reasoning,
    ReasoningSupport,
    Toggle,
)
from soba.core.protocols import ModelRequest, ToolSpec
from soba.models import reasoning
from soba.models.request_settings import RequestSettings

# What Soba's own requests cannot say. To drop one silently would change the answer.
_OLLAMA_OPTIONS = ("top_p", "stop", "seed", "frequency_penalty", "presence_penalty")
_NOT_CARRIED = (*_OLLAMA_OPTIONS, "response_format", "logit_bias", "logprobs")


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


def read_request(
    body: dict[str, Any], target: RequestSettings, support: ReasoningSupport | None
) -> tuple[ModelRequest, RequestSettings]:
    """Raises ModelError for whatever is malformed, or cannot be put on the target's wire."""
    try:
        given = msgspec.convert(body, _Body)
        messages = _messages(given.messages)
        extra = _extra(body, target)
    except ValueError as error:
        raise ModelError(
            "rejected", f"This model's wire cannot take the request: {error}."
        ) from error
    system = "\n\n".join(m.text for m in given.messages if m.role in ("system", "developer"))
    functions = [tool.function for tool in given.tools or () if given.tool_choice != "none"]
    tools = [
        ToolSpec(f.name, f.description or "", f.parameters or {"type": "object"}) for f in functions
    ]
    sent = _reasoning(given.reasoning_effort, target, support)
    fixed = reasoning.refuses_temperature(sent, target.wire, target.dialect)
    return ModelRequest(system, messages, tools), replace(
        target,
        max_output=given.max_completion_tokens or given.max_tokens or target.max_output,
        temperature=None if fixed else given.temperature,
        reasoning=sent,
        compact_threshold=None,
        extra=extra,
    )


def _reasoning(
    effort: Effort | None, target: RequestSettings, support: ReasoningSupport | None
) -> Reasoning:
    if not effort:
        return ProviderDefault()
    # Where the levels are unknown, as in Ollama's listing, the app's word is taken.
    if not support or (target.wire == "ollama" and support.control == "toggle"):
        return EffortLevel(effort)
    if effort == "none" and Toggle(False) in reasoning.supported_choices(support):
        return Toggle(False)
    return reasoning.effective(EffortLevel(effort), support, target.wire, target.dialect)[0]


def _messages(given: list[_Message]) -> list[Message]:
    names = {call.id: call.function.name for one in given for call in one.tool_calls or ()}
    messages: list[Message] = []
    for one in given:
        if one.role == "user":
            messages.append(UserMessage(one.text, images=one.images))
        elif one.role == "tool":
            messages.append(
                ToolMessage(one.tool_call_id, names.get(one.tool_call_id, ""), one.text)
            )
        elif one.role == "assistant" and (one.text.strip() or one.tool_calls):
            calls = (
                ToolCall(c.id, c.function.name, c.function.arguments) for c in one.tool_calls or ()
            )
            messages.append(AssistantMessage(one.text, calls=tuple(calls)))
    return messages


def _image(url: str) -> Image:
    if not url.startswith("data:"):
        raise ValueError("an image must be a data: URL, as no address is fetched")
    try:
        return image_of(base64.b64decode(url.partition(",")[2]))
    except ValueError as error:
        raise ValueError(f"an image {error}") from error


def _extra(body: dict[str, Any], target: RequestSettings) -> dict[str, Any]:
    neutral = {"top_p": 1, "response_format": {"type": "text"}}
    asked = {
        key: body[key] for key in _NOT_CARRIED if body.get(key) and body[key] != neutral.get(key)
    }
    if body.get("parallel_tool_calls") is False:
        asked["parallel_tool_calls"] = False
    extra: dict[str, Any] = {}
    if isinstance(asked.get("stop"), str):
        asked["stop"] = [asked["stop"]]
    if target.wire == "ollama":
        asked |= {key: 0 for key in ("seed", "top_p") if body.get(key) == 0}
        extra["options"] = {key: asked.pop(key) for key in _OLLAMA_OPTIONS if key in asked}
        match asked.pop("response_format", None):
            case {"json_schema": {"schema": schema}}:
                extra["format"] = schema
            case {"type": "json_object"}:
                extra["format"] = "json"
    elif target.wire == "anthropic":
        if "stop" in asked:
            extra["stop_sequences"] = asked.pop("stop")
        match asked.get("response_format"):
            case {"json_schema": {"schema": schema}}:
                extra["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
                del asked["response_format"]
    if asked:
        raise ValueError(f"it has no {', '.join(asked)}")
    return extra
