"""The labels that an app puts on a run, and their limits."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from soba.core.errors import ConfigError

RunMetadata = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=32),
]


def validate_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `metadata`, or raise ConfigError if a hub would refuse it."""
    try:
        labels: dict[str, str] = msgspec.convert(metadata, RunMetadata)
        msgspec.json.encode(labels)  # refuses a lone surrogate
    except ValueError as error:
        raise ConfigError(
            "`metadata` may have 32 keys of 1 to 64 characters, each with a string of up to 512: "
            f"{error}."
        ) from None
    return labels
