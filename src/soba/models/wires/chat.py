"""The Chat Completions wire, as OpenAI defined it and with other vendors' variations."""

from collections.abc import Sequence
from typing import Any

from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import ReasoningBudget, ReasoningEffort, ReasoningToggle
from soba.core.protocols import ModelRequest, ToolSpec
from soba.models.request_settings import RequestSettings
from soba.models.wires.cache_markers import CACHE_CONTROL, add_cache_markers
from soba.models.wires.chat_reader import Reader as Reader
from soba.models.wires.conversions import (
    nine_character_call_id,
    own_provider_state,
    portable_call_id,
    valid_arguments_json,
    with_tool_images_as_user_messages,
)
from soba.models.wires.strict_servers import fit_request

ROUTE = "/chat/completions"

# Gemini's documented stand-in for the signature of a call that another model made.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def request_body(request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
    """Build a Chat Completions request in the vendor's dialect."""
    request = fit_request(with_tool_images_as_user_messages(request), settings)
    fields: dict[str, Any] = {"model": settings.model, "stream": settings.stream}
    if settings.stream and settings.stream_usage and settings.dialect.takes_stream_options:
        fields["stream_options"] = {"include_usage": True}
    fields[settings.dialect.limit_field] = settings.max_output
    if settings.temperature is not None:
        fields["temperature"] = settings.temperature
    fields |= _reasoning_fields(settings)
    if request.tools:
        fields["tools"] = [_tool(tool, settings) for tool in request.tools]
    if request.output_schema:
        from soba.models.output_format import openai_format

        schema = openai_format(request.output_schema)
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    messages = [{"role": "system", "content": request.system}] if request.system else []
    call_ids = _call_ids(request.messages, settings)
    messages += (_message(message, settings, call_ids) for message in request.messages)
    if settings.dialect.transport == "openrouter" and "anthropic/" in settings.model:
        fields |= CACHE_CONTROL  # OpenRouter places the marker itself, but only for Claude
    elif "cache_markers" in settings.compatibility:
        add_cache_markers(messages, settings.dialect.marks_tool_messages)
    return fields | settings.extra | {"messages": messages}


def _reasoning_fields(settings: RequestSettings) -> dict[str, Any]:
    match settings.dialect.transport, settings.reasoning:
        case "openrouter", ReasoningEffort(effort):
            return {"reasoning": {"effort": effort}}
        case "openrouter", ReasoningBudget(tokens):
            return {"reasoning": {"max_tokens": tokens}}
        case "openrouter" | "together", ReasoningToggle(enabled):
            return {"reasoning": {"enabled": enabled}}
        case "deepseek" | "kimi", ReasoningToggle(enabled):
            return {"thinking": {"type": "enabled" if enabled else "disabled"}}
        case "deepseek" | "kimi", ReasoningEffort("none"):
            return {"thinking": {"type": "disabled"}}
        case "qwen", ReasoningToggle(enabled):
            return {"enable_thinking": enabled}
        case "qwen", ReasoningBudget(tokens):
            return {"enable_thinking": True, "thinking_budget": tokens}
        case _, ReasoningEffort(effort):
            return {"reasoning_effort": effort}
        case _, ReasoningToggle(enabled):
            return {"chat_template_kwargs": {"enable_thinking": enabled, "thinking": enabled}}
        case _, ReasoningBudget(tokens):
            return {"thinking_token_budget": tokens}
    return {}


def _tool(tool: ToolSpec, settings: RequestSettings) -> dict[str, Any]:
    parameters = (
        _with_types(tool.parameters)
        if settings.dialect.requires_property_types
        else tool.parameters
    )
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    if tool.name in settings.strict_tools:
        function["strict"] = True
    return {"type": "function", "function": function}


