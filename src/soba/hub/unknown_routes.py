"""The answers to a path or a method that the API does not have, which say what it does have."""

import functools
import re
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path

from soba.hub.errors import ApiError
from soba.hub.http import error_response
from soba.hub.routes import OPERATIONS

_MAX_SHOWN_CHARACTERS = 200
_STATELESS = "The hub stores no responses or conversations: send the whole input each time."
_ADVICE_BY_PREFIX = {
    "/v1/responses/": _STATELESS,
    "/v1/conversations/": _STATELESS,
    "/v1/chat/completions/": "The hub stores no completions.",
    "/v1/completions/": "Send `messages` to POST /v1/chat/completions instead.",
}


async def _unknown_path(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if path.startswith("/static/"):
        return await error_response(request, error)
    known = ", ".join(f"{one.method} {one.path.replace(':path', '')}" for one in OPERATIONS)
    sentences = [
        f"There is no route {_shown(request)}.",
        _advice(path),
        f"The routes are: {known}.",
    ]
    message = " ".join(filter(None, sentences))
    return await error_response(request, ApiError(404, "not_found", message))


async def _unknown_method(request: Request, error: Exception) -> Response:
    # The router's own Allow header has the methods of only the first route with this path.
    if not (methods := _methods_at(request.scope["path"])):
        return await error_response(request, error)
    message = f"There is no route {_shown(request)}. Use {' or '.join(methods)}."
    response = await error_response(request, ApiError(405, "method_not_allowed", message))
    response.headers["Allow"] = ", ".join([*methods, "HEAD"] if "GET" in methods else methods)
    return response


def _shown(request: Request) -> str:
    return f"{request.method} {request.scope['path'][:_MAX_SHOWN_CHARACTERS]}"


def _advice(path: str) -> str | None:
    """Say what was probably meant by a path that no route has."""
    if path.startswith("/v1/v1/"):
        return (
            "The path has /v1 twice. This client adds it, as Anthropic's do, "
            "so its base URL is the hub's address alone."
        )
    if not path.startswith("/v1/") and _methods_at(f"/v1{path}"):
        return "The path lacks /v1. This client's base URL is the hub's address followed by /v1."
    if _methods_at(re.sub("/+", "/", path).rstrip("/")):
        return "The path has a slash too many."
    for prefix, advice in _ADVICE_BY_PREFIX.items():
        if f"{path}/".startswith(prefix):
            return advice
    return None


def _methods_at(path: str) -> list[str]:
    """Return the methods of the first of the API's paths that `path` fits."""
    fitting = next((one.path for one in OPERATIONS if _pattern(one.path).match(path)), None)
    return [one.method for one in OPERATIONS if one.path == fitting]


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return compile_path(template.replace("{user}", "{user:path}"))[0]


ROUTING_ERROR_HANDLERS: dict[int, Callable[[Request, Exception], Awaitable[Response]]] = {
    404: _unknown_path,
    405: _unknown_method,
}
"""Starlette's handlers for the errors that its router raises, by status."""
