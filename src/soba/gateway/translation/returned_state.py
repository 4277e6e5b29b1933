"""Checking the provider state that an app sends back, which it may have written itself.

A wire copies that state into its request. So it is rebuilt here from the few fields that the
wire's own reader produces, and made to agree with the text and the calls of its message.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.config.settings import WireName
from soba.core.messages import AssistantMessage, Message, OpaqueProviderState
from soba.models.request_settings import RequestSettings

_Item = dict[str, Any]
_CALL_TYPES = ("tool_use", "function_call")


def with_checked_state(message: Message, settings: RequestSettings) -> Message:
    """Return a message with only such state as is safe to send to this model."""
    if not isinstance(message, AssistantMessage):
        return message
    state, data = message.echo, None
    if state and state.source == settings.state_source:
        try:
            data = _CHECKS[settings.wire](state.data, message)
        except (msgspec.ValidationError, RecursionError):
            data = None
    elif not state and message.reasoning:
        # A format with no opaque field gives back plain reasoning, which these models read.
        state = OpaqueProviderState(settings.state_source, None)
        if settings.wire == "ollama":
            data = True
        elif settings.wire == "openai" and settings.dialect.always_echo_reasoning:
            data = {"field": "reasoning_content"}
    echo = replace(state, data=data) if state and data else None
    return replace(message, echo=echo, compacts=False)


def state_for_calls(state: OpaqueProviderState, kept: Sequence[int]) -> OpaqueProviderState:
    """Return a reply's state as it would be with only the calls at the `kept` positions."""
    data = state.data
    if isinstance(data, list):
        calls = [index for index, item in enumerate(data) if item["type"] in _CALL_TYPES]
        dropped = set(calls) - {calls[position] for position in kept}
        data = _without_trailing_reasoning([v for n, v in enumerate(data) if n not in dropped])
    elif isinstance(data, dict) and (extras := data.get("extras")):
        moved = {str(new): extras[str(old)] for new, old in enumerate(kept) if str(old) in extras}
        data = data | {"extras": moved}
    return replace(state, data=data)


class _Thinking(Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str


class _RedactedThinking(Struct, tag_field="type", tag="redacted_thinking"):
    data: str


class _Text(Struct, tag_field="type", tag="text"):
    text: str


class _ToolUse(Struct, tag_field="type", tag="tool_use"):
    pass


def _anthropic_blocks(data: Any, message: AssistantMessage) -> list[_Item]:
    blocks = msgspec.convert(data, list[_Thinking | _RedactedThinking | _Text | _ToolUse])
    thoughts = [block for block in blocks if isinstance(block, _Thinking | _RedactedThinking)]
    texts = [block.text for block in blocks if isinstance(block, _Text)]
    if not _agrees(message, texts, blocks.count(_ToolUse())):
        text = [_Text(message.text)] if message.text.strip() else []
        blocks = [*thoughts, *text, *(_ToolUse() for _ in message.calls)]
    return list(msgspec.to_builtins(blocks)) if thoughts else []


class _ReasoningPart(Struct):
    type: Literal["summary_text", "reasoning_text"]
    text: str


class _Reasoning(Struct, tag_field="type", tag="reasoning", omit_defaults=True):
    summary: list[_ReasoningPart]
    id: str | None = None
    encrypted_content: str | None = None
    content: list[_ReasoningPart] | None = None


class _MessagePart(Struct):
    text: str = ""
    refusal: str = ""


class _Message(Struct, tag_field="type", tag="message"):
    content: list[_MessagePart]
    id: str | None = None
    phase: Literal["commentary", "final_answer"] | None = None

    @property
    def text(self) -> str:
        return "".join(part.text or part.refusal for part in self.content)


class _FunctionCall(Struct, tag_field="type", tag="function_call"):
    id: str | None = None


def _responses_items(data: Any, message: AssistantMessage) -> list[_Item]:
    items = msgspec.convert(data, list[_Reasoning | _Message | _FunctionCall])
    thoughts = [item for item in items if isinstance(item, _Reasoning)]
    texts = [item.text for item in items if isinstance(item, _Message) and item.text.strip()]
    calls = sum(isinstance(item, _FunctionCall) for item in items)
    # Reasoning is bound to the items that followed it. With no content, it is a mere reference.
    is_whole = all(item.encrypted_content or item.content for item in thoughts)
    if not (is_whole and _agrees(message, texts, calls)):
        return []
    is_sealed = bool(thoughts) and all(item.encrypted_content for item in thoughts)
    return _without_trailing_reasoning([_responses_item(item, is_sealed) for item in items])


def _responses_item(item: _Reasoning | _Message | _FunctionCall, is_sealed: bool) -> _Item:
    """Only encrypted reasoning needs the provider's ids, which could name a stored item."""
    if isinstance(item, _Reasoning):
        if not is_sealed:
            digest = hashlib.sha256(msgspec.json.encode(item)).hexdigest()[:32]
            item = replace(item, id=f"rs_{digest}")
        return dict(msgspec.to_builtins(item))
    own_id = {"id": item.id, "status": "completed"} if is_sealed and item.id else {}
    if isinstance(item, _FunctionCall):
        return {"type": "function_call", **own_id}
    parts = [{"type": "output_text", "text": item.text, "annotations": []}]
    fields = {"type": "message", "role": "assistant", "content": parts if own_id else item.text}
    return fields | own_id | ({"phase": item.phase} if item.phase else {})


class _ReasoningDetail(Struct, omit_defaults=True):
    type: Literal["reasoning.text", "reasoning.summary", "reasoning.encrypted"]
    text: str | None = None
    summary: str | None = None
    data: str | None = None
    signature: str | None = None
    id: str | None = None
    format: str | None = None
    index: int | None = None


class _Signature(Struct, omit_defaults=True):
    signature: str | None = None
    thought_signature: str | None = None


class _CallExtra(Struct):
    google: _Signature


class _ChatState(Struct, omit_defaults=True):
    field: Literal["reasoning_content", "reasoning"] | None = None
    details: list[_ReasoningDetail] | None = None
    think_block: str = ""
    thinking_part: _Signature | None = None
    extras: dict[str, _CallExtra] = {}
    own_ids: bool = False


def _chat_state(data: Any, message: AssistantMessage) -> Any:
    return msgspec.to_builtins(msgspec.convert(data, _ChatState))


class _OllamaState(Struct):
    think_block: str


def _ollama_state(data: Any, message: AssistantMessage) -> Any:
    return data is True or msgspec.to_builtins(msgspec.convert(data, _OllamaState))


_CHECKS: dict[WireName, Callable[[Any, AssistantMessage], Any]] = {
    "anthropic": _anthropic_blocks,
    "openai-responses": _responses_items,
    "openai": _chat_state,
    "ollama": _ollama_state,
}


def _agrees(message: AssistantMessage, texts: list[str], calls: int) -> bool:
    """Whether state with these texts and calls says what its message does, white space aside."""
    is_same_text = "".join("".join(texts).split()) == "".join(message.text.split())
    return is_same_text and all(map(str.strip, texts)) and calls == len(message.calls)


def _without_trailing_reasoning(items: list[_Item]) -> list[_Item]:
    """The Responses API refuses reasoning that leads to nothing."""
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    return items
