"""Errors in Anthropic's shape."""

from typing import Any

from soba.gateway.inbound_request import InvalidRequest

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# Clients go by these words. At the first, Claude Code compacts, and at the second it lowers its
# output limit.
_TOO_LONG = "prompt is too long"
_LIMIT_TOO_HIGH = "input length and `max_tokens` exceed context limit"


class ThreadUnsupported(InvalidRequest):
    """Refuses to keep a conversation. At this code, Anthropic's tool runner sends all of it."""

    code = "thread_unsupported_request"


def error_body(message: str, code: str, status: int) -> dict[str, Any]:
    """Build an error response body. Its `code` is the one that the hub's other routes give."""
    if code == "context_length_exceeded":
        message = _overflow_message(message)
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    error: dict[str, Any] = {"type": kind, "message": message, "code": code}
    if code == ThreadUnsupported.code:
        error["details"] = {"error_code": code}
    return {"type": "error", "error": error}


def _overflow_message(message: str) -> str:
    for wording in (_TOO_LONG, _LIMIT_TOO_HIGH):
        if wording in message:
            return message[message.index(wording) :]
    return f"{_TOO_LONG}: {message}"
