"""What all of the hub's routes share: keys, bounded bodies, and errors in OpenAI's shape."""

from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from soba.core.hub_protocol import MAX_BODY_BYTES
from soba.gateway.chat_completions import error_body
from soba.hub import accounts
from soba.hub.errors import ApiError
from soba.hub.state import Hub

T = TypeVar("T")


def hub_of(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


def key_of(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


async def caller_of(request: Request, counted: bool = True) -> accounts.Caller:
    return await hub_of(request).db.each_alone(
        lambda db: accounts.admit(db, key_of(request), counted)
    )


async def read(request: Request, most: int = MAX_BODY_BYTES) -> bytearray:
    too_large = ApiError(413, "request_too_large", f"A body may have {most:,} bytes at most.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            raise too_large
    return data


async def body_of(request: Request, kind: type[T], most: int = MAX_BODY_BYTES) -> T:
    try:
        return msgspec.json.decode(await read(request, most), type=kind)
    except (ValueError, RecursionError) as error:
        raise ApiError(
            400, "invalid_request", f"The body is not what this takes: {error}."
        ) from error


def checked(value: Any, kind: Any, what: str) -> Any:
    """A value from a path or a header."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f"{what} is not valid: {error}.") from error


def answer(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def refuse(request: Request, error: Exception) -> Response:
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
    body = error_body(str(error), error.code, error.status)
    body["error"] |= error.more
    if error.wait is not None:
        headers["Retry-After"] = str(error.wait)
    return answer(body, error.status, headers)
