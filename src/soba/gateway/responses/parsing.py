"""Parsing a Responses request, for a model that uses another wire."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from soba.core.models import DefaultReasoning, Effort, ReasoningEffort
from soba.gateway.inbound_request import InvalidRequest, parse_body
from soba.gateway.request import GatewayRequest, JsonOutput
from soba.gateway.responses.history import parse_history
from soba.gateway.responses.tools import FunctionTable

INCLUDE_LOGPROBS = "message.output_text.logprobs"


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _Body(Struct):
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, Meta(gt=0)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None


def parse_request(body: dict[str, Any], functions: FunctionTable) -> GatewayRequest:
    """Convert a checked body to Soba's own request, or raise InvalidRequest."""
    parsed = parse_body(body, _Body)
    if body.get("top_logprobs") or INCLUDE_LOGPROBS in (body.get("include") or ()):
        raise InvalidRequest(
            f"This model gives no logprobs here. Leave out `top_logprobs` and `{INCLUDE_LOGPROBS}`."
        )
    instructions, messages = parse_history(body["input"])
    effort = parsed.reasoning.effort if parsed.reasoning else None
    parallel = parsed.parallel_tool_calls is not False
    return GatewayRequest(
        system="\n\n".join(filter(None, [body.get("instructions"), *instructions])),
        messages=messages,
        tools=functions.specs(),
        strict_tools=functions.strict_names(),
        tool_choice=functions.choice(body.get("tool_choice"), parallel),
        output=_json_output(parsed.text.format if parsed.text else None),
        stream=body["stream"],
        max_output=parsed.max_output_tokens,
        temperature=parsed.temperature,
        reasoning=ReasoningEffort(effort) if effort else DefaultReasoning(),
        sampling={} if parsed.top_p is None else {"top_p": parsed.top_p},
    )


def _json_output(wanted: _Format | None) -> JsonOutput | None:
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return JsonOutput()
    if wanted.schema is None:
        raise InvalidRequest("A `text.format` of the type `json_schema` needs a `schema`.")
    return JsonOutput(wanted.schema, wanted.name or "output", bool(wanted.strict))
