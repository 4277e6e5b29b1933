"""Answering a Chat Completions request, by forwarding it or by translating it."""

import contextlib

from soba.gateway.chat.parsing import parse_request
from soba.gateway.chat.passing_through import pass_through
from soba.gateway.chat.rendering import render_reply
from soba.gateway.inbound_request import InboundRequest, InvalidRequest
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.request import GatewayRequest
from soba.gateway.translation import translate
from soba.gateway.translation.body_fields import unsupported_fields


async def answer(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the model's answer as Chat Completions. Raises InvalidRequest or ModelError."""
    if parsed := _to_translate(call, request):
        documents = render_reply(translate(call, parsed), request, call.model_name)
    else:
        documents = pass_through(call, request)
    async with contextlib.aclosing(documents):
        async for document in documents:
            yield document


def _to_translate(call: ModelCall, request: InboundRequest) -> GatewayRequest | None:
    """Return the parsed request, or None if the provider is to get it as Chat Completions."""
    settings = call.client.request_settings
    if settings.wire == "openai":
        return None
    if not settings.dialect.served_with_responses:
        return parse_request(request.body)
    try:
        parsed = parse_request(request.body)
    except InvalidRequest:
        return None
    return None if unsupported_fields(parsed, settings.wire) else parsed
