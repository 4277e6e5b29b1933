"""The ports that sandboxed servers listen on, as front ends see them."""

from typing import Literal

from msgspec import Struct

from soba.core.events import Notice

PortState = Literal["private", "published", "taken", "listed", "closed", "failed"]
"""`private` is not published, but could be. After `published` come the reasons why it cannot be."""


class PortStatus(Struct, frozen=True):
    """A port that a sandboxed server listens on, and whether the user can reach it."""

    port: int
    state: PortState
    job: int | None = None
    """The job that the server belongs to, if it is known to belong to one."""
    error: str = ""
    """The operating system's message, if `state` is `failed`."""

    @property
    def url(self) -> str:
        """Where the user reaches a published web server."""
        return f"http://localhost:{self.port}"


class PortNotice(Notice, tag="notice", kw_only=True):
    """A sandboxed server has started to listen on `port`.

    To a program that reads `type` and `code`, it is an ordinary notice.
    """

    port: int
