"""Making an `OutputSpec` from an app's type or schema."""

from typing import Any

from soba.core.output_spec import OutputSpec


def output_spec(output: Any) -> OutputSpec:
    """Describe a type or a JSON Schema as an `OutputSpec`. Raises ConfigError."""
    return OutputSpec(output)
