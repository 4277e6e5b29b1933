"""The Chat Completions wire, as OpenAI defined it and with other vendors' variations."""

from typing import Any

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import ReasoningBudget, ReasoningEffort, ReasoningToggle
from soba.core.protocols import ModelRequest, ToolSpec
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.conversions import (
    arguments_as_json,
    own_provider_state,
    portable_call_id,
    valid_arguments_json,
    with_tool_images_as_user_messages,
)
from soba.models.wires.stream_parser import ModelStreamParser, PartialToolCall

ROUTE = "/chat/completions"

# Gemini's documented stand-in for the signature of a call that another model made.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}

# Finish reasons that leave an answer unfinished. Gemini has its own, alone or after a colon.
_FILTERED_REASONS = (
    "content_filter",
    "safety",
    "recitation",
    "blocklist",
    "prohibited_content",
    "spii",
)
_FAILED_REASONS = (
    *("error", "insufficient_system_resource", "abort", "repetition"),
    *("function_call_filter", "malformed_function_call"),
)


def request_body(request: ModelRequest, settings: RequestSettings) -> dict[str, Any]:
    """Build a Chat Completions request in the vendor's dialect."""
    fields: dict[str, Any] = {"model": settings.model, "stream": settings.stream}
    if settings.stream and settings.stream_usage:
        fields["stream_options"] = {"include_usage": True}
    limit = "max_completion_tokens" if settings.dialect.completion_limit else "max_tokens"
    fields[limit] = settings.max_output
    if settings.temperature is not None:
        fields["temperature"] = settings.temperature
    fields |= _reasoning_fields(settings)
    if settings.dialect.transport == "openrouter" and "anthropic/" in settings.model:
        fields["cache_control"] = {"type": "ephemeral"}  # Claude caches only on request
    if request.tools:
        fields["tools"] = [_tool(tool, settings) for tool in request.tools]
    system = [{"role": "system", "content": request.system}] if request.system else []
    messages = [
        _message(message, settings)
        for message in with_tool_images_as_user_messages(request.messages)
    ]
    return fields | {"messages": [*system, *messages]}


def _reasoning_fields(settings: RequestSettings) -> dict[str, Any]:
    match settings.dialect.transport, settings.reasoning:
        case "openrouter", ReasoningEffort(effort):
            return {"reasoning": {"effort": effort}}
        case "openrouter", ReasoningBudget(tokens):
            return {"reasoning": {"max_tokens": tokens}}
        case "openrouter", ReasoningToggle(enabled):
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


def _message(message: Message, settings: RequestSettings) -> dict[str, Any]:
    match message:
        case UserMessage(images=[_, *_]):
            images = [{"type": "image_url", "image_url": {"url": i.url}} for i in message.images]
            return {"role": "user", "content": [{"type": "text", "text": message.text}, *images]}
        case UserMessage():
            return {"role": "user", "content": message.text}
        case ToolMessage():
            return {
                "role": "tool",
                "tool_call_id": _call_id(message.call_id),
                "content": message.text,
            }
    return _assistant_message(message, settings)


def _call_id(call_id: str) -> str:
    """Return the id to send for a call, changing it only if it is too long.

    OpenAI limits only the length, and Kimi needs its own `functions.read:0` back unchanged.
    """
    return (
        call_id
        if len(call_id) <= 40 or call_id.startswith("functions.")
        else portable_call_id(call_id)
    )


def _assistant_message(message: AssistantMessage, settings: RequestSettings) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": "assistant"}
    if message.text.strip():
        fields["content"] = message.text
    state = own_provider_state(message, settings) or {}
    if settings.dialect.always_echo_reasoning:
        fields["reasoning_content"] = ""
    if "details" in state:
        fields["reasoning_details"] = state["details"]
    elif "field" in state:
        fields[state["field"]] = message.reasoning
    extras = state.get("extras") or (
        {"0": _PLACEHOLDER_SIGNATURE} if settings.dialect.requires_call_signatures else {}
    )
    for position, call in enumerate(message.calls):
        function = {"name": call.name, "arguments": valid_arguments_json(call)}
        extra = {"extra_content": extras[str(position)]} if str(position) in extras else {}
        entry = {"id": _call_id(call.id), "type": "function", "function": function, **extra}
        fields.setdefault("tool_calls", []).append(entry)
    return fields


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _Call(Struct):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None
    cost: Any = None


