"""Parsing a Chat Completions request, for a model that uses another wire."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from soba.core.images import Image
from soba.core.json_values import MAX_JSON_VALUES, arguments_have_too_many_values
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from soba.core.models import DefaultReasoning, Effort, ReasoningEffort
from soba.core.protocols import ToolSpec
from soba.gateway.chat.tools import own_tools, parse_tool_choice
from soba.gateway.inbound_request import InvalidRequest, parse_body
from soba.gateway.provider_state import check_state_sizes, decode_state
from soba.gateway.request import GatewayRequest, JsonOutput, image_from_url


class _ImageUrl(Struct):
    url: str


class _Part(Struct):
    type: Literal["text", "refusal", "image_url"]
    text: str = ""
    refusal: str = ""
    image_url: _ImageUrl | str = ""


class _Function(Struct):
    name: str
    arguments: str | None = None
    strict: bool | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Call(Struct, kw_only=True):
    type: Literal["function"] | None = None
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: Any = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(p.text or p.refusal for p in self.content if p.type != "image_url")
        return self.content or self.refusal or ""

    @property
    def images(self) -> tuple[Image, ...]:
        parts = self.content if isinstance(self.content, list) else ()
        urls = (part.image_url for part in parts if part.type == "image_url")
        return tuple(image_from_url(url if isinstance(url, str) else url.url) for url in urls)

    @property
    def encoded_state(self) -> object:
        match self.reasoning_details:
            case [{"data": data}]:
                return data
        return None

    def as_reply(self) -> AssistantMessage:
        calls = tuple(
            ToolCall(call.id or "", call.function.name, call.function.arguments or "{}")
            for call in self.tool_calls or ()
        )
        reasoning = self.reasoning if isinstance(self.reasoning, str) else ""
        echo = decode_state(self.encoded_state)
        return AssistantMessage(self.text, self.reasoning_content or reasoning, calls, echo)


class _Sampling(Struct, omit_defaults=True):
    top_p: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None


class _Body(Struct):
    messages: list[_Message]
    tools: list[_Call] | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(gt=0)] | None = None
    temperature: float | None = None
    reasoning_effort: Effort | None = None


def parse_request(body: dict[str, Any]) -> GatewayRequest:
    """Convert a body to Soba's own request, or raise InvalidRequest."""
    parsed = parse_body(body | {"tools": own_tools(body)}, _Body)
    functions = [tool.function for tool in parsed.tools or ()]
    effort = parsed.reasoning_effort
    return GatewayRequest(
        system="\n\n".join(m.text for m in parsed.messages if m.role in ("system", "developer")),
        messages=_messages(parsed.messages),
        tools=[
            ToolSpec(f.name, f.description or "", f.parameters or {"type": "object"})
            for f in functions
        ],
        strict_tools=frozenset(f.name for f in functions if f.strict),
        tool_choice=parse_tool_choice(body),
        output=_json_output(body.get("response_format") or None),
        stream=bool(body.get("stream")),
        max_output=parsed.max_completion_tokens or parsed.max_tokens,
        temperature=parsed.temperature,
        reasoning=ReasoningEffort(effort) if effort else DefaultReasoning(),
        sampling=_sampling(body),
    )


def _sampling(body: dict[str, Any]) -> dict[str, Any]:
    """Clients write a field that is not set in many ways, such as `""` or `[]`."""
    given = {key: value for key, value in body.items() if value not in ("", [], {})}
    sampling: dict[str, Any] = msgspec.to_builtins(parse_body(given, _Sampling))
    if stop := sampling.get("stop"):
        sampling["stop"] = list(filter(None, [stop] if isinstance(stop, str) else stop))
    return sampling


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
    texts = [call.function.arguments or "" for one in parsed for call in one.tool_calls or ()]
    if arguments_have_too_many_values(texts):
        raise InvalidRequest(f"The calls' arguments hold over {MAX_JSON_VALUES:,} JSON values.")
    check_state_sizes(message.encoded_state for message in parsed)
    messages: list[Message] = []
    for message in parsed:
        images = message.images
        if message.role == "user":
            messages.append(UserMessage(message.text, images=images))
        elif message.role == "tool":
            # Its name comes from its call, when the two are paired.
            messages.append(
                ToolMessage(message.tool_call_id or "", "", message.text, images=images)
            )
        elif images:
            raise InvalidRequest(f"An image must be in a user's message, not in `{message.role}`.")
        elif message.role == "assistant":
            messages.append(message.as_reply())
    return messages
