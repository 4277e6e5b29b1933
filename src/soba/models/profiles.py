"""Published limits and prices for exact model ids, for vendors whose listings leave them out."""

import functools
import os

import msgspec

from soba.models.listing import ListedModel


@functools.cache
def _load_profiles() -> dict[str, dict[str, msgspec.Raw]]:
    with open(os.path.join(os.path.dirname(__file__), "profiles.json"), "rb") as file:
        return msgspec.json.decode(file.read(), type=dict[str, dict[str, msgspec.Raw]])


def vendors_of(model: str) -> list[str]:
    """Return the vendors that have a shipped profile for this exact model id."""
    return [vendor for vendor, models in _load_profiles().items() if model in models]


def find_profile(provider: str, model: str) -> ListedModel | None:
    """Return the shipped profile of a model, or None if there is none.

    Prices and reasoning controls belong to one vendor, so any other provider gets the profile
    without them.
    """
    vendors = vendors_of(model)
    if not vendors:
        return None
    vendor = provider if provider in vendors else vendors[0]
    found = msgspec.json.decode(_load_profiles()[vendor][model], type=ListedModel)
    if vendor != provider:
        found.pricing = found.reasoning = None
    return found
