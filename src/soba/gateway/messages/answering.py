"""Answering a Messages request, by forwarding it or by translating it."""

import contextlib

from msgspec.structs import replace

from soba.gateway.inbound_request import InboundRequest
from soba.gateway.messages.parsing import parse_request
from soba.gateway.messages.pass_through import pass_through
from soba.gateway.messages.rendering import render_reply
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.translation import translate
from soba.models.errors import ProviderError

_MIN_ROOM = 4096


async def answer(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the model's answer as a message, or as its events. Raises ModelError."""
    wire, info = call.client.request_settings.wire, call.runtime.info
    # The format requires a limit, so clients send one that suits Claude whatever the model.
    limit = min(request.body["max_tokens"], info.max_output or request.body["max_tokens"])
    if wire == "anthropic":
        documents = pass_through(call, request, limit)
    else:
        if not info.assumed:  # some servers refuse an input and a limit that exceed the window
            limit = min(limit, max(info.context_window - request.input_tokens, _MIN_ROOM))
        parsed = parse_request(request.body, takes_prefill=wire == "ollama")
        parts = translate(call, replace(parsed, max_output=limit))
        documents = render_reply(parts, request, call)
    try:
        async with contextlib.aclosing(documents):
            async for document in documents:
                yield document
    except ProviderError as error:
        if error.code == "overflow":  # servers also send it as a 403, a 413 or a 500
            error.status = 400
        raise
