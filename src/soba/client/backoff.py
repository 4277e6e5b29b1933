"""Retrying requests to a hub: how long to wait, and which error to raise on giving up."""

import asyncio
import contextlib
import re
import time
from typing import Any

import httpx2
import msgspec

from soba.config.endpoint import redact_url
from soba.core.errors import ConfigError, NoRuntime, SessionError, SobaError
from soba.core.offers import RejectedRuntime


class HubError(SobaError):
    """The hub stayed unreachable, or kept answering with a temporary error, until the timeout."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Backoff:
    """Exponential back-off between tries of one request to a hub."""

    def __init__(self, http: httpx2.AsyncClient, timeout: float) -> None:
        self._hub = redact_url(str(http.base_url)).rstrip("/")
        self.timeout = timeout
        """The seconds, counted from this object's creation, after which it stops retrying."""
        self._started, self._next_delay = time.monotonic(), 0.05

    async def after_connection_error(self, error: Exception | None) -> None:
        """Wait before reconnecting, or raise HubError if that would pass the timeout.

        `error` is None if the hub closed the connection in an orderly way.
        """
        message = f"The hub at {self._hub} cannot be reached: {error or 'it hung up'}."
        await self._wait(HubError("hub_lost", message), None)

    async def after_error_response(self, response: httpx2.Response) -> None:
        """Wait before retrying a 429 or a 5xx, or raise HubError if that would pass the timeout.

        Any other status raises the matching NoRuntime, SessionError or ConfigError at once.
        """
        details: dict[str, Any] = {}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            details = dict(response.json()["error"])
        code, status = str(details.get("code", "hub")), response.status_code
        message = str(details.get("message", f"The hub answered HTTP {status}."))
        if status == 429 or status >= 500:
            retry_after = response.headers.get("retry-after", "")
            return await self._wait(
                HubError(code, message), int(retry_after) if retry_after.isdecimal() else None
            )
        if feature := _unsupported_feature(response, message):
            raise ConfigError(
                f"The hub at {self._hub} has an older Soba, without `{feature}`. Update Soba on it."
            )
        # The route itself is unknown, in the words of an older hub or of this one.
        if status == 404 and message.startswith(("Not Found.", "There is no route ")):
            message = f"There is no hub at {self._hub}. Give its address without /v1."
        if code == "no_runtime":
            raise NoRuntime(
                msgspec.convert(details.get("passed_over", ()), list[RejectedRuntime]), message
            )
        raise (SessionError if code in ("session_busy", "not_found") else ConfigError)(message)

    async def _wait(self, error: SobaError, retry_after: float | None) -> None:
        delay, self._next_delay = retry_after or self._next_delay, min(2, self._next_delay * 2)
        if time.monotonic() + delay - self._started > self.timeout:
            raise error
        await asyncio.sleep(delay)


def _unsupported_feature(response: httpx2.Response, message: str) -> str | None:
    """The keyword, value or `Hub` method that a hub has refused for being too old, if any.

    The client validates a body first, so a name that the hub does not know is not a typo.
    """
    path = response.request.url.path
    if message.startswith("The body is not what this takes"):
        found = re.search(r"(?:unknown field|enum value) [`'](\w+)", message)
        return found[1].removesuffix("_schema") if found else None
    if message == "Method Not Allowed." and path.endswith("/v1/runs"):
        return "runs"
    if message == "Not Found." and re.search(r"(?<!/v1)/v1/usage$", path):
        return "usage"
    return None
