"""Claude Code's failures, as Soba's."""

import contextlib
from datetime import datetime

from soba.core.errors import ModelError
from soba.runtimes.agents.claude_code.control_protocol import NAME, Json

SIGN_IN = "claude auth login"

_OVER_SIGN_IN = ("ANTHROPIC_API_KEY", "apiKeyHelper")
_CODES = {"rate_limit": "rate_limit", "billing_error": "quota", "server_error": "server"}


def failure(result: Json, kind: str | None, limit: Json, key_source: str | None) -> ModelError:
    """`kind` is the `error` of the last `assistant` event, and `limit` the plan's last state."""
    said = result.get("result") or " ".join(map(str, result.get("errors") or ())) or "It failed."
    if said.startswith("No conversation found"):
        return ModelError("no_thread", said)
    if kind == "authentication_failed" and key_source in _OVER_SIGN_IN:
        return ModelError("auth", f"{NAME}'s key was refused. Check the key from {key_source}.")
    if kind == "authentication_failed":
        return ModelError("auth", f"{NAME} is signed out, or its key was refused. Run: {SIGN_IN}")
    if kind == "rate_limit" and limit.get("status") == "rejected":
        message = f"{NAME} has reached its plan's limit."
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
            reset = datetime.fromtimestamp(limit["resetsAt"]).astimezone()
            message += f" It resets at {reset:%Y-%m-%d %H:%M}."
        return ModelError("plan_limit", message)
    if result.get("terminal_reason") in ("prompt_too_long", "blocking_limit"):
        return ModelError("overflow", f"{NAME}: {said}")
    return ModelError(_CODES.get(kind or "", "runtime"), f"{NAME}: {said}")
