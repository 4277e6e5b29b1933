"""Turning an ACP agent's errors into Soba's."""

import re
from typing import Any

from soba.core.errors import ModelError
from soba.core.formatting import one_line
from soba.runtimes.agents.acp.agent import AcpAgent

_AUTH_REQUIRED = -32000
_MAX_MESSAGE_CHARACTERS = 1000
# The protocol has a code only for signing in. `soba acp` gives the others in `data`.
_KNOWN_CODES = ("auth", "plan_limit", "quota", "rate_limit", "overflow", "server")
_CODES_BY_TEXT = {
    "auth": r"(invalid|incorrect) (api.)?key|api.key not valid|unauthorized",
    "quota": r"insufficient.(quota|credit|balance)|exceeded your current quota|credit balance",
    "plan_limit": r"usage limit",
    "rate_limit": r"rate.limit|too many requests",
    "overflow": r"context (length|window)|prompt is too long",
}


def to_model_error(agent: AcpAgent, error: dict[str, Any]) -> ModelError:
    """Describe a JSON-RPC error, with the code by which a run can be handed off."""
    data = error["data"] if isinstance(error.get("data"), dict) else {}
    parts = (error.get("message"), data.get("details"))
    text = one_line(": ".join(str(part) for part in parts if part), _MAX_MESSAGE_CHARACTERS)
    found = (name for name, words in _CODES_BY_TEXT.items() if re.search(words, text, re.I))
    if error.get("code") in (_AUTH_REQUIRED, 401):
        code = "auth"
    elif data.get("code") in _KNOWN_CODES:
        code = data["code"]
    else:
        code = next(found, "rate_limit" if error.get("code") == 429 else "runtime")
    fix = f" Fix: {agent.sign_in_command}" if code == "auth" else ""
    return ModelError(code, f"{agent.name} failed: {text.rstrip('.') or 'no reason given'}.{fix}")
