"""Fitting an app's output limit to a model, as apps send one that suits their usual model."""

import re

from soba.core.budget import MIN_OUTPUT_TOKENS
from soba.gateway.model_call import ModelCall
from soba.models import error_wordings as wordings
from soba.models.errors import ProviderError
from soba.models.request_settings import RequestSettings

_USEFUL_LIMIT = 1024
_SAFE_LIMIT = 4096
_COUNTS_OUTPUT = rf"{wordings.OUTPUT_FIELD}|completion|output|requested"


def first_limit(call: ModelCall, requested: int | None) -> int:
    """Return the output limit to try first, which is never above the requested one."""
    info, settings = call.runtime.info, call.client.request_settings
    if not requested:
        return settings.max_output
    limit, window = min(requested, info.max_output or requested), settings.context_window
    if info.assumed:
        return limit
    if settings.wire != "openai":  # most stop at the window's end, and `limit_after` fits the rest
        return min(limit, window)
    # The input's size is an overestimate, so it alone may not take the limit very low.
    return min(limit, max(window - call.used.input_tokens, window // 8, _USEFUL_LIMIT))


def least_limit(settings: RequestSettings) -> int:
    """Return the lowest output limit that the wire accepts."""
    return MIN_OUTPUT_TOKENS if settings.wire == "openai-responses" else 1


def limit_after(error: ProviderError, sent: RequestSettings, input_tokens: int) -> int | None:
    """Return a lower limit if `error` says that the one sent is too high, or else None."""
    was_not_fitted = sent.wire in ("anthropic", "openai-responses")
    if error.code == "overflow" and (was_not_fitted or error.says(_COUNTS_OUTPUT)):
        limit = max((error.window or sent.context_window) - input_tokens, _USEFUL_LIMIT)
    elif error.code == "rejected" and error.says(wordings.OUTPUT_LIMIT):
        numbers = map(int, re.findall(r"(?<![\w.-])\d{4,7}(?![\w-])", error.body_text))
        limit = max((n for n in numbers if 0 < n < sent.max_output), default=_SAFE_LIMIT)
    else:
        return None
    return limit if limit < sent.max_output else None
