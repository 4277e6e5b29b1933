"""What this machine can serve."""

import asyncio
import contextlib
from collections.abc import Collection

from msgspec.structs import replace

from soba.config.endpoint import (
    Endpoint,
    configured_provider_id,
    find_endpoint,
    named_model,
    redact_url,
)
from soba.config.loader import Config
from soba.config.providers import AGENTS, EMBEDDED, OLLAMA, VENDORS, all_providers
from soba.core.errors import ConfigError, ModelError
from soba.core.offers import METERED, MachineOffers, Offer, OfferedModel, UnavailableRuntime
from soba.models.catalog import ModelInfo
from soba.models.connection import ProviderConnection
from soba.models.defaults import listed_default, own_default
from soba.models.listing import get_path
from soba.runtimes.agents.runtime import probe
from soba.runtimes.model_inventory import inventory


async def detect(
    config: Config, only: Collection[str] | None = None, earlier: Collection[Offer] = ()
) -> MachineOffers:
    """Ask everything at once. No tokens are spent, and every question has a timeout.

    An `earlier` offer stands if its provider fails in a way that may pass.
    """
    last = {offer.id: offer for offer in earlier}
    providers = dict.fromkeys(
        filter(None, [configured_provider_id(config), *all_providers(config.settings.registry)])
    )
    wanted = [name for name in (*AGENTS, *providers) if only is None or name in only]
    found = await asyncio.gather(*(_detect(name, config, last.get(name)) for name in wanted))
    return MachineOffers(
        tuple(one for one in found if isinstance(one, Offer)),
        tuple(one for one in found if isinstance(one, UnavailableRuntime)),
    )


async def _detect(
    name: str, config: Config, last: Offer | None
) -> Offer | UnavailableRuntime | None:
    if name not in AGENTS:
        return await _provider(find_endpoint(config, name), config, last)
    found = await probe(name, config)
    chosen = config.settings.default_models.get(name)
    if isinstance(found, Offer) and chosen not in (None, "auto"):
        return replace(found, default_model=chosen)
    return found


async def _provider(
    endpoint: Endpoint, config: Config, last: Offer | None
) -> Offer | UnavailableRuntime | None:
    provider = endpoint.provider
    name, configured = provider.id, provider.id == configured_provider_id(config)
    if endpoint.lacks_key:
        unasked = name in VENDORS and not configured
        return None if unasked else UnavailableRuntime(name, "It has no key.", f"soba login {name}")
    found, version = await asyncio.gather(
        inventory(config, endpoint, refresh=True), _version(endpoint)
    )
    models, problem = found.models, found.problem
    if last and isinstance(problem, ModelError) and (problem.retry or problem.code == "timeout"):
        return last
    if name == EMBEDDED:
        from soba.models import embedded

        # Nothing is downloaded unless the owner has chosen this provider.
        ready = embedded.downloaded(config.home.models)
        models = [model for model in models if configured or model.id in ready]
        if not models:
            return UnavailableRuntime(
                name, "No model is downloaded.", 'soba --provider embedded "hello"'
            )
    if isinstance(problem, ConfigError) or (problem and problem.code == "auth"):
        return UnavailableRuntime(name, "Its key was refused.", f"soba login {name}")
    if problem and problem.code == "connection":
        fix = "ollama serve" if name == OLLAMA else f"soba provider show {name}"
        return UnavailableRuntime(name, f"Nothing answers at {redact_url(provider.base_url)}.", fix)

    default = _default(config, endpoint, models)
    offered = [_offered(model, endpoint) for model in models]
    if default and default not in {
        alias for m in models for alias in (m.id, m.id.removesuffix(":latest"))
    }:
        if provider.adapter == "ollama":
            default = None
        else:  # many gateways serve more than they list
            offered.insert(0, OfferedModel(default))
    if not offered:
        fix = "ollama pull MODEL" if name == OLLAMA else f"soba models --provider {name}"
        return UnavailableRuntime(name, "It lists no model.", fix)
    return Offer(
        id=name,
        name=provider.name or name,
        version=version,
        family="model",
        models=tuple(offered),
        default_model=default,
        cost_class=endpoint.cost_class,
        pricing=next((model.pricing for model in offered if model.id == default), None),
        signed_in=None if problem or (endpoint.key and name == "openrouter") else True,
    )


def _default(config: Config, endpoint: Endpoint, models: list[ModelInfo]) -> str | None:
    provider, settings = endpoint.provider, config.settings
    if chosen := settings.default_models.get(provider.id):
        return chosen
    own_choice = (
        provider.id == configured_provider_id(config) and config.sources.get("model") != "workspace"
    )
    if own_choice and (chosen := named_model(config, provider)):
        return chosen
    return own_default(provider) or listed_default(endpoint, models)


def _offered(model: ModelInfo, endpoint: Endpoint) -> OfferedModel:
    return OfferedModel(
        id=model.id,
        name=model.name,
        context_window=None if model.assumed else model.context_window,
        reasoning=model.reasoning,
        tools=model.tools is not False,
        cost_class="own-key" if model.remote else None,
        pricing=model.pricing if endpoint.cost_class in METERED else None,
    )


async def _version(endpoint: Endpoint) -> str | None:
    if endpoint.provider.adapter == "ollama":
        with contextlib.suppress(ModelError, ConfigError):
            async with contextlib.aclosing(ProviderConnection(endpoint)) as connection:
                return str(get_path(await connection.fetch("^/api/version", seconds=2), "version"))
    return None
