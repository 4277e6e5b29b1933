"""Definitions with no `baseUrl`, which add to a built-in provider instead of replacing it."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict, replace

from soba.config.provider_headers import validate_headers
from soba.config.providers import EMBEDDED, built_in_providers
from soba.config.settings import ProviderDefinition, Settings
from soba.core.errors import ConfigError

# These say what kind of server it is, which only a whole definition may.
_WHOLE_DEFINITION_KEYS = ("adapter", "cloud")


def validate_providers(
    definitions: Iterable[ProviderDefinition], written: Iterable[dict[str, Any]], place: str
) -> None:
    """Raise a ConfigError that starts with `place` for a bad header or a missing address."""
    for index, (definition, keys) in enumerate(zip(definitions, written, strict=True)):
        subject = f"{place}: `registry.customProviders[{index}]`, the provider `{definition.id}`,"
        validate_headers(definition.headers, f"{subject} in `headers`")
        if definition.base_url:
            continue
        if definition.id == EMBEDDED or definition.id not in built_in_providers():
            raise ConfigError(f"{subject} needs a `baseUrl`.")
        for key in _WHOLE_DEFINITION_KEYS:
            if key in keys:
                raise ConfigError(f"{subject} needs a `baseUrl`, as it sets `{key}`.")


def split_additions(settings: Settings) -> tuple[Settings, tuple[ProviderDefinition, ...]]:
    """Take the additions out of `customProviders`, where they would count as the user's own."""
    entries = settings.registry.custom_providers
    whole = tuple(entry for entry in entries if entry.base_url)
    registry = replace(settings.registry, custom_providers=whole)
    return replace(settings, registry=registry), tuple(one for one in entries if not one.base_url)


def with_additions(
    provider: ProviderDefinition, additions: Iterable[ProviderDefinition]
) -> ProviderDefinition:
    """Apply each addition with a provider's id. Headers, models and features are joined."""
    for addition in additions:
        if addition.id != provider.id:
            continue
        given = {name: value for name, value in asdict(addition).items() if value}
        headers = {
            name.lower(): (name, value)
            for name, value in (provider.headers | addition.headers).items()
        }
        models = {model.id: model for model in (*provider.models, *addition.models)}
        embedders = {
            one.id: one for one in (*provider.embedding_models, *addition.embedding_models)
        }
        joined = {
            "adapter": provider.adapter,
            "headers": dict(headers.values()),
            "models": tuple(models.values()),
            "embedding_models": tuple(embedders.values()),
            "compatibility": (*provider.compatibility, *addition.compatibility),
        }
        provider = replace(provider, **given | joined)
    return provider
