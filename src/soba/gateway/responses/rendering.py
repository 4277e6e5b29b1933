"""Writing a translated reply as a response, or as its stream of events."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from soba.core.events import TextDelta
from soba.core.protocols import ModelReply
from soba.gateway.model_call import Documents
from soba.gateway.provider_state import encode_state
from soba.gateway.responses.events import (
    Item,
    ItemEvents,
    final_event,
    new_id,
    opening_events,
    whole_item_events,
)
from soba.gateway.responses.tools import FunctionTable
from soba.gateway.translation import RefusedReply, ReplyParts

_OUTPUT_LIMIT, _FILTERED = "max_output_tokens", "content_filter"
_REPEATED_FIELDS = (
    *("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text"),
    *("tools", "top_p", "user"),
)


def new_response(body: dict[str, Any], model: str) -> Item:
    """Return a response with no output yet, which repeats the request's settings."""
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "error": None,
        "store": False,
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        **{field: body.get(field) for field in _REPEATED_FIELDS},
    }


async def render_whole(parts: ReplyParts, response: Item, functions: FunctionTable) -> Documents:
    """Yield a reply as one response."""
    try:
        async with contextlib.aclosing(parts):
            (reply,) = [part async for part in parts if isinstance(part, ModelReply)]
        reason = _OUTPUT_LIMIT
    except RefusedReply as refusal:
        reply, reason = replace(refusal.reply, truncated=True), _FILTERED
    message, calls, output = reply.message, _call_items(reply, functions), []
    if (state := _state_field(reply)) or message.reasoning:
        output.append(_reasoning_item(message.reasoning) | state)
    if message.text or not (calls or reply.truncated):
        output.append(_message_item(message.text) | {"status": _status(reply)})
    yield _finished(response, reply, output + calls, reason), True


async def render_stream(parts: ReplyParts, response: Item, functions: FunctionTable) -> Documents:
    """Yield a reply as events, in which each item ends before the next begins."""
    stream, opening = _OutputStream(), opening_events(response)
    try:
        async with contextlib.aclosing(parts):
            async for part in parts:
                if isinstance(part, ModelReply):
                    reply, reason = part, _OUTPUT_LIMIT
                    continue
                kind = "message" if isinstance(part, TextDelta) else "reasoning"
                for event in [*opening, *stream.add_text(kind, part.text)]:
                    yield event, False
                opening = []
    except RefusedReply as refusal:
        reply, reason = replace(refusal.reply, truncated=True), _FILTERED
    for event in [*opening, *stream.finish(reply, _call_items(reply, functions))]:
        yield event, False
    yield final_event(_finished(response, reply, stream.output, reason)), False


class _OutputStream:
    """A reply's output items so far, of which the last may still be open."""

    def __init__(self) -> None:
        self.output: list[Item] = []
        self._open: ItemEvents | None = None
        self._part: Item = {}
        self._pieces: list[str] = []

    def add_text(self, kind: str, text: str) -> Iterator[Item]:
        if not (self._open and self._open.item["type"] == kind):
            yield from self._close()
            item = _message_item("") if kind == "message" else _reasoning_item("")
            if kind == "reasoning":
                item["summary"] = [_summary_part("")]
            self._open = ItemEvents(item, len(self.output))
            (self._part,), self._pieces = item.get("content") or item["summary"], []
            self.output.append(item)
            yield self._open.added()
            yield self._open.part_added(self._part)
        self._pieces.append(text)
        yield self._open.part_delta(self._part, text)

    def finish(self, reply: ModelReply, calls: list[Item]) -> Iterator[Item]:
        """End the open item, and add what only the whole reply holds."""
        state, rest = _state_field(reply), list(calls)
        last = self.output[-1] if self.output else {}
        thoughts = [item for item in self.output if item["type"] == "reasoning"]
        if last.get("type") == "message":
            last["status"] = _status(reply)
        # The signed state comes only now, when the reasoning's item may have ended. A client that
        # keeps the items as they end needs it to continue after a call, so it then gets an item.
        if state and calls and last.get("type") != "reasoning":
            rest.insert(0, _reasoning_item("") | state)
        elif thoughts:
            thoughts[-1] |= state
        if not (calls or reply.truncated or reply.message.text):
            rest.append(_message_item(""))
        yield from self._close()
        for item in rest:
            yield from whole_item_events(item, len(self.output))
            self.output.append(item)

    def _close(self) -> Iterator[Item]:
        if events := self._open:
            self._open, self._part["text"] = None, "".join(self._pieces)
            yield from events.part_done(self._part)
            yield events.done()


def _message_item(text: str) -> Item:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    fields = {"role": "assistant", "status": "completed", "content": [part]}
    return {"type": "message", "id": new_id("msg"), **fields}


def _reasoning_item(text: str) -> Item:
    summary = [_summary_part(text)] if text else []
    return {"type": "reasoning", "id": new_id("rs"), "summary": summary}


def _summary_part(text: str) -> Item:
    return {"type": "summary_text", "text": text}


def _state_field(reply: ModelReply) -> Item:
    # Given whatever `include` says, as a client that expects storage does not ask for it.
    state = reply.message.echo
    is_needed = state and (state.data or state.restarts)
    return {"encrypted_content": encode_state(state)} if is_needed else {}


def _call_items(reply: ModelReply, functions: FunctionTable) -> list[Item]:
    # Clients run a call whatever its status, so one that may have been cut off is left out.
    return [] if reply.truncated else [functions.call_item(call) for call in reply.message.calls]


def _status(reply: ModelReply) -> str:
    return "incomplete" if reply.truncated else "completed"


def _finished(response: Item, reply: ModelReply, output: list[Item], reason: str) -> Item:
    """`reason` is given only if the reply is incomplete."""
    return response | {
        "status": _status(reply),
        "incomplete_details": {"reason": reason} if reply.truncated else None,
        "output": output,
        "usage": _usage_fields(reply),
    }


def _usage_fields(reply: ModelReply) -> Item | None:
    if not (usage := reply.usage):
        return None
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
