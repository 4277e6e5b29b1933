"""Listing the models of every provider that is ready for use."""

import asyncio
import contextlib

from msgspec import Struct
from msgspec.structs import replace

from soba.config.endpoint import ProviderEndpoint, configured_provider_id, find_endpoint
from soba.config.loader import Config
from soba.config.preset_use import has_own_set_up
from soba.config.presets import is_local_server
from soba.config.providers import EMBEDDED, all_providers
from soba.core.errors import ConfigError, ModelError
from soba.models.connection import ProviderHttpClient
from soba.models.discovery import discover_all_models, discover_embedding_listing
from soba.models.listing import ListedModel
from soba.models.model_info import ModelInfo, find_listing, resolve_model_info
from soba.routing.preset_selection import available_presets, located, unnamed_ids


class ProviderModelList(Struct, frozen=True):
    """The models of one provider: those that the user defined, and those that it lists."""

    endpoint: ProviderEndpoint
    models: list[ModelInfo]
    problem: ConfigError | ModelError | None = None
    """Why the endpoint listed nothing. `models` still has those that the user defined."""
    embedding_models: list[ModelInfo] = []
    """The models that make embeddings, none of which is among `models`."""


def ready_endpoints(config: Config, *, search: bool = False) -> list[ProviderEndpoint]:
    """Return the endpoints that have a key or need none, the configured one first.

    Beside a set-up of the user's own, the presets that it does not name are left out, unless
    `search` says that the user has asked what there is.
    """
    skipped = unnamed_ids(config)
    if search or not has_own_set_up(config.settings):
        skipped -= {endpoint.provider.id for endpoint in available_presets(config)}
    ids = dict.fromkeys(
        filter(None, [configured_provider_id(config), *all_providers(config.settings.registry)])
    )
    endpoints = (find_endpoint(config, name) for name in ids if name not in skipped)
    return [endpoint for endpoint in endpoints if not endpoint.lacks_key]


def is_absent_server(config: Config, found: ProviderModelList) -> bool:
    """Whether this is only a search for a local server that found none, which is no failure."""
    provider = found.endpoint.provider
    return bool(found.problem) and is_local_server(provider) and provider.id in unnamed_ids(config)


async def list_all_models(config: Config, *, refresh: bool = False) -> list[ProviderModelList]:
    """List the models of every ready provider, concurrently."""
    active = configured_provider_id(config)
    requests = (
        list_provider_models(
            config, replace(one, in_use=one.provider.id == active), refresh=refresh
        )
        for one in ready_endpoints(config, search=True)
    )
    return [one for one in await asyncio.gather(*requests) if not is_absent_server(config, one)]


async def list_provider_models(
    config: Config, endpoint: ProviderEndpoint, *, refresh: bool = False, embeddings: bool = False
) -> ProviderModelList:
    """List one provider's models, bypassing the cache if `refresh`.

    A failure to list them is returned as `problem`, not raised. Embedding models that take a
    request of their own to list are left out unless `embeddings` is set.
    """
    provider = endpoint.provider
    configured = provider.id == configured_provider_id(config)
    window = config.settings.window_override if configured else None
    listing: list[ListedModel] = []
    problem = None
    if provider.id == EMBEDDED:
        from soba.models import embedded

        names = [embedded.DEFAULT_MODEL, *embedded.downloaded(config.home.models)]
        listing = [ListedModel(id=name, context_window=embedded.DEFAULT_WINDOW) for name in names]
    else:
        try:
            endpoint.require_key()
            endpoint = await located(config, endpoint, named=configured)
            async with contextlib.aclosing(ProviderHttpClient(endpoint)) as connection:
                listing = await discover_all_models(connection, refresh=refresh)
                if embeddings:
                    listing = [*listing, *await discover_embedding_listing(connection)]
        except (ConfigError, ModelError) as error:
            problem = error
    ids = [*(model.id for model in provider.models), *(entry.id for entry in listing)]
    ids = ids or list(filter(None, [provider.default_model]))
    ids += [
        one.id for one in provider.embedding_models if not find_listing(endpoint, one.id, listing)
    ]
    found = [resolve_model_info(endpoint, model, listing, window) for model in dict.fromkeys(ids)]
    models = [model for model in found if not model.embeds]
    return ProviderModelList(endpoint, models, problem, [one for one in found if one.embeds])
