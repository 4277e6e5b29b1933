"""Validating a caller's keywords as runtime requirements, or as a run request for a hub."""

from typing import Any

import msgspec

from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.hub_protocol import RunRequest
from soba.core.offers import RuntimeRequirements


def parse_requirements(**keywords: Any) -> RuntimeRequirements:
    """Validate keywords as `RuntimeRequirements`. Raises ConfigError.

    A keyword that is None is left at its default.
    """
    fields = {name: value for name, value in keywords.items() if value is not None}
    requirements = convert_or_raise(msgspec.to_builtins(fields), RuntimeRequirements, "The request")
    if requirements.max_cost < 0:
        raise ConfigError("`max_cost` cannot be negative.")
    return requirements


def parse_run_request(**keywords: Any) -> RunRequest:
    """Validate keywords as a `RunRequest` with a placeholder prompt. Raises ConfigError.

    A keyword that is None is left at its default.
    """
    fields = {name: value for name, value in keywords.items() if value is not None}
    return convert_or_raise(
        msgspec.to_builtins(fields) | {"prompt": "-"}, RunRequest, "The request"
    )
