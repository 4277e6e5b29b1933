"""Parsing a Chat Completions request, for a model that uses another wire."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from soba.core.images import Image
from soba.core.json_values import MAX_JSON_VALUES, arguments_have_too_many_values
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from soba.core.models import DefaultReasoning, Effort, ReasoningEffort
from soba.core.protocols import ToolSpec
from soba.gateway.inbound_request import InvalidRequest, parse_body
from soba.gateway.request import GatewayRequest, JsonOutput, ToolChoice, image_from_url

_SAMPLING_FIELDS = (
    *("top_p", "stop", "seed", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "logprobs"),
)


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
        return tuple(
            image_from_url(part.image_url.get("url", "")) for part in parts if part.type != "text"
        )


class _Body(Struct):
    messages: list[_Message]
    tools: list[_Call] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Call | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(gt=0)] | None = None
    temperature: float | None = None
    reasoning_effort: Effort | None = None


def parse_request(body: dict[str, Any]) -> GatewayRequest:
    """Convert a body to Soba's own request, or raise InvalidRequest."""
    parsed = parse_body(body, _Body)
    functions = [tool.function for tool in parsed.tools or ()]
    sampling = {key: body[key] for key in _SAMPLING_FIELDS if body.get(key) is not None}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    effort = parsed.reasoning_effort
    return GatewayRequest(
        system="\n\n".join(m.text for m in parsed.messages if m.role in ("system", "developer")),
        messages=_messages(parsed.messages),
        tools=[
            ToolSpec(f.name, f.description or "", f.parameters or {"type": "object"})
            for f in functions
        ],
        tool_choice=_tool_choice(parsed),
        output=_json_output(body.get("response_format")),
        stream=bool(body.get("stream")),
        max_output=parsed.max_completion_tokens or parsed.max_tokens,
        temperature=parsed.temperature,
        reasoning=ReasoningEffort(effort) if effort else DefaultReasoning(),
        sampling=sampling,
    )


def _tool_choice(parsed: _Body) -> ToolChoice:
    choice, parallel = parsed.tool_choice, parsed.parallel_tool_calls is not False
    if isinstance(choice, _Call):
        return ToolChoice((choice.function.name,), True, parallel)
    return ToolChoice(() if choice == "none" else None, choice == "required", parallel)


def _json_output(response_format: Any) -> JsonOutput | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return JsonOutput()
        case {"json_schema": {"schema": dict(schema), **rest}}:
            return JsonOutput(schema, str(rest.get("name") or "output"), bool(rest.get("strict")))
    raise InvalidRequest("`response_format` must be `text`, `json_object` or a `json_schema`.")


def _messages(parsed: list[_Message]) -> list[Message]:
    names = {call.id: call.function.name for message in parsed for call in message.tool_calls or ()}
    texts = [call.function.arguments for message in parsed for call in message.tool_calls or ()]
    if arguments_have_too_many_values(texts):
        raise InvalidRequest(f"The calls' arguments hold over {MAX_JSON_VALUES:,} JSON values.")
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
