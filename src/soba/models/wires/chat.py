"""Chat Completions, as OpenAI defined it and as other vendors bend it."""

from typing import Any

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message, ToolMessage, UserMessage
from soba.core.models import Budget, EffortLevel, Toggle
from soba.core.protocols import ModelRequest, ToolSpec
from soba.core.results import Usage
from soba.models.errors import provider_error
from soba.models.request_settings import RequestSettings
from soba.models.wires.stream_parser import (
    PartialCall,
    StreamParser,
    arguments_text,
    as_text,
    images_as_users,
    own_echo,
    portable_id,
)

ROUTE = "/chat/completions"

# Gemini's documented stand-in for the signature of a call that another model made.
_FOREIGN_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}

# Finish reasons that leave an answer unfinished. Gemini writes its own, alone or after a colon.
_FILTERED = ("content_filter", "safety", "recitation", "blocklist", "prohibited_content", "spii")
_BROKEN = (
    *("error", "insufficient_system_resource", "abort", "repetition"),
    *("function_call_filter", "malformed_function_call"),
)


def body(request: ModelRequest, target: RequestSettings) -> dict[str, Any]:
    fields: dict[str, Any] = {"model": target.model, "stream": target.stream}
    if target.stream and target.stream_usage:
        fields["stream_options"] = {"include_usage": True}
    limit = "max_completion_tokens" if target.dialect.completion_limit else "max_tokens"
    fields[limit] = target.max_output
    if target.temperature is not None:
        fields["temperature"] = target.temperature
    fields |= _reasoning(target)
    if target.dialect.transport == "openrouter" and "anthropic/" in target.model:
        fields["cache_control"] = {"type": "ephemeral"}  # Claude caches nothing unasked
    if request.tools:
        fields["tools"] = [_tool(tool, target) for tool in request.tools]
    system = [{"role": "system", "content": request.system}] if request.system else []
    messages = [_message(message, target) for message in images_as_users(request.messages)]
    return fields | {"messages": [*system, *messages]}


def _reasoning(target: RequestSettings) -> dict[str, Any]:
    match target.dialect.transport, target.reasoning:
        case "openrouter", EffortLevel(effort):
            return {"reasoning": {"effort": effort}}
        case "openrouter", Budget(tokens):
            return {"reasoning": {"max_tokens": tokens}}
        case "openrouter", Toggle(enabled):
            return {"reasoning": {"enabled": enabled}}
        case "deepseek" | "kimi", Toggle(enabled):
            return {"thinking": {"type": "enabled" if enabled else "disabled"}}
        case "deepseek" | "kimi", EffortLevel("none"):
            return {"thinking": {"type": "disabled"}}
        case "qwen", Toggle(enabled):
            return {"enable_thinking": enabled}
        case "qwen", Budget(tokens):
            return {"enable_thinking": True, "thinking_budget": tokens}
        case _, EffortLevel(effort):
            return {"reasoning_effort": effort}
        case _, Toggle(enabled):
            return {"chat_template_kwargs": {"enable_thinking": enabled, "thinking": enabled}}
        case _, Budget(tokens):
            return {"thinking_token_budget": tokens}
    return {}


def _tool(tool: ToolSpec, target: RequestSettings) -> dict[str, Any]:
    parameters = _typed(tool.parameters) if target.dialect.typed_properties else tool.parameters
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _typed(schema: Any) -> Any:
    """`schema` with a `type` on itself and on everything nested, as far as one can be told."""
    if not isinstance(schema, dict):
        return schema
    typed = dict(schema)
    for key in schema.keys() & {"properties", "$defs"}:
        typed[key] = {name: _typed(inner) for name, inner in schema[key].items()}
    if "items" in schema:
        typed["items"] = _typed(schema["items"])
    if branches := schema.keys() & {"anyOf", "oneOf", "allOf"}:
        return typed | {key: [_typed(branch) for branch in schema[key]] for key in branches}
    if not schema.keys() & {"type", "$ref"}:
        sample = (schema.get("enum") or [schema.get("const", "")])[0]
        kind = {bool: "boolean", int: "integer", float: "number"}.get(type(sample), "string")
        typed["type"] = (
            "object" if "properties" in schema else "array" if "items" in schema else kind
        )
    return typed


def _message(message: Message, target: RequestSettings) -> dict[str, Any]:
    match message:
        case UserMessage(images=[_, *_]):
            shown = [{"type": "image_url", "image_url": {"url": i.url}} for i in message.images]
            return {"role": "user", "content": [{"type": "text", "text": message.text}, *shown]}
        case UserMessage():
            return {"role": "user", "content": message.text}
        case ToolMessage():
            return {"role": "tool", "tool_call_id": _id(message.call_id), "content": message.text}
    return _assistant(message, target)


def _id(call_id: str) -> str:
    """Kimi needs its own `functions.read:0` back as it is, and OpenAI limits only the length."""
    return (
        call_id if len(call_id) <= 40 or call_id.startswith("functions.") else portable_id(call_id)
    )


def _assistant(message: AssistantMessage, target: RequestSettings) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": "assistant"}
    if message.text.strip():
        fields["content"] = message.text
    echo = own_echo(message, target) or {}
    if target.dialect.always_echo_reasoning:
        fields["reasoning_content"] = ""
    if "details" in echo:
        fields["reasoning_details"] = echo["details"]
    elif "field" in echo:
        fields[echo["field"]] = message.reasoning
    extras = echo.get("extras") or ({"0": _FOREIGN_CALL} if target.dialect.signed_calls else {})
    for position, call in enumerate(message.calls):
        function = {"name": call.name, "arguments": arguments_text(call)}
        extra = {"extra_content": extras[str(position)]} if str(position) in extras else {}
        entry = {"id": _id(call.id), "type": "function", "function": function, **extra}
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


