"""The typed result that a run is asked for."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct


class OutputSpec(Struct, frozen=True):
    """The JSON Schema that a run's answer must meet, and the app's type for it, if it has one."""

    schema: dict[str, Any]
    convert: Callable[[Any], Any] | None = None
    """Makes the app's type from valid JSON. Raises ValueError if the type refuses it."""
