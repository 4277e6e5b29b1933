"""Encoding an app's own objects as JSON."""

from typing import Any

import msgspec


def encode_app_value(value: Any) -> bytes:
    """Encode what msgspec can, and Pydantic models at any depth. Raises TypeError."""
    return msgspec.json.encode(value, enc_hook=_dump_model)


def _dump_model(value: Any) -> Any:
    if isinstance(value, type) or not hasattr(value, "model_dump"):
        raise TypeError(f"{value!r} cannot be written as JSON.")
    # A model's schema names its fields by their aliases.
    return value.model_dump(mode="json", by_alias=True)
