"""The error that the hub turns into an HTTP error response."""

from typing import Any

from soba.core.errors import SobaError
from soba.hub.ending_causes import Ending


class ApiError(SobaError):
    """A failed request, with its HTTP status and a machine-readable code."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        retry_after: int | None = None,
        should_retry: bool | None = None,
        ending: Ending | None = None,
        **extra: Any,
    ) -> None:
        """`retry_after` and `should_retry` become headers, and `extra` adds fields to the body.

        `ending` is the cause to show the operator, where `code` is too broad. It is not sent.
        """
        super().__init__(message)
        self.ending = ending
        self.should_retry = should_retry
        self.status, self.code, self.retry_after, self.extra = status, code, retry_after, extra


def not_found(what: str) -> ApiError:
    """Return a 404 error.

    It is also the answer for another app's or user's resource, whose existence must not be
    revealed.
    """
    return ApiError(404, "not_found", f"There is no such {what}.")
