"""Keeping the `apiKey` and `baseUrl` of a `workspaces` entry with the provider they are for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from soba.config.layers import ConfigLayer, merge_layers
from soba.config.provider_binding import correct_case_of_ids, named_provider
from soba.config.providers import all_providers
from soba.config.settings import ProviderRegistry
from soba.config.validation import validate_settings
from soba.core.errors import ConfigError


@contextlib.contextmanager
def guarding_workspace_keys(content: dict[str, Any]) -> Iterator[None]:
    """Raise ConfigError if the block's edit of the user's file gives either to another provider."""
    before = _owners(content)
    yield
    after = _owners(content)
    for (folder, key, value), owner in before.items():
        if owner and after.get((folder, key, value), owner) != owner:
            raise ConfigError(
                f"The `{key}` under `workspaces` for {folder} was given for the provider or "
                "address that this would leave, so nothing was changed. Give that entry its own "
                f"`provider`, or first run in that folder: soba config unset --here {key}"
            )


def _owners(content: dict[str, Any]) -> dict[tuple[str, str, str], str | None]:
    """Map each entry's key or address, as (folder, setting, value), to its provider or address."""
    try:
        own = validate_settings(content, "")[0] if "workspaces" in content else {}
    except ConfigError:  # a broken file sends nothing, and must stay open to repair
        return {}
    owners = {}
    for folder, entry in own.get("workspaces", {}).items():
        layers = [ConfigLayer("user", own, []), ConfigLayer("workspaces", entry, [], adds=True)]
        correct_case_of_ids(layers)
        merged = merge_layers(layers)[0]
        known = all_providers(msgspec.convert(merged.get("registry", {}), ProviderRegistry))
        owner = named_provider(entry, known) or named_provider(own, known) or merged.get("baseUrl")
        for key in ("apiKey", "baseUrl"):
            if entry.get(key):
                owners[folder, key, entry[key]] = owner
    return owners
