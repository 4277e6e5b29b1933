"""An earlier conversation that an app keeps itself, in the form in which it passes it."""

from typing import Literal

from msgspec import Struct


class AppMessage(Struct, frozen=True, forbid_unknown_fields=True):
    """One message of an earlier conversation."""

    role: Literal["user", "assistant"]
    content: str
