"""The typed result that a run is asked for."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

INVALID_OUTPUT = "invalid_output"
"""The error code of a run that has no valid `output`."""


class OutputSpec(Struct, frozen=True):
    """The JSON Schema that a run's answer must meet, and the app's type for it, if it has one."""

    schema: dict[str, Any]
    convert: Callable[[Any], Any] | None = None
    """Makes the app's type from valid JSON. Raises ValueError if the type refuses it."""
    is_local: bool = False
    """Whether this process made and checked the schema. If not, it is another party's data."""


class NativeSchema(Struct, frozen=True):
    """An output schema in the subsets that providers can enforce. Its root is always an object."""

    schema: dict[str, Any]
    """Its structure alone, without constraints such as `pattern` and `minimum`."""
    strict: dict[str, Any] | None
    """The same with optional properties required and nullable, as OpenAI's strict mode wants.

    None if some part has no fixed shape, such as a dictionary with any keys.
    """
    is_recursive: bool
