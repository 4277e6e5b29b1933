"""The chunks that end a completion with an error.

Between a worker and a hub, an error has OpenAI's shape whatever the request's format. The hub
rewrites it for the app.
"""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.core.budget import BudgetReserved, BudgetSpent
from soba.core.hub_protocol import CompletionChunk


class _Detail(Struct):
    message: str
    code: str


class _Error(Struct):
    error: _Detail


def error_body(message: str, code: str, status: int) -> dict[str, Any]:
    """Build an error response body in OpenAI's format."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_chunk(completion_id: str, message: str, code: str, status: int) -> CompletionChunk:
    """Build the last chunk of a completion that failed."""
    body = msgspec.json.encode(error_body(message, code, status))
    return CompletionChunk(completion_id, [msgspec.Raw(body)], status, last=True)


def busy_chunk(completion_id: str, reason: str) -> CompletionChunk:
    """Build the refusal of a machine with no free slot. A 429 never moves to another runtime."""
    refusal = error_chunk(completion_id, f"The machine is busy. {reason}", "busy", 429)
    return replace(refusal, retry_after=1)


def budget_chunk(completion_id: str, error: BudgetSpent) -> CompletionChunk:
    """Build a budget's refusal. It is a 503, on which a hub of any release tries the next match."""
    refusal = error_chunk(completion_id, str(error), error.code, 503)
    return replace(refusal, retry_after=1 if isinstance(error, BudgetReserved) else None)


def read_error(chunk: CompletionChunk) -> tuple[str, str]:
    """Return the message and the code of an error chunk, which a machine may have malformed."""
    try:
        detail = msgspec.json.decode(b"".join(chunk.data), type=_Error).error
    except (ValueError, RecursionError):
        return "The machine sent an error that cannot be read.", "bad_response"
    return detail.message, detail.code
