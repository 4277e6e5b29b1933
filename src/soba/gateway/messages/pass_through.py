"""Sending a Messages request to a provider that speaks the same format."""

import contextlib
import re
from typing import Any

from soba.core.errors import ModelError
from soba.gateway.forwarding import forward
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.messages.betas import BETAS_FIELD, allowed_betas
from soba.gateway.messages.events import message_events, new_message
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.provider_state import is_encoded_state
from soba.models.wires.conversions import portable_call_id

_MIN_THINKING_BUDGET = 1024
_VALID_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


async def pass_through(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the provider's own answer, under the name that the app knows the model by."""
    settings, requested = call.client.request_settings, request.body["max_tokens"]
    # The format requires a limit, so clients send one that suits Claude whatever the model.
    max_output = min(requested, call.runtime.info.max_output or requested)
    messages = list(filter(None, map(_for_provider, request.body["messages"])))
    body = dict(request.body)
    body |= {"model": settings.model, "max_tokens": max_output, "messages": messages}
    _fit_thinking_budget(body)
    provider = call.runtime.endpoint.provider
    if provider.cloud and "cache_control" in body:  # Bedrock rejects a marker at the top
        body["messages"] = _with_last_block_marked(messages, body.pop("cache_control"))
    betas = allowed_betas(body.pop(BETAS_FIELD, ()), provider)
    headers = {"anthropic-beta": ",".join(betas)} if betas else None
    async with contextlib.aclosing(forward(call, settings, body, max_output, headers)) as answer:
        async for document, is_whole in answer:
            if is_whole and request.stream:
                for event in message_events(_completed(document, call)):
                    yield event, False
            elif is_whole:
                yield _completed(document, call), True
            elif not request.stream:
                raise ModelError("bad_response", "The model streams unasked. Send `stream: true`.")
            elif document.get("type") == "message_start":
                yield document | {"message": _completed(document.get("message") or {}, call)}, False
            else:
                yield document, False


def _completed(message: dict[str, Any], call: ModelCall) -> dict[str, Any]:
    """Add the fields that clients require, and that compatible servers may leave out."""
    empty = new_message(call.model_name)
    usage = empty["usage"] | message.get("usage", {})
    return empty | message | {"model": call.model_name, "usage": usage}


def _fit_thinking_budget(body: dict[str, Any]) -> None:
    """Keep a thinking budget under the output limit, which may be lower than the app's."""
    limit = body["max_tokens"]
    match body.get("thinking"):
        case {"budget_tokens": int(budget), **thinking} if budget >= limit > _MIN_THINKING_BUDGET:
            lowered = max(limit - _MIN_THINKING_BUDGET, _MIN_THINKING_BUDGET)
            body["thinking"] = thinking | {"budget_tokens": lowered}


def _with_last_block_marked(messages: list[dict[str, Any]], marker: Any) -> list[dict[str, Any]]:
    match messages:
        case [*earlier, {"content": str(text)} as last]:
            blocks = [{"type": "text", "text": text, "cache_control": marker}]
        case [*earlier, {"content": [*blocks, block]} as last]:
            blocks.append(block | {"cache_control": marker})
        case _:
            return messages
    return [*earlier, last | {"content": blocks}]


def _for_provider(message: dict[str, Any]) -> dict[str, Any] | None:
    """Remove what a translated reply left in a message, and return None if nothing remains."""
    if not ((content := message.get("content")) and isinstance(content, list)):
        return message
    blocks = [
        _with_valid_call_id(block)
        for block in content
        if not is_encoded_state(block.get("signature") or block.get("data"))
    ]
    return message | {"content": blocks} if blocks else None


def _with_valid_call_id(block: dict[str, Any]) -> dict[str, Any]:
    field = "id" if block["type"] == "tool_use" else "tool_use_id"
    if isinstance(call_id := block.get(field), str) and not _VALID_CALL_ID.fullmatch(call_id):
        return block | {field: portable_call_id(call_id)}
    return block
