"""The hub's way of saying no."""

from typing import Any

from soba.core.errors import SobaError


class ApiError(SobaError):
    def __init__(
        self, status: int, code: str, message: str, *, wait: int | None = None, **more: Any
    ) -> None:
        """`more` joins the error's fields, and `wait` is its Retry-After."""
        super().__init__(message)
        self.status, self.code, self.wait, self.more = status, code, wait, more


def not_found(what: str) -> ApiError:
    """Also for what is another app's or another user's, which must not be told from nothing."""
    return ApiError(404, "not_found", f"There is no such {what}.")
