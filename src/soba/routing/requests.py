"""Checking what a caller asks for."""

from typing import Any

import msgspec

from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.hub_protocol import RunRequest
from soba.core.offers import RuntimeRequirements


def parse_requirements(**given: Any) -> RuntimeRequirements:
    """Raises ConfigError. A keyword that is None is left at its default."""
    fields = {name: value for name, value in given.items() if value is not None}
    wish = convert_or_raise(msgspec.to_builtins(fields), RuntimeRequirements, "The request")
    if wish.max_cost < 0:
        raise ConfigError("`max_cost` cannot be negative.")
    return wish


def parse_run_request(**given: Any) -> RunRequest:
    """The same for a hub, with a prompt that is still to be filled in."""
    fields = {name: value for name, value in given.items() if value is not None}
    return convert_or_raise(
        msgspec.to_builtins(fields) | {"prompt": "-"}, RunRequest, "The request"
    )
