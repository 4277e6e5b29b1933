"""Tying each layer's model, address and key to the provider that they were given for.

This keeps a key from being sent to another provider when a later layer changes the selection.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from soba.config.layers import ConfigLayer, merge_layers
from soba.config.presets import PRESET_IDS, Preset
from soba.config.provider_traits import may_be_gateway, traits_for
from soba.config.providers import AD_HOC, all_providers, built_in_providers
from soba.config.runtime_registry import agent_ids
from soba.config.settings import ProviderDefinition, ProviderRegistry


def named_provider(
    values: dict[str, Any],
    known: Mapping[str, ProviderDefinition],
    *,
    preset_prefixes: bool = False,
    current: str | None = None,
) -> str | None:
    """The provider that one layer selects, by its model's prefix, its `runtime` or `provider`.

    A preset's id counts as a prefix only with `preset_prefixes`. `current` is the provider that the
    earlier layers select.
    """
    model = values.get("model") or ""
    prefix, slash, _ = model.partition("/")
    chosen = values["runtime"] if values.get("runtime") in known else values.get("provider")
    # OpenRouter's ids start with the name of the model's maker, who must not be sent its key.
    if not slash or prefix not in known or traits_for(known.get(chosen or "")).maker_prefixed_ids:
        return chosen
    if model.startswith(traits_for(known.get(chosen or current or "")).whole_ids):
        return chosen
    has_anothers_key = chosen and values.get("apiKey")
    if isinstance(known[prefix], Preset) and (has_anothers_key or not preset_prefixes):
        return chosen
    return prefix


def allows_preset_prefixes(
    layers: Sequence[dict[str, Any]], known: Mapping[str, ProviderDefinition]
) -> bool:
    """Whether the settings show that `groq/MODEL` cannot be meant for a gateway or an agent.

    If they select no provider and give no key, that is left to the automatic selection.
    """
    agents = agent_ids(*layers)
    if any(values.get("baseUrl") or values.get("runtime") in agents for values in layers):
        return False
    named = {name for values in layers if (name := named_provider(values, known))}
    if not named and any(values.get("apiKey") for values in layers):
        named = {"openai"}  # whose key it is, if OPENAI_BASE_URL is set
    return bool(named) and not any(may_be_gateway(known.get(name)) for name in named)


def correct_case_of_ids(layers: list[ConfigLayer]) -> None:
    """Respell in place each `provider` or `runtime` that is one known id, but for its case."""
    uses = [(one.values, k) for one in layers for k in ("provider", "runtime") if one.values.get(k)]
    if not uses:
        return
    registries = (layer.values.get("registry", {}) for layer in layers)
    custom = [entry["id"] for one in registries for entry in one.get("customProviders", ())]
    taken = PRESET_IDS & {name.lower() for name in custom}
    agents = agent_ids(*(layer.values for layer in layers))
    known = {*(built_in_providers().keys() - taken), *agents, AD_HOC, *custom}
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
    trusted = [layer.values for layer in layers if layer.source != "workspace"]
    preset_prefixes = allows_preset_prefixes(trusted, known)
    provider = address = None
    owners: list[tuple[ConfigLayer, str | None]] = []
    for layer in layers:
        values = layer.values
        named = named_provider(values, known, preset_prefixes=preset_prefixes, current=provider)
        if layer.source in ("env", "flag") and values.get("provider"):
            pass  # in `--provider lab --model openai/gpt-oss-20b`, the slash is part of the id
        elif layer.source != "workspace" and named:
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
