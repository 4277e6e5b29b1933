"""Codex's errors as Soba's."""

from soba.core.errors import ModelError
from soba.core.text import strip_control_characters
from soba.models.listing import get_path
from soba.runtimes.agents.codex.rpc import Json

SIGN_IN = "codex login"

_CODES: dict[object, str] = {
    "unauthorized": "auth",
    401: "auth",
    "usageLimitExceeded": "plan_limit",
    "rateLimitExceeded": "rate_limit",
    429: "rate_limit",
    "contextWindowExceeded": "overflow",
    "serverOverloaded": "server",
    "internalServerError": "server",
}


def described(error: Json) -> str:
    parts = (error.get("message"), error.get("additionalDetails"))
    return strip_control_characters(" ".join(filter(None, parts))) or "The turn failed."


def failure(error: Json) -> ModelError:
    cause, message = error.get("codexErrorInfo"), described(error)
    if isinstance(cause, dict):  # {what went wrong with the connection: {httpStatusCode}}
        status = get_path(next(iter(cause.values()), None), "httpStatusCode")
        code = _CODES.get(status, "server" if not status or status >= 500 else "runtime")
    else:
        code = _CODES.get(cause, "server" if "stream disconnected" in message else "runtime")
    if code == "plan_limit" and message.startswith("Quota exceeded"):  # only the words differ
        code = "quota"
    fix = f" Sign in with: {SIGN_IN}" if code == "auth" else ""
    return ModelError(code, f"Codex: {message}{fix}")
