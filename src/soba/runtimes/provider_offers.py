"""Probing a provider, and turning the models that it lists into an offer."""

import asyncio

from msgspec.structs import replace

from soba.config.cloud_providers import CLOUDS_WITHOUT_EMBEDDINGS
from soba.config.endpoint import ProviderEndpoint, configured_provider_id, redact_url
from soba.config.loader import Config
from soba.config.presets import built_in_id, is_local_server
from soba.config.provider_traits import traits_for
from soba.config.providers import EMBEDDED, VENDORS
from soba.core.errors import ConfigError, ModelError
from soba.core.offers import (
    METERED,
    OfferedEmbeddingModel,
    OfferedModel,
    RuntimeOffer,
    UnavailableRuntime,
)
from soba.models.discovery import server_version
from soba.models.model_info import ModelInfo
from soba.routing.resolve import offered_default, shipped_default
from soba.runtimes.model_inventory import ProviderModelList, list_provider_models


async def probe_provider(
    endpoint: ProviderEndpoint, config: Config, earlier: RuntimeOffer | None
) -> RuntimeOffer | UnavailableRuntime | None:
    """Return a provider's offer, why it has none, or None for a vendor that is not set up.

    After a failure that may be temporary, the `earlier` offer is returned if there is one.
    """
    provider = endpoint.provider
    name, configured = provider.id, provider.id == configured_provider_id(config)
    traits = traits_for(provider)
    if endpoint.lacks_key:
        not_set_up = built_in_id(provider) in VENDORS and not configured
        return (
            None if not_set_up else UnavailableRuntime(name, "It has no key.", f"soba login {name}")
        )
    found, version = await asyncio.gather(
        list_provider_models(config, endpoint, refresh=True, embeddings=True),
        server_version(endpoint),
    )
    models, problem = found.models, found.problem
    if earlier and isinstance(problem, ModelError) and (problem.retry or problem.code == "timeout"):
        return earlier
    if name == EMBEDDED:
        from soba.models import embedded

        # Nothing is downloaded unless the owner has chosen this provider.
        downloaded = embedded.downloaded(config.home.models)
        models = [model for model in models if configured or model.id in downloaded]
        if not models:
            return UnavailableRuntime(
                name, "No model is downloaded.", 'soba --provider embedded "hello"'
            )
    if isinstance(problem, ConfigError) and provider.headers:
        return UnavailableRuntime(name, str(problem), f"soba provider show {name}")
    if problem and is_local_server(provider):
        fix = f"soba login {name}" if problem.code == "auth" else traits.start_command
        return UnavailableRuntime(name, f"{str(problem).rstrip('.')}.", fix or "")
    if isinstance(problem, ConfigError) or (problem and problem.code == "auth"):
        return UnavailableRuntime(name, "Its key was refused.", f"soba login {name}")
    if problem and problem.code == "connection":
        fix = traits.start_command or f"soba provider show {name}"
        return UnavailableRuntime(name, f"Nothing answers at {redact_url(provider.base_url)}.", fix)

    default, embedders = _chat_default(config, endpoint, found), _offered_embedders(found)
    takes_window = provider.adapter == "ollama" or name == EMBEDDED
    if takes_window and (window := config.settings.window_override):  # even if not `configured`
        models = [replace(model, context_window=window, assumed=False) for model in models]
    offered = [_offered_model(model, endpoint) for model in models]
    if default and not any(model.id in traits.spellings(default) for model in models):
        if traits.authoritative_listing:
            default = None
        else:  # many gateways serve more than they list
            offered.insert(0, OfferedModel(default))
    if not (offered or embedders) and problem and problem.code == "key_command":
        reason = "Its `apiKeyCommand` is not run just to list its models."
        return UnavailableRuntime(name, reason, "give it `models` or a `defaultModel`")
    if not (offered or embedders):
        fix = traits.pull_command or f"soba models --provider {name}"
        return UnavailableRuntime(name, "It lists no model.", fix)
    proves_nothing = provider.cloud or (endpoint.has_key and traits.public_listing)
    return RuntimeOffer(
        id=name,
        name=provider.name or name,
        version=version,
        family="model",
        models=tuple(offered),
        default_model=default,
        cost_class=endpoint.cost_class,
        pricing=next((model.pricing for model in offered if model.id == default), None),
        signed_in=None if problem or proves_nothing else True,
        embedding_models=embedders,
    )


def _chat_default(
    config: Config, endpoint: ProviderEndpoint, found: ProviderModelList
) -> str | None:
    """The offer's default model, which is never one that makes embeddings."""
    if not (default := offered_default(config, endpoint, found.models)):
        return None
    names = traits_for(endpoint.provider).spellings(default)
    if any(model.id in names for model in found.embedding_models):
        return None
    lists_only_embedders = found.embedding_models and not (found.models or found.problem)
    is_assumed = default == shipped_default(endpoint.provider)
    return None if lists_only_embedders and is_assumed else default


def _offered_embedders(found: ProviderModelList) -> tuple[OfferedEmbeddingModel, ...]:
    provider = found.endpoint.provider
    if provider.adapter == "anthropic" or provider.cloud in CLOUDS_WITHOUT_EMBEDDINGS:
        return ()
    offered = (_offered_model(model, found.endpoint) for model in found.embedding_models)
    return tuple(OfferedEmbeddingModel(one.id, one.cost_class, one.pricing) for one in offered)


def _offered_model(model: ModelInfo, endpoint: ProviderEndpoint) -> OfferedModel:
    return OfferedModel(
        id=model.id,
        name=model.name,
        context_window=None if model.assumed else model.context_window,
        reasoning=model.reasoning,
        tools=model.tools is not False,
        cost_class="own-key" if model.remote else None,
        pricing=model.pricing if endpoint.cost_class in METERED else None,
        vision=False if endpoint.provider.id == EMBEDDED else model.vision,
    )
