"""The routes that answer with a model, which are stateless and store no content.

The handlers' docstrings are published in the OpenAPI document.
"""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import ApiFormatName
from soba.gateway.api_format import load_format
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.messages.checking import count_tokens
from soba.hub.completion_attempt import CompletionAttempt
from soba.hub.completion_response import overflow_as_stream, serve_by_first_able
from soba.hub.completion_routing import find_choices, user_and_cost_classes
from soba.hub.errors import ApiError
from soba.hub.http import authenticate_request, count_refusal, get_hub, json_response, read_json


async def chat_completions(request: Request) -> Response:
    """One completion, by a model runtime on the user's machine or on the hub."""
    return await _serve(request, "chat")


async def create_response(request: Request) -> Response:
    """One response in OpenAI's Responses format. Nothing is stored, so send the whole input."""
    return await _serve(request, "responses")


async def create_message(request: Request) -> Response:
    """One message in Anthropic's Messages format."""
    return await _serve(request, "messages")


async def count_message_tokens(request: Request) -> Response:
    """An estimate of a Messages request's input tokens. No model is asked, so it costs nothing."""
    await authenticate_request(request)
    body = await read_json(request, dict[str, Any])
    try:
        return json_response({"input_tokens": count_tokens(body)})
    except InvalidRequest as error:
        raise ApiError(400, error.code, str(error)) from error


async def create_embeddings(request: Request) -> Response:
    """Embeddings by the named model, and never by another."""
    return await _serve(request, "embeddings")


async def _serve(request: Request, format_name: ApiFormatName) -> Response:
    hub, caller = get_hub(request), await authenticate_request(request)
    if hub.refusing_work:
        raise ApiError(503, "draining", "This replica is stopping.", retry_after=1)
    api, body = load_format(format_name), await read_json(request, dict[str, Any])
    if api.with_headers:
        body = api.with_headers(body, request.headers)
    try:
        inbound = api.check_request(body)
    except InvalidRequest as error:
        raise ApiError(400, error.code, str(error)) from error
    user, accept = user_and_cost_classes(request, inbound.user)
    try:
        choices = await find_choices(hub, caller.app_id, user, accept, inbound)
    except ApiError as error:
        if response := overflow_as_stream(inbound, str(error), error.code):
            count_refusal(request, error)
            return response
        raise
    attempts = [CompletionAttempt(hub, caller, user, choice, inbound) for choice in choices]
    return await serve_by_first_able(request, inbound, attempts)
