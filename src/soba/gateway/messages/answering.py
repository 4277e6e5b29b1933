"""Answering a Messages request, by forwarding it or by translating it."""

import contextlib

from msgspec.structs import replace

from soba.gateway.inbound_request import InboundRequest
from soba.gateway.messages.parsing import parse_request
from soba.gateway.messages.pass_through import pass_through
from soba.gateway.messages.rendering import render_reply
from soba.gateway.messages.stop_sequences import StopSequenceFilter
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.translation import translate
from soba.models.errors import ProviderError


async def answer(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the model's answer as a message, or as its events. Raises ModelError."""
    if call.client.request_settings.wire == "anthropic":
        documents = pass_through(call, request)
    else:
        documents = _translated(call, request)
    try:
        async with contextlib.aclosing(documents):
            async for document in documents:
                yield document
    except ProviderError as error:
        if error.code == "overflow":  # servers also send it as a 403, a 413 or a 500
            error.status = 400
        raise


def _translated(call: ModelCall, request: InboundRequest) -> Documents:
    parsed = parse_request(request.body)
    sampling = dict(parsed.sampling)
    # Claude Code's permission checks send a stop sequence, which this wire would refuse.
    lacks_stop = call.client.request_settings.wire == "openai-responses"
    stops = StopSequenceFilter(sampling.pop("stop", ()) if lacks_stop else ())
    return render_reply(translate(call, replace(parsed, sampling=sampling)), stops, request, call)