class _Choice(Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


class Reader(ModelStreamParser):
    """Parses a Chat Completions response."""

    def __init__(self, settings: RequestSettings, emit: Emit) -> None:
        super().__init__(settings, emit)
        self._provider_state: dict[str, Any] = {}
        self._positions: dict[int | None, int] = {}
        """For each of the stream's indexes, the position of the call that it continues."""

    def read_chunk(self, data: bytes | str) -> None:
        """Parse one `chat.completion.chunk`, ignoring the closing `[DONE]`."""
        if data != "[DONE]" and (choice := self._decode_choice(data)) and choice.delta:
            self._add_delta(choice.delta)

    def read_whole(self, data: bytes | str) -> None:
        """Parse a complete `chat.completion` object."""
        choice = self._decode_choice(data)
        if not (choice and choice.message):
            raise msgspec.DecodeError("it holds no message")
        for position, call in enumerate(choice.message.tool_calls or ()):
            call.index = position
        self._add_delta(choice.message)
        self.finished = True

    def provider_state(self) -> Any:
        """Return the reasoning's field name and details, and the calls' signatures.

        Reasoning blocks that need a signature and lack one are left out.
        """
        if "details" in self._provider_state:
            self._provider_state["details"] = [
                d for d in self._provider_state["details"] if not _lacks_signature(d)
            ]
        return self._provider_state

    def _decode_choice(self, data: bytes | str) -> _Choice | None:
        chunk = _decode(data)
        choice = chunk.choices[0] if chunk.choices else None
        if usage := chunk.usage or (choice and choice.usage):
            self._record_usage(usage)
        if error := chunk.error or (choice and choice.error):
            raise provider_error(200, {"error": error})
        if choice and (reason := choice.finish_reason):
            kind = reason.partition(":")[0].lower()
            if kind in _FAILED_REASONS:
                raise ModelError("server", f"its answer ended with {reason!r:.80}", retry=True)
            if kind in _FILTERED_REASONS:
                message = f"its content filter stopped the answer, with {reason!r:.80}"
                raise ModelError("refused", message)
            self.finished = True
            self.truncated |= reason == "length"
        return choice

    def _record_usage(self, usage: _Usage) -> None:
        details = usage.prompt_tokens_details or _TokenDetails()
        cached = details.cached_tokens or usage.prompt_cache_hit_tokens or usage.cached_tokens
        read, written = usage.prompt_tokens or 0, usage.completion_tokens or 0
        reasoning_tokens = (
            usage.completion_tokens_details or _TokenDetails()
        ).reasoning_tokens or 0
        # Gemini counts its thinking tokens only in the total. But if the prompt count leaves out
        # the cached tokens, the surplus in the total is those, and is not output.
        hidden = max(0, (usage.total_tokens or 0) - read - written) if read >= (cached or 1) else 0
        self.usage = Usage(
            input_tokens=read,
            output_tokens=written + hidden,
            cached_tokens=cached or 0,
            cache_write_tokens=details.cache_write_tokens or 0,
            reasoning_tokens=max(reasoning_tokens, hidden),
        )
        if isinstance(usage.cost, int | float):
            self.cost = usage.cost

    def _add_delta(self, delta: _Delta) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._provider_state["field"] = (
                "reasoning_content" if delta.reasoning_content else "reasoning"
            )
            self.add_reasoning(reasoning)
        if delta.reasoning_details is not None:
            _merge_reasoning_details(
                self._provider_state.setdefault("details", []), delta.reasoning_details
            )
        content = delta.content
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content)
        self.add_text(content or delta.refusal)
        for fragment in delta.tool_calls or ():
            self._add_call_fragment(fragment)

    def _add_call_fragment(self, fragment: _Call) -> None:
        function, given_id = fragment.function or _Function(), str(fragment.id or "")
        arguments = arguments_as_json(function.arguments)
        position = self._find_position(fragment.index, given_id, function.name, arguments)
        if position is None:
            position = len(self.calls)
            self.calls.append(PartialToolCall())
        self._positions[fragment.index] = self._positions[None] = position
        call = self.calls[position]
        call.id = call.id or given_id
        call.name = call.name or function.name or ""
        if arguments:
            call.arguments.append(arguments)
        if fragment.extra_content:
            self._provider_state.setdefault("extras", {})[str(position)] = fragment.extra_content

    def _find_position(
        self, index: int | None, given_id: str, name: str | None, arguments: str
    ) -> int | None:
        """Return the position of the call that a fragment continues, or None for a new call."""
        position = self._positions.get(index)
        if position is None:
            return None
        current = self.calls[position]
        if given_id and current.id and given_id != current.id:
            return next((n for n, call in enumerate(self.calls) if call.id == given_id), None)
        # Without an id, a new call shows as a name and an opening brace after complete arguments.
        if name and not given_id and arguments.startswith("{") and _has_complete_arguments(current):
            return None
        return position


def _has_complete_arguments(call: PartialToolCall) -> bool:
    try:
        msgspec.json.decode("".join(call.arguments))
    except msgspec.DecodeError:
        return False
    return True


def _merge_reasoning_details(
    details: list[dict[str, Any]], fragments: list[dict[str, Any]]
) -> None:
    """Merge streamed fragments into `details`, as OpenRouter wants each block back whole."""
    for fragment in fragments:
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            str(fragment.get("type"))
        )
        last = details[-1] if details else {}
        same_block = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if field and same_block and not last.get("signature"):
            text = f"{last.get(field) or ''}{fragment.get(field) or ''}"
            last |= {key: value for key, value in fragment.items() if value} | {field: text}
        else:
            details.append(fragment)


def _lacks_signature(detail: dict[str, Any]) -> bool:
    needs_signature = str(detail.get("format")).startswith(("anthropic", "google"))
    return (
        needs_signature and detail.get("type") == "reasoning.text" and not detail.get("signature")
    )
