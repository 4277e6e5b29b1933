"""Request parsing, authentication and JSON responses, shared by the hub's routes."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from soba.core.hub_protocol import MAX_BODY_BYTES
from soba.core.json_values import MAX_JSON_VALUES, JsonValueCounter
from soba.gateway.api_format import load_format
from soba.hub import accounts
from soba.hub.ending_causes import Ending
from soba.hub.ending_classification import ending_of_refusal
from soba.hub.errors import ApiError
from soba.hub.state import Hub

T = TypeVar("T")

_BODY_SECONDS = 300
_MODEL_ROUTES = (
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    "/v1/models",
)


def get_hub(request: Request) -> Hub:
    """Return the hub that is serving a request."""
    hub: Hub = request.app.state.hub
    return hub


def bearer_token(request: Request) -> str:
    """Return the token in the Authorization header, or an empty string."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def api_key(request: Request) -> str:
    """Return the bearer token or, on a route to the models, the key in `x-api-key`.

    Anthropic's clients send both if their environment holds another credential, such as a key of
    Anthropic's own. Then the one that looks like a hub's counts, and the bearer token if both do.
    """
    token = bearer_token(request)
    if token.startswith(accounts.KEY_PREFIX) or not request.scope["path"].startswith(_MODEL_ROUTES):
        return token
    return request.headers.get("x-api-key", "").strip() or token


async def authenticate_request(request: Request, rate_limited: bool = True) -> accounts.ApiCaller:
    """Check a request's API key and its app's rate limit, and return the caller."""
    hub = get_hub(request)
    try:
        caller = await hub.db.run_autocommit(
            lambda db: accounts.authenticate(db, api_key(request), rate_limited)
        )
    except accounts.CallerRefused as error:
        hub.health.count_ending(error.app_id, ending_of_refusal(error))
        raise
    request.state.app_id = caller.app_id
    return caller


def count_refusal(request: Request, error: Exception) -> None:
    """Count a run or a completion that `error` ended before it began, if its app is known."""
    if app_id := getattr(request.state, "app_id", None):
        if isinstance(error, ApiError):
            ending = ending_of_refusal(error)
        else:
            ending = Ending("cancelled" if isinstance(error, ClientDisconnect) else "internal")
        get_hub(request).health.count_ending(app_id, ending)


async def read_body(
    request: Request,
    max_bytes: int = MAX_BODY_BYTES,
    check_chunk: Callable[[bytes], None] = lambda chunk: None,
) -> bytearray:
    """Read a request's body, failing with 413 if it exceeds `max_bytes`, or 408 if it is slow."""
    too_large = ApiError(413, "request_too_large", f"A body may have {max_bytes:,} bytes at most.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
                check_chunk(chunk)
    except TimeoutError:
        message = f"A body must arrive within {_BODY_SECONDS} seconds."
        raise ApiError(408, "request_timeout", message) from None
    return data


async def read_json(request: Request, kind: type[T], max_bytes: int = MAX_BODY_BYTES) -> T:
    """Decode a request's JSON body as `kind`, failing with 400 if it is invalid.

    A body with too many values fails with 413 as they arrive, before any is decoded.
    """
    counter = JsonValueCounter(MAX_JSON_VALUES)

    def count_values(chunk: bytes) -> None:
        if not counter.feed(chunk):
            message = f"A body may hold {MAX_JSON_VALUES:,} JSON values at most."
            raise ApiError(413, "request_too_large", message)

    try:
        return msgspec.json.decode(await read_body(request, max_bytes, count_values), type=kind)
    except (ValueError, RecursionError) as error:
        raise ApiError(
            400, "invalid_request", f"The body is not what this takes: {error}."
        ) from error


def validate(value: Any, kind: Any, what: str) -> Any:
    """Convert a value from a request to `kind`, failing with a 400 that names it as `what`."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f"{what} is not valid: {error}.") from error


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Encode a struct or plain value as a JSON response."""
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    """Convert any exception to a JSON error in the client's format. A fault's text is hidden."""
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        error = ApiError(
            error.status_code, error.detail.lower().replace(" ", "_"), f"{error.detail}."
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "invalid_request", "The request was cut short.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "internal", "The hub has a fault. Its log says where.")
    api = load_format("messages" if _expects_anthropic_errors(request) else "chat")
    body = api.error_body(str(error), error.code, error.status)
    body["error"] |= error.extra
    if error.should_retry is not None:
        headers["X-Should-Retry"] = str(error.should_retry).lower()
    if error.retry_after is not None:
        headers["Retry-After"] = str(error.retry_after)
    return json_response(body, error.status, headers)


def _expects_anthropic_errors(request: Request) -> bool:
    path = request.scope["path"]
    if path == "/v1/messages" or path.startswith("/v1/messages/"):
        return True
    is_openai_route = path.startswith(_MODEL_ROUTES) and not path.startswith("/v1/models")
    return "anthropic-version" in request.headers and not is_openai_route
