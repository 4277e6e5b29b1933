"""Answering a Responses request, by forwarding it or by translating it."""

import contextlib

from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.gateway.completion_cost import output_limit
from soba.gateway.forwarding import forward
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.responses.events import FINAL_EVENTS, Item, opening_events, whole_response_events
from soba.gateway.responses.forwarded_body import forwarded_body
from soba.gateway.responses.item_references import INCLUDE_ITEMS_IN_IDS, with_items_in_ids
from soba.gateway.responses.parsing import parse_request
from soba.gateway.responses.rendering import new_response, render_stream, render_whole
from soba.gateway.responses.tools import FunctionTable
from soba.gateway.translation import translate
from soba.models.errors import ProviderError
from soba.models.fallbacks import drop_rejected_option, lacks_responses_route
from soba.models.request_settings import RequestSettings


async def answer(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the model's answer as a response or its events. Raises ModelError."""
    documents, has_begun = _forward_or_translate(call, request), False
    if INCLUDE_ITEMS_IN_IDS in (request.body.get("include") or ()):
        documents = with_items_in_ids(documents)
    try:
        async with contextlib.aclosing(documents):
            async for document in documents:
                has_begun = True
                yield document
    except ModelError as error:
        # Codex recognises an overflow only inside a stream, which is where OpenAI reports it.
        if error.code == "overflow" and request.stream and not has_begun:
            for event in opening_events(new_response(request.body, call.model_name)):
                yield event, False
        raise


async def _forward_or_translate(call: ModelCall, request: InboundRequest) -> Documents:
    client, settings, has_begun = call.client, call.client.request_settings, False
    while settings.wire == "openai-responses":
        try:
            async with contextlib.aclosing(_forward(call, request, settings)) as documents:
                async for document in documents:
                    has_begun = True
                    yield document
            return
        except ProviderError as error:
            if has_begun or call.used.has_begun():
                raise
            if lacks_responses_route(settings, error):
                client.request_settings = settings = replace(
                    client.request_settings, wire="openai", may_lack_responses=False
                )
            elif _refuses_encrypted_reasoning(settings, error):
                # For this request only: the fault may be in what this app has sent.
                settings = replace(settings, send_provider_state=False)
            else:
                raise
    functions = FunctionTable(request.body)
    parts = translate(call, parse_request(request.body, functions))
    render = render_stream if request.stream else render_whole
    response = new_response(request.body, call.model_name)
    async with contextlib.aclosing(render(parts, response, functions)) as documents:
        async for document in documents:
            yield document


def _refuses_encrypted_reasoning(settings: RequestSettings, error: ProviderError) -> bool:
    """Whether the model has none, or cannot read what another provider has encrypted."""
    if error.status != 400 or not settings.send_provider_state:
        return False
    fallback = drop_rejected_option(settings, error, has_images=False)
    return bool(fallback and not fallback[0].send_provider_state)


async def _forward(
    call: ModelCall, request: InboundRequest, settings: RequestSettings
) -> Documents:
    sent = forwarded_body(request.body, settings)
    done: list[Item] = []
    async with contextlib.aclosing(forward(call, settings, sent, output_limit(request))) as answer:
        async for document, is_whole in answer:
            response = document if is_whole else document.get("response")
            if isinstance(response, dict):
                response["model"] = call.model_name
            if is_whole and request.stream:
                for event in whole_response_events(document):
                    yield event, False
                continue
            if document.get("type") == "response.output_item.done" and document.get("item"):
                done.append(document["item"])
            if response and document.get("type") in FINAL_EVENTS:
                response["output"] = response.get("output") or done  # some gateways omit it
                if not request.stream:
                    document, is_whole = response, True
            if is_whole or request.stream:
                yield document, is_whole
