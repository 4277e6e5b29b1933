"""Tying each layer's model, address and key to the provider that they were given for.

This keeps a key from being sent to another provider when a later layer changes the selection.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from soba.config.layers import ConfigLayer, merge_layers
from soba.config.provider_traits import traits_of
from soba.config.providers import AD_HOC, all_providers, built_in_providers
from soba.config.runtime_registry import RUNTIMES
from soba.config.settings import ProviderRegistry


def named_provider(values: dict[str, Any], known: Mapping[str, Any]) -> str | None:
    """The provider that one layer selects, by its model's prefix, its `runtime` or `provider`."""
    prefix, slash, _ = (values.get("model") or "").partition("/")
    chosen = values["runtime"] if values.get("runtime") in known else values.get("provider")
    # OpenRouter's ids start with the name of the model's maker, who must not be sent its key.
    if slash and prefix in known and not traits_of(chosen).maker_prefixed_ids:
        return prefix
    return chosen


def correct_case_of_ids(layers: list[ConfigLayer]) -> None:
    """Respell in place each `provider` or `runtime` that is one known id, but for its case."""
    uses = [(one.values, k) for one in layers for k in ("provider", "runtime") if one.values.get(k)]
    if not uses:
        return
    registries = (layer.values.get("registry", {}) for layer in layers)
    custom = (entry["id"] for one in registries for entry in one.get("customProviders", ()))
    known = {*built_in_providers(), *RUNTIMES, AD_HOC, *custom}
    for values, key in uses:
        if len(found := [name for name in known if name.lower() == values[key].lower()]) == 1:
            values[key] = found[0]


def bind_to_providers(layers: list[ConfigLayer]) -> None:
    """Set each layer's provider, and drop its settings for one that a later layer replaces.

    The layers are changed in place. A file's model, address and key belong to the endpoint in
    effect at that file. A variable's or a flag's belong to the endpoint that its own layer names,
    or else to the final one.
    """
    user = layers[0]
    replaced = any(
        layer.source == "config" and not layer.adds and "registry" in layer.values
        for layer in layers
    )
    if replaced and user.provider_in_registry and user.values.pop("provider", None):
        _unbind(user)  # its provider was chosen in the registry that has been replaced
    known = all_providers(
        msgspec.convert(merge_layers(layers)[0].get("registry", {}), ProviderRegistry)
    )
    provider = address = None
    owners: list[tuple[ConfigLayer, str | None]] = []
    for layer in layers:
        values = layer.values
        if layer.source in ("env", "flag") and values.get("provider"):
            pass  # in `--provider lab --model openai/gpt-oss-20b`, the slash is part of the id
        elif layer.source != "workspace" and (named := named_provider(values, known)):
            values["provider"] = named
        provider = values.get("provider", provider)
        address = values.get("baseUrl", address)
        if layer.source in ("env", "flag"):
            owners.append((layer, values.get("provider") or values.get("baseUrl")))
        else:
            owners.append((layer, provider or address))
    for layer, owner in owners:
        if owner in (None, provider or address):
            continue
        if layer.source == "workspace" and str(layer.values.get("model")).startswith(
            f"{provider}/"
        ):
            continue
        if layer.source in ("env", "flag") and provider and not layer.values.get("provider"):
            # This layer's address applies to the final provider, unless a later layer gave another.
            if owner != address:
                layer.values.pop("apiKey", None)
            continue
        if provider:
            _unbind(layer)
        else:  # the model is kept, as one bare address may serve the same model as another
            layer.values.pop("apiKey", None)


def _unbind(layer: ConfigLayer) -> None:
    """Remove the settings that a layer gave for its own provider."""
    for key in ("model", "baseUrl", "apiKey"):
        layer.values.pop(key, None)
    layer.values.get("registry", {}).pop("activeModelId", None)
    if layer.values.get("runtime") == layer.values.get("provider"):
        layer.values.pop("runtime", None)
