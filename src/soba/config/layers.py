"""The layers of configuration (files, environment, flags), and how their values are merged."""

from typing import Any, Literal

from msgspec import Struct

from soba.config.setting_names import SECTIONS, assign, flatten

SettingSource = Literal["default", "user", "workspace", "workspaces", "config", "env", "flag"]
"""Where a setting came from, from the lowest precedence to the highest.

`workspace` is the repository's own file, and `workspaces` the user's entry for its folder.
"""


class ConfigLayer(Struct):
    """The validated settings from one source, and the warnings about them."""

    source: SettingSource
    values: dict[str, Any]
    warnings: list[str]
    provider_in_registry: bool = False
    """Whether the layer's provider, if it has one, was spelled `registry.activeProvider`."""
    adds: bool = False
    """Whether its lists and objects add to the earlier ones, as an entry of `workspaces` does."""


def merge_layers(layers: list[ConfigLayer]) -> tuple[dict[str, Any], dict[str, SettingSource]]:
    """Merge layers so that later ones win. Returns the values, and each dotted key's source."""
    values: dict[str, Any] = {}
    sources: dict[str, SettingSource] = {}
    for layer in layers:
        if not layer.adds and layer.source not in ("env", "flag"):  # a file replaces a section
            for section in SECTIONS.keys() & layer.values.keys():
                values.pop(section, None)
                sources = {k: v for k, v in sources.items() if not k.startswith(f"{section}.")}
        earlier = dict(flatten(values))
        for key, value in flatten(layer.values):
            if layer.source == "flag" and key == "network.allow":  # as --allow-host adds one
                value = [*values.get("network", {}).get("allow", ()), *value]
            # `reasoning` is one value, though it is written as an object.
            if (layer.adds and key != "reasoning") or key == "workspaces":
                value = _add(earlier.get(key), value)
            assign(values, key, value)
            sources[key] = layer.source
    return values, sources


def _add(earlier: Any, later: Any) -> Any:
    """Join two lists, or two objects by their members' names. Any other value is replaced."""
    if isinstance(earlier, list | tuple) and isinstance(later, list | tuple):
        return [*earlier, *(item for item in later if item not in earlier)]
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | later
    return later
