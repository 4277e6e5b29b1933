"""The constrained types of settings, and the base class of their sections."""

from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from soba.core.results import CHECK_COMMAND_PATTERN

Positive = Annotated[int, Meta(gt=0, le=10**12)]
Count = Annotated[int, Meta(ge=0, le=10**12)]
# A size of 0 or less turns compaction off with a warning, and otherwise counts as unset.
Size = Annotated[int, Meta(ge=-(10**12), le=10**12)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(pattern=r"\S", title="text that is not blank")]
# A model's id, a key or a host. Outer spaces make it invalid, so that `coercion.py` removes them.
Name = Annotated[str, Meta(pattern=r"^\S([\s\S]*\S)?$(?!\n)", title="text that is not blank")]
Command = Annotated[str, Meta(pattern=CHECK_COMMAND_PATTERN, title="a command that is not blank")]
Url = Annotated[
    str, Meta(pattern=r"^https?://[^\s/?#]+\S*$(?!\n)", title="an http:// or https:// URL")
]
Identifier = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$(?!\n)", title="an id of letters, digits and _.-"),
]
Variable = Annotated[
    str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$(?!\n)", title="a variable's name")
]

BOOLEAN_WORDS = {"true": True, "1": True, "yes": True, "on": True}
BOOLEAN_WORDS |= {"false": False, "0": False, "no": False, "off": False}
DOTTED_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"
"""Matches "32.000", which is 32 to some people and 32,000 to others."""


class SettingsSection(Struct, frozen=True, rename="camel"):
    """The base class of the objects in a configuration file, whose keys are camelCase."""


@cache
def type_info(kind: Any) -> "msgspec.inspect.Type":
    """Describe a type. For `Settings` that takes milliseconds, so it is done once."""
    return msgspec.inspect.type_info(kind)
