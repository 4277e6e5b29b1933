"""Errors in Anthropic's shape."""

from typing import Any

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


def error_body(message: str, code: str, status: int) -> dict[str, Any]:
    """Build an error response body. Its `code` is the one that the hub's other routes give."""
    if code == "context_length_exceeded":
        message = _overflow_message(message)
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


def _overflow_message(message: str) -> str:
    for wording in (_TOO_LONG, _LIMIT_TOO_HIGH):
        if wording in message:
            return message[message.index(wording) :]
    return f"{_TOO_LONG}: {message}"
