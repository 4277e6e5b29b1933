"""Writing a translated reply as Chat Completions."""

import contextlib
import os
import time
from typing import Any

from soba.core.events import TextDelta
from soba.core.protocols import ModelReply
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import Documents
from soba.gateway.translation import ReplyParts


def wants_usage(request: InboundRequest) -> bool:
    """Whether the app has asked for a last chunk with the usage."""
    return bool((request.body.get("stream_options") or {}).get("include_usage"))


async def render_reply(parts: ReplyParts, request: InboundRequest, model: str) -> Documents:
    """Yield a reply as chunks, or as one completion if the request is not streamed."""
    envelope = {
        "id": f"chatcmpl-{os.urandom(12).hex()}",
        "object": "chat.completion.chunk" if request.stream else "chat.completion",
        "created": int(time.time()),
        "model": model,
    }
    # Clients join the strings of all the deltas, so only the first has the role.
    first = {"role": "assistant"}

    def chunk(delta: dict[str, Any], finish: str | None = None) -> tuple[dict[str, Any], bool]:
        choice = {"index": 0, "delta": first | delta, "finish_reason": finish}
        first.clear()
        return envelope | {"choices": [choice]}, False

    async with contextlib.aclosing(parts):
        async for part in parts:
            if isinstance(part, ModelReply):
                reply = part
            else:
                field = "content" if isinstance(part, TextDelta) else "reasoning_content"
                yield chunk({field: part.text})

    message = reply.message
    finish = "length" if reply.truncated else "tool_calls" if message.calls else "stop"
    calls = [
        {
            "index": n,
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": c.arguments},
        }
        for n, c in enumerate(message.calls)
    ]
    fields: dict[str, Any] = {"tool_calls": calls} if calls else {}
    if request.stream:
        yield chunk(fields, finish)
        if wants_usage(request):
            yield envelope | {"choices": [], "usage": _usage_fields(reply)}, False
        return
    fields |= {"role": "assistant", "content": message.text or None}
    fields |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    choice = {"index": 0, "message": fields, "finish_reason": finish}
    yield envelope | {"choices": [choice], "usage": _usage_fields(reply)}, True


def _usage_fields(reply: ModelReply) -> dict[str, Any] | None:
    if not (usage := reply.usage):
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
