"""Writing a translated reply as Chat Completions."""

import contextlib
import os
import time
from typing import Any

from soba.core.events import TextDelta
from soba.core.messages import AssistantMessage
from soba.core.protocols import ModelReply
from soba.core.usage import Usage
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import Documents
from soba.gateway.provider_state import encode_state
from soba.gateway.translation import RefusedReply, ReplyParts


def wants_usage(request: InboundRequest) -> bool:
    """Whether the app has asked for a last chunk with the usage."""
    return bool((request.body.get("stream_options") or {}).get("include_usage"))


def new_envelope(request: InboundRequest, model: str) -> dict[str, Any]:
    """Return the fields that every document of one answer has. Clients insist on them."""
    return {
        "id": f"chatcmpl-{os.urandom(12).hex()}",
        "object": "chat.completion.chunk" if request.stream else "chat.completion",
        "created": int(time.time()),
        "model": model,
    }


async def render_reply(parts: ReplyParts, request: InboundRequest, model: str) -> Documents:
    """Yield a reply as chunks, or as one completion if the request is not streamed."""
    envelope = new_envelope(request, model)
    # Clients join the strings of all the deltas, so only the first has the role.
    first = {"role": "assistant"}

    def chunk(delta: dict[str, Any], finish: str | None = None) -> tuple[dict[str, Any], bool]:
        choice = {"index": 0, "delta": first | delta, "finish_reason": finish}
        first.clear()
        return envelope | {"choices": [choice]}, False

    try:
        async with contextlib.aclosing(parts):
            async for part in parts:
                if isinstance(part, ModelReply):
                    reply = part
                else:
                    field = "content" if isinstance(part, TextDelta) else "reasoning_content"
                    yield chunk({field: part.text})
        finish = "length" if reply.truncated else "tool_calls" if reply.message.calls else "stop"
    except RefusedReply as refusal:
        reply, finish = refusal.reply, "content_filter"

    message, usage = reply.message, reply.usage and usage_fields(reply.usage)
    fields = _calls_and_state(message, request.stream)
    if request.stream:
        yield chunk(fields, finish)
        if wants_usage(request):
            yield envelope | {"choices": [], "usage": usage}, False
        return
    fields |= {"role": "assistant", "content": message.text or (None if message.calls else "")}
    fields |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    choice = {"index": 0, "message": fields, "finish_reason": finish}
    yield envelope | {"choices": [choice], "usage": usage}, True


def _calls_and_state(message: AssistantMessage, is_delta: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for index, call in enumerate(message.calls):
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        fields.setdefault("tool_calls", []).append({"index": index, **entry} if is_delta else entry)
    if message.echo and _has_signed_reasoning(message.echo.data):
        # This is OpenRouter's field, which clients that keep signed reasoning send back.
        detail = {"type": "reasoning.encrypted", "data": encode_state(message.echo), "index": 0}
        fields["reasoning_details"] = [detail]
    return fields


def _has_signed_reasoning(state: Any) -> bool:
    kinds = ("thinking", "redacted_thinking", "reasoning")
    return isinstance(state, list) and any(item["type"] in kinds for item in state)


def usage_fields(usage: Usage) -> dict[str, Any]:
    """Write token counts as a completion's `usage`."""
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
