"""Classifying a provider's error responses, and deciding whether a retry can help."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from soba.core.errors import ModelError
from soba.core.text import strip_control_characters
from soba.models.listing import get_path

# Not compiled here: that takes about 2 ms of every start, and most runs meet no error.
_OVERFLOW = (
    r"exceeds the (available )?context (window|length|size)|context_length_exceeded"
    r"|maximum context length is|maximum allowed input length|exceeded model token limit"
    r"|range of input length should be|prompt (is )?too long|request_too_large"
    r"|input token count.{0,40}exceeds the maximum|(longer|greater) than the context length"
    r"|exceed_context_size_error|exceed context limit"
)
_WINDOW_SIZE = (
    r'(?:maximum context length is|"n_ctx":|tokens >|token limit:|input length should be \[1,)'
    r" ?(\d{4,8})\b"
)
_QUOTA_SPENT = (
    r"insufficient_quota|exceeded_current_quota_error|enforced_spend_limit_reached|arrearage"
    r"|credit balance is too low|insufficient balance|perday"
    r"|reached your specified (workspace )?api usage limits"
)
_THROTTLED = r"rate.?limit|too many (requests|tokens)|throttl|resource_exhausted"
_BAD_KEY = r"authentication_error|invalid_api_key|api_key_invalid|api key not valid"
_MAX_DETAIL_CHARS = 500


class ProviderError(ModelError):
    """An error that the provider itself returned, as opposed to a network failure."""

    status = 0
    body_text = ""
    """The whole response body in lower case, for telling causes apart."""
    provider_code = ""
    """The provider's own `error.code`, if that is a string."""

    @property
    def window(self) -> int | None:
        """The model's context window, if this is an overflow error that states it."""
        found = re.search(_WINDOW_SIZE, self.body_text) if self.code == "overflow" else None
        return int(found[1]) if found else None


def provider_error(
    status: int, body: Any, headers: Mapping[str, str] | None = None
) -> ProviderError:
    """Build a classified ProviderError from an error response.

    A `status` of 200 means that the error came inside a successful response.
    """
    headers = headers or {}
    error = _unwrap_error(body)
    if status == 200 and isinstance(error, dict) and isinstance(error.get("code"), int):
        status = error["code"]
    body_text = (body if isinstance(body, str) else msgspec.json.encode(body).decode()).lower()
    wait = _retry_after(headers)
    code, retry = _classify(status, body_text, wait)
    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retry)
    detail = error.get("message") or error.get("detail") if isinstance(error, dict) else error
    # OpenRouter's own message says only that the model's provider failed.
    cause = _one_line(get_path(error, "metadata.raw") or "")
    parts = (f"HTTP {status}" if status != 200 else "", _one_line(detail or error or ""), cause)
    found = ProviderError(
        code,
        ": ".join(filter(None, parts)),
        retry=retry and code not in ("auth", "quota"),
        wait=wait,
    )
    found.status, found.body_text = status, body_text
    if isinstance(error, dict) and isinstance(raw_code := error.get("code"), str):
        found.provider_code = _one_line(raw_code)
    return found


def _classify(status: int, body_text: str, wait: float | None) -> tuple[str, bool]:
    """Return the error's code, and whether a retry can help."""
    # Qwen words a per-minute throttle as a spent quota, and OpenRouter sends one as a 402.
    if "#token-limit" in body_text or (status == 402 and wait is not None):
        return "rate_limit", True
    if status == 402 or re.search(_QUOTA_SPENT, body_text):
        return "quota", False
    if status == 403 and "model_not_found" in body_text:  # the key is good, but not for this model
        return "not_found", False
    if status in (401, 403) or re.search(_BAD_KEY, body_text):
        return "auth", False
    if status == 429 or re.search(_THROTTLED, body_text):
        # A request that is larger than a whole minute's allowance can never succeed.
        return "rate_limit", "request too large" not in body_text
    if status == 413 or re.search(_OVERFLOW, body_text):
        return "overflow", False
    if status in (408, 409) or (status >= 500 and status != 501):
        return "server", True
    if status == 200 and "invalid_" not in body_text:
        return "server", True
    return "not_found" if status == 404 else "rejected", False


def _unwrap_error(body: Any) -> Any:
    if isinstance(body, list) and body:
        body = body[0]
    return body.get("error") or body if isinstance(body, dict) else body


def _one_line(detail: Any) -> str:
    words = strip_control_characters(str(detail)).split()
    if words and words[0].startswith("<"):
        return "a web page, not an API's answer"
    kept = []
    remaining = _MAX_DETAIL_CHARS
    # Cut between words: half of an API key would not be recognised, and so not be redacted.
    for word in words:
        remaining -= len(word) + 1
        if remaining < 0:
            kept.append("...")
            break
        kept.append(word)
    return " ".join(kept).removesuffix(".")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the response's headers ask the client to wait, if any."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError, OverflowError):
        from email.utils import parsedate_to_datetime

        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