def _with_types(schema: Any) -> Any:
    """Copy `schema`, inferring a `type` for it and every nested schema that lacks one."""
    if not isinstance(schema, dict):
        return schema
    typed = dict(schema)
    for key in schema.keys() & {"properties", "$defs"}:
        typed[key] = {name: _with_types(inner) for name, inner in schema[key].items()}
    if "items" in schema:
        typed["items"] = _with_types(schema["items"])
    if branches := schema.keys() & {"anyOf", "oneOf", "allOf"}:
        return typed | {key: [_with_types(branch) for branch in schema[key]] for key in branches}
    if not schema.keys() & {"type", "$ref"}:
        sample = (schema.get("enum") or [schema.get("const", "")])[0]
        kind = {bool: "boolean", int: "integer", float: "number"}.get(type(sample), "string")
        typed["type"] = (
            "object" if "properties" in schema else "array" if "items" in schema else kind
        )
    return typed


def _message(
    message: Message, settings: RequestSettings, call_ids: dict[str, str]
) -> dict[str, Any]:
    match message:
        case UserMessage(images=[_, *_]):
            images = [{"type": "image_url", "image_url": {"url": i.url}} for i in message.images]
            return {"role": "user", "content": [{"type": "text", "text": message.text}, *images]}
        case UserMessage():
            return {"role": "user", "content": message.text}
        case ToolMessage():
            call_id = call_ids.get(message.call_id, message.call_id)
            return {"role": "tool", "tool_call_id": call_id, "content": message.text}
    return _assistant_message(message, settings, call_ids)


def _call_ids(messages: Sequence[Message], settings: RequestSettings) -> dict[str, str]:
    """The id to send for each call in `messages`, by its own id."""
    return {
        call.id: _call_id(call.id, message, settings)
        for message in messages
        if isinstance(message, AssistantMessage)
        for call in message.calls
    }


def _call_id(call_id: str, message: AssistantMessage, settings: RequestSettings) -> str:
    # Kimi, wherever it is served, needs its own `functions.read:0` back. Claude refuses such an id.
    is_own = message.echo and message.echo.source == settings.state_source
    if call_id.startswith("functions.") and (is_own or settings.dialect.transport == "kimi"):
        return call_id
    if settings.dialect.nine_character_ids or "strict_role_order" in settings.compatibility:
        return nine_character_call_id(call_id)
    return call_id if is_own and len(call_id) <= 40 else portable_call_id(call_id)


def _content_and_reasoning(
    message: AssistantMessage, state: dict[str, Any], settings: RequestSettings
) -> dict[str, Any]:
    """A reply's text, and its reasoning in the form that it came in or that the vendor requires."""
    text = state.get("think_block", "") + message.text
    fields: dict[str, Any] = {"content": text} if text.strip() else {}
    if settings.dialect.always_echo_reasoning:
        fields["reasoning_content"] = ""
    field = "thinking_part" if "thinking_part" in state else state.get("field")
    if field and settings.dialect.reasoning_field:
        field = settings.dialect.reasoning_field
    elif "details" in state:
        return fields | {"reasoning_details": state["details"]}
    if field == "thinking_part" and message.reasoning:
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": message.reasoning}]}
        answer = [{"type": "text", "text": text}] if text.strip() else []
        fields["content"] = [thought | state.get("thinking_part", {}), *answer]
    elif field and message.reasoning:
        fields[field] = message.reasoning
    return fields


def _assistant_message(
    message: AssistantMessage, settings: RequestSettings, call_ids: dict[str, str]
) -> dict[str, Any]:
    state = own_provider_state(message, settings) or {}
    fields = {"role": "assistant", **_content_and_reasoning(message, state, settings)}
    extras = state.get("extras") or (
        {"0": _PLACEHOLDER_SIGNATURE} if settings.dialect.requires_call_signatures else {}
    )
    for position, call in enumerate(message.calls):
        function = {"name": call.name, "arguments": valid_arguments_json(call)}
        extra = {"extra_content": extras[str(position)]} if str(position) in extras else {}
        entry = {"id": call_ids[call.id], "type": "function", "function": function, **extra}
        fields.setdefault("tool_calls", []).append(entry)
    return fields