class _Details(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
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


class Reader(StreamParser):
    def __init__(self, target: RequestSettings, emit: Emit) -> None:
        super().__init__(target, emit)
        self._echo: dict[str, Any] = {}
        self._open: dict[int | None, int] = {}
        """For each of the stream's indexes, the position of the call that it continues."""

    def read_piece(self, data: bytes | str) -> None:
        if data != "[DONE]" and (choice := self._choice(data)) and choice.delta:
            self._take(choice.delta)

    def read_whole(self, data: bytes | str) -> None:
        choice = self._choice(data)
        if not (choice and choice.message):
            raise msgspec.DecodeError("it holds no message")
        for position, call in enumerate(choice.message.tool_calls or ()):
            call.index = position
        self._take(choice.message)
        self.finished = True

    def echo(self) -> Any:
        if "details" in self._echo:
            self._echo["details"] = [d for d in self._echo["details"] if not _lacks_signature(d)]
        return self._echo

    def _choice(self, data: bytes | str) -> _Choice | None:
        chunk = _decode(data)
        choice = chunk.choices[0] if chunk.choices else None
        if usage := chunk.usage or (choice and choice.usage):
            self._count(usage)
        if error := chunk.error or (choice and choice.error):
            raise provider_error(200, {"error": error})
        if choice and (reason := choice.finish_reason):
            kind = reason.partition(":")[0].lower()
            if kind in _BROKEN:
                raise ModelError("server", f"its answer ended with {reason!r:.80}", retry=True)
            if kind in _FILTERED:
                message = f"its content filter stopped the answer, with {reason!r:.80}"
                raise ModelError("refused", message)
            self.finished = True
            self.truncated |= reason == "length"
        return choice

    def _count(self, usage: _Usage) -> None:
        given = usage.prompt_tokens_details or _Details()
        cached = given.cached_tokens or usage.prompt_cache_hit_tokens or usage.cached_tokens
        read, written = usage.prompt_tokens or 0, usage.completion_tokens or 0
        thought = (usage.completion_tokens_details or _Details()).reasoning_tokens or 0
        # Gemini's thinking is only in the total. So is the cache, where the prompt leaves it out.
        hidden = max(0, (usage.total_tokens or 0) - read - written) if read >= (cached or 1) else 0
        self.usage = Usage(
            input_tokens=read,
            output_tokens=written + hidden,
            cached_tokens=cached or 0,
            cache_write_tokens=given.cache_write_tokens or 0,
            reasoning_tokens=max(thought, hidden),
        )
        if isinstance(usage.cost, int | float):
            self.cost = usage.cost

    def _take(self, delta: _Delta) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._echo["field"] = "reasoning_content" if delta.reasoning_content else "reasoning"
            self.add_reasoning(reasoning)
        if delta.reasoning_details is not None:
            _join_details(self._echo.setdefault("details", []), delta.reasoning_details)
        content = delta.content
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content)
        self.add_text(content or delta.refusal)
        for piece in delta.tool_calls or ():
            self._take_call(piece)

    def _take_call(self, piece: _Call) -> None:
        function, given_id = piece.function or _Function(), str(piece.id or "")
        arguments = as_text(function.arguments)
        position = self._position(piece.index, given_id, function.name, arguments)
        if position is None:
            position = len(self.calls)
            self.calls.append(PartialCall())
        self._open[piece.index] = self._open[None] = position
        call = self.calls[position]
        call.id = call.id or given_id
        call.name = call.name or function.name or ""
        if arguments:
            call.arguments.append(arguments)
        if piece.extra_content:
            self._echo.setdefault("extras", {})[str(position)] = piece.extra_content

    def _position(
        self, index: int | None, given_id: str, name: str | None, arguments: str
    ) -> int | None:
        """The call that a fragment continues, or None if it starts one."""
        position = self._open.get(index)
        if position is None:
            return None
        current = self.calls[position]
        if given_id and current.id and given_id != current.id:
            return next((n for n, call in enumerate(self.calls) if call.id == given_id), None)
        # With no id to tell them apart, a name and an opening brace after whole arguments do.
        if name and not given_id and arguments.startswith("{") and _is_whole(current):
            return None
        return position


def _is_whole(call: PartialCall) -> bool:
    try:
        msgspec.json.decode("".join(call.arguments))
    except msgspec.DecodeError:
        return False
    return True


def _join_details(details: list[dict[str, Any]], pieces: list[dict[str, Any]]) -> None:
    """OpenRouter streams each block of reasoning in fragments, and wants it back whole."""
    for piece in pieces:
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            str(piece.get("type"))
        )
        last = details[-1] if details else {}
        same_block = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if field and same_block and not last.get("signature"):
            text = f"{last.get(field) or ''}{piece.get(field) or ''}"
            last |= {key: value for key, value in piece.items() if value} | {field: text}
        else:
            details.append(piece)


def _lacks_signature(detail: dict[str, Any]) -> bool:
    signs = str(detail.get("format")).startswith(("anthropic", "google"))
    return signs and detail.get("type") == "reasoning.text" and not detail.get("signature")
