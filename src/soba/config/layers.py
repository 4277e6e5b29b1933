"""The layers of configuration (files, environment, flags), and how their values are merged."""

from typing import Any, Literal

from msgspec import Struct

from soba.config.setting_names import SECTIONS, assign, flatten

SettingSource = Literal["default", "user", "workspace", "config", "env", "flag"]
"""Where a setting came from, from the lowest precedence to the highest."""


class ConfigLayer(Struct):
    """The validated settings from one source, and the warnings about them."""

    source: SettingSource
    values: dict[str, Any]
    warnings: list[str]
    provider_in_registry: bool = False
    """Whether the layer's provider, if it has one, was spelled `registry.activeProvider`."""


def merge_layers(layers: list[ConfigLayer]) -> tuple[dict[str, Any], dict[str, SettingSource]]:
    """Merge layers so that later ones win. Returns the values, and each dotted key's source."""
    values: dict[str, Any] = {}
    sources: dict[str, SettingSource] = {}
    for layer in layers:
        if layer.source not in ("env", "flag"):  # a file replaces a section whole
            for section in SECTIONS.keys() & layer.values.keys():
                values.pop(section, None)
                sources = {k: v for k, v in sources.items() if not k.startswith(f"{section}.")}
        for key, value in flatten(layer.values):
            if layer.source == "flag" and key == "network.allow":  # as --allow-host adds one
                value = [*values.get("network", {}).get("allow", ()), *value]
            assign(values, key, value)
            sources[key] = layer.source
    return values, sources
