"""Each wire's fields for sampling and for JSON output."""

from typing import Any

from soba.config.settings import WireName
from soba.gateway.request import GatewayRequest, JsonOutput

_COMMON = ("top_p", "top_k", "stop", "seed", "frequency_penalty", "presence_penalty")
# No wire has `logprobs` here, as a translated reply cannot carry them.
_SAMPLING_NAMES: dict[WireName, dict[str, str]] = {
    "openai": {name: name for name in (*_COMMON, "logit_bias")},
    "ollama": {name: name for name in _COMMON},
    "anthropic": {"top_p": "top_p", "top_k": "top_k", "stop": "stop_sequences"},
    "openai-responses": {"top_p": "top_p"},
}


def unsupported_fields(request: GatewayRequest, wire: WireName) -> list[str]:
    """Describe each part of a request that would change the answer and that the wire lacks."""
    missing = [
        "stop sequences (`stop`)" if name == "stop" else f"`{name}`"
        for name, value in request.sampling.items()
        if name not in _SAMPLING_NAMES[wire] and value and not _is_neutral(name, value)
    ]
    if wire == "anthropic" and request.output and request.output.schema is None:
        missing.append("JSON output with no schema (`json_object`)")
    return missing


def sampling_fields(sampling: dict[str, Any], wire: WireName) -> dict[str, Any]:
    """Return the wire's fields for a request's `sampling`."""
    names = _SAMPLING_NAMES[wire]
    # A local server's defaults are not neutral. A vendor's are, and its models may refuse a value.
    keeps_neutral = wire in ("ollama", "openai")
    fields = {
        names[name]: value
        for name, value in sampling.items()
        if name in names
        and value not in (None, [], {})
        and (keeps_neutral or not _is_neutral(name, value))
    }
    return {"options": fields} if wire == "ollama" else fields


def output_fields(output: JsonOutput, wire: WireName) -> dict[str, Any]:
    """Return the wire's fields that hold an answer to JSON."""
    schema = output.schema
    if wire == "ollama":
        return {"format": "json" if schema is None else schema}
    if wire == "anthropic":
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    named = {"name": output.name, "schema": schema, "strict": output.strict}
    details = {"json_schema": named} if wire == "openai" else named
    kind = {"type": "json_object"} if schema is None else {"type": "json_schema", **details}
    return {"response_format": kind} if wire == "openai" else {"text": {"format": kind}}


def _is_neutral(name: str, value: object) -> bool:
    return value == 1 if name == "top_p" else not value
