"""Published limits and prices for exact model ids, for vendors whose listings leave them out."""

import functools
import os

import msgspec

from soba.models.listing import ModelListing


@functools.cache
def _table() -> dict[str, dict[str, msgspec.Raw]]:
    with open(os.path.join(os.path.dirname(__file__), "profiles.json"), "rb") as file:
        return msgspec.json.decode(file.read(), type=dict[str, dict[str, msgspec.Raw]])


def vendors_of(model: str) -> list[str]:
    return [vendor for vendor, models in _table().items() if model in models]


def profile(provider: str, model: str) -> ModelListing | None:
    """A price and a reasoning control are one vendor's. The limits hold wherever the id is."""
    vendors = vendors_of(model)
    if not vendors:
        return None
    vendor = provider if provider in vendors else vendors[0]
    found = msgspec.json.decode(_table()[vendor][model], type=ModelListing)
    if vendor != provider:
        found.pricing = found.reasoning = None
    return found
