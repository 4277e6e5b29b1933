"""Mapping Claude Code's failures to Soba's error codes and messages."""

import contextlib
from datetime import datetime

from soba.core.errors import ModelError
from soba.runtimes.agents.claude_code.control_protocol import DISPLAY_NAME, Json

SIGN_IN_COMMAND = "claude auth login"

_KEY_SOURCES_OVERRIDING_SIGN_IN = ("ANTHROPIC_API_KEY", "apiKeyHelper")
_ERROR_CODES = {"rate_limit": "rate_limit", "billing_error": "quota", "server_error": "server"}


def to_model_error(
    result: Json, error_kind: str | None, rate_limit: Json, key_source: str | None
) -> ModelError:
    """Convert a failed `result` message to a ModelError.

    `error_kind` is the `error` of the last `assistant` event, and `rate_limit` is the last reported
    state of the plan's limit.
    """
    detail = result.get("result") or " ".join(map(str, result.get("errors") or ())) or "It failed."
    if detail.startswith("No conversation found"):
        return ModelError("no_thread", detail)
    if error_kind == "authentication_failed" and key_source in _KEY_SOURCES_OVERRIDING_SIGN_IN:
        return ModelError(
            "auth", f"{DISPLAY_NAME}'s key was refused. Check the key from {key_source}."
        )
    if error_kind == "authentication_failed":
        return ModelError(
            "auth", f"{DISPLAY_NAME} is signed out, or its key was refused. Run: {SIGN_IN_COMMAND}"
        )
    if error_kind == "rate_limit" and rate_limit.get("status") == "rejected":
        message = f"{DISPLAY_NAME} has reached its plan's limit."
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
            reset = datetime.fromtimestamp(rate_limit["resetsAt"]).astimezone()
            message += f" It resets at {reset:%Y-%m-%d %H:%M}."
        return ModelError("plan_limit", message)
    if result.get("terminal_reason") in ("prompt_too_long", "blocking_limit"):
        return ModelError("overflow", f"{DISPLAY_NAME}: {detail}")
    return ModelError(_ERROR_CODES.get(error_kind or "", "runtime"), f"{DISPLAY_NAME}: {detail}")
