"""Answering a Chat Completions request, by forwarding it or by translating it."""

import contextlib
from typing import Any

from msgspec.structs import replace

from soba.gateway.chat.parsing import parse_request
from soba.gateway.chat.rendering import render_reply, wants_usage
from soba.gateway.completion_cost import output_limit
from soba.gateway.forwarding import forward
from soba.gateway.inbound_request import InboundRequest, InvalidRequest
from soba.gateway.model_call import Documents, ModelCall
from soba.gateway.translation import UntranslatableRequest, translate
from soba.models.errors import ProviderError
from soba.models.fallbacks import drop_rejected_option, lacks_responses_route

# Only these are forwarded. Other fields could make a provider spend more than the request was
# matched for, or route it elsewhere.
_FORWARDED_FIELDS = (
    *("messages", "stream", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "stop", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "logprobs", "top_logprobs"),
    *("verbosity", "prompt_cache_key"),
)


async def answer(call: ModelCall, request: InboundRequest) -> Documents:
    """Yield the model's answer as Chat Completions. Raises ModelError."""
    client, settings = call.client, call.client.request_settings
    if settings.wire != "openai":
        try:
            parts = translate(call, parse_request(request.body))
            async with contextlib.aclosing(render_reply(parts, request, call.model_name)) as reply:
                async for document in reply:
                    yield document
            return
        except (InvalidRequest, UntranslatableRequest):
            if not settings.dialect.served_with_responses:
                raise
        except ProviderError as error:
            if not lacks_responses_route(settings, error):
                raise
            client.request_settings = replace(
                client.request_settings, wire="openai", may_lack_responses=False
            )
    async with contextlib.aclosing(_forward_with_limit_field(call, request)) as documents:
        async for document in documents:
            yield document


async def _forward_with_limit_field(call: ModelCall, request: InboundRequest) -> Documents:
    """Forward a request, and again if the model wants its limit as `max_completion_tokens`.

    The app cannot correct that itself when the limit is one that a budget added.
    """
    client, settings = call.client, call.client.request_settings
    try:
        async with contextlib.aclosing(_forward(call, request)) as documents:
            async for document in documents:
                yield document
    except ProviderError as error:
        refused = error.status == 400 and "max_tokens" in request.body
        fallback = drop_rejected_option(settings, error, has_images=False) if refused else None
        if not fallback or fallback[0].dialect.limit_field == settings.dialect.limit_field:
            raise
        client.request_settings = replace(client.request_settings, dialect=fallback[0].dialect)
        async with contextlib.aclosing(_forward(call, request)) as documents:
            async for document in documents:
                yield document


async def _forward(call: ModelCall, request: InboundRequest) -> Documents:
    settings, body = replace(call.client.request_settings, wire="openai"), request.body
    sent = {key: body[key] for key in _FORWARDED_FIELDS if key in body} | {"model": settings.model}
    dialect = settings.dialect
    if dialect.completion_limit or dialect.only_max_tokens:
        newer, older = sent.pop("max_completion_tokens", None), sent.pop("max_tokens", None)
        if limit := newer or older:
            sent[dialect.limit_field] = limit
    if request.stream and dialect.takes_stream_options:
        sent["stream_options"] = {"include_usage": True}
    async with contextlib.aclosing(forward(call, settings, sent, output_limit(request))) as answer:
        async for document, is_whole in answer:
            if is_whole and request.stream:
                document = _as_chunk(document)
            if is_whole or document.get("choices") or wants_usage(request):
                yield document | {"model": call.model_name}, is_whole and not request.stream


def _as_chunk(completion: dict[str, Any]) -> dict[str, Any]:
    choice = completion["choices"][0]
    delta = choice.pop("message")
    for index, call in enumerate(delta.get("tool_calls") or ()):
        call["index"] = index
    return completion | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
