"""Writing a translated reply as a message, or as its events."""

import contextlib
from collections.abc import Iterator

from msgspec import Struct

from soba.core.accounting import TYPICAL_BYTES_PER_TOKEN
from soba.core.events import ReasoningDelta, TextDelta
from soba.core.messages import AssistantMessage, ToolCall
from soba.core.protocols import ModelReply
from soba.core.usage import Usage
from soba.gateway.inbound_request import InboundRequest, parse_body
from soba.gateway.messages import events
from soba.gateway.messages.checking import count_tokens
from soba.gateway.messages.events import Json
from soba.gateway.messages.request_types import ThinkingConfig
from soba.gateway.messages.signatures import sign
from soba.gateway.messages.stop_sequences import StopSequenceFilter
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.provider_state import encode_state
from soba.gateway.translation import RefusedReply, ReplyParts
from soba.models.wires.conversions import parse_arguments


class _Display(Struct):
    thinking: ThinkingConfig | None = None


class _Blocks:
    """Turns one reply into content blocks, or into their events as its deltas arrive."""

    def __init__(self, thinking: ThinkingConfig | None) -> None:
        # An app that has not asked for thinking takes the first block for the answer.
        self._has_thinking = thinking is not None and thinking.type != "disabled"
        display = thinking.display if thinking else None
        self._shows_thinking = self._has_thinking and display in (None, "summarized")
        self._open: str | None = None
        self._index = -1

    def whole(self, reply: ModelReply) -> list[Json]:
        """Return all the blocks of a reply that is not streamed."""
        message = reply.message
        blocks: list[Json] = []
        if is_signed := bool(self._has_thinking and message.reasoning):
            shown = message.reasoning if self._shows_thinking else ""
            blocks.append({"type": "thinking", "thinking": shown, "signature": self._sign(message)})
        if message.text:
            blocks.append({"type": "text", "text": message.text})
        return blocks + self._call_blocks(reply, is_signed)

    def add(self, delta: TextDelta | ReasoningDelta) -> Iterator[Json]:
        """Yield the events for a delta."""
        if isinstance(delta, TextDelta):
            yield from self._switch_to({"type": "text", "text": ""})
            yield events.block_delta(self._index, "text_delta", text=delta.text)
        elif self._has_thinking:
            yield from self._switch_to({"type": "thinking", "thinking": "", "signature": ""})
            shown = delta.text if self._shows_thinking else ""
            yield events.block_delta(self._index, "thinking_delta", thinking=shown)

    def finish(self, reply: ModelReply) -> Iterator[Json]:
        """Yield the events of all that the deltas have left out."""
        is_signed = self._open == "thinking"
        yield from self._close(self._sign(reply.message))
        for index, block in enumerate(self._call_blocks(reply, is_signed), self._index + 1):
            yield from events.block_events(index, block)

    def _sign(self, message: AssistantMessage) -> str:
        return sign(message, with_reasoning=not self._shows_thinking)

    def _switch_to(self, block: Json) -> Iterator[Json]:
        if self._open != block["type"]:
            yield from self._close(encode_state(None))  # the state is known only at the end
            self._open, self._index = block["type"], self._index + 1
            yield events.block_start(self._index, block)

    def _close(self, signature: str) -> Iterator[Json]:
        if self._open == "thinking":
            yield events.block_delta(self._index, "signature_delta", signature=signature)
        if self._open:
            yield events.block_stop(self._index)

    def _call_blocks(self, reply: ModelReply, is_signed: bool) -> list[Json]:
        """The calls, after the model's state if no thinking block has carried that.

        A model needs its state only to go on after a call. A reply with no call gets no block for
        it, as clients take the last block for the answer.
        """
        if reply.truncated or not reply.message.calls:
            return []
        blocks = list(map(_tool_use, reply.message.calls))
        if reply.message.echo and not is_signed:
            return [{"type": "redacted_thinking", "data": self._sign(reply.message)}, *blocks]
        return blocks


async def render_reply(
    parts: ReplyParts, stops: StopSequenceFilter, request: InboundRequest, call: ModelCall
) -> Documents:
    """Yield a reply as events, or as one message if the request is not streamed."""
    message = events.new_message(call.model_name)
    blocks = _Blocks(parse_body(request.body, _Display).thinking)
    start = [{"type": "message_start", "message": message}]
    try:
        async with contextlib.aclosing(stops.apply(parts)) as kept:
            async for part in kept:
                if isinstance(part, ModelReply):
                    reply = part
                    continue
                for event in (*start, *blocks.add(part)):
                    yield event, False
                start = []
        reason = "tool_use" if reply.message.calls else "end_turn"
        reason = "max_tokens" if reply.truncated else reason
    except RefusedReply as refusal:
        reply, reason = refusal.reply, "refusal"
    usage = reply.usage or _unreported_usage(request, call)
    message = message | {"stop_reason": reason, "usage": _usage_fields(usage)}
    if stops.found:
        message |= {"stop_reason": "stop_sequence", "stop_sequence": stops.found}
    if not request.stream:
        yield message | {"content": blocks.whole(reply)}, True
        return
    for event in (*start, *blocks.finish(reply), *events.end_events(message)):
        yield event, False


def _tool_use(call: ToolCall) -> Json:
    # `input` must be an object, and an empty one could pass for a call with no arguments.
    arguments = parse_arguments(call)
    given = {"INVALID_JSON": call.arguments} if arguments is None else arguments
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": given}


def _unreported_usage(request: InboundRequest, call: ModelCall) -> Usage:
    """Estimate the usage, as the format has no way to say that it is unknown."""
    reader = call.used.reader
    output = reader.estimated_output_tokens(TYPICAL_BYTES_PER_TOKEN) if reader else 0
    return Usage(count_tokens(request.body), output)


def _usage_fields(usage: Usage) -> Json:
    cached = usage.cached_tokens + usage.cache_write_tokens
    fields: Json = {
        "input_tokens": max(usage.input_tokens - cached, 0),
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    if usage.reasoning_tokens:
        fields["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return fields
