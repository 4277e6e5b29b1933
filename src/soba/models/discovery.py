"""Discovering which models an endpoint serves, with their limits and capabilities."""

import asyncio
import re
from collections.abc import Collection
from contextlib import aclosing, suppress
from typing import Any

from soba.config.endpoint import ProviderEndpoint
from soba.config.presets import HOSTED_PRESETS, built_in_id
from soba.config.provider_traits import traits_for
from soba.config.providers import VENDORS
from soba.config.settings import ProviderDefinition
from soba.core.errors import ConfigError, ModelError
from soba.core.models import ReasoningSupport
from soba.models.connection import ProviderHttpClient
from soba.models.listing import (
    ListedModel,
    first_positive_int,
    get_list,
    get_path,
    known_efforts,
    ollama_reasoning,
    parse_listing,
)
from soba.models.model_info import find_embedding_definition
from soba.models.profiles import find_profile

_TIMEOUT_SECONDS = 5

# Ollama allocates the whole window at once, and a model's trained size can take tens of gigabytes.
_OLLAMA_WINDOW = 32_768
_OLLAMA_DEFAULT_WINDOW = 4096

_cache: dict[tuple[ProviderDefinition, str | None], list[ListedModel]] = {}


async def discover_models(
    connection: ProviderHttpClient, *, refresh: bool = False, expected: Collection[str] = ()
) -> list[ListedModel]:
    """As `discover_all_models`, without the models that make embeddings."""
    listing = await discover_all_models(connection, refresh=refresh, expected=expected)
    return chat_models(connection.endpoint, listing)


def chat_models(endpoint: ProviderEndpoint, listing: list[ListedModel]) -> list[ListedModel]:
    """Leave out the models that the listing or the user's definition says make embeddings."""
    return [m for m in listing if not (m.embeds or find_embedding_definition(endpoint, m.id))]


async def discover_embedding_listing(connection: ProviderHttpClient) -> list[ListedModel]:
    """List the embedding models of a provider that has a route for them. It never raises."""
    route = traits_for(connection.endpoint.provider).embedding_listing
    entries = get_list(await _fetch_or_none(connection, route), "data") if route else []
    models = (parse_listing(entry) for entry in entries if isinstance(get_path(entry, "id"), str))
    return [model for model in models if model.embeds]


async def discover_all_models(
    connection: ProviderHttpClient, *, refresh: bool = False, expected: Collection[str] = ()
) -> list[ListedModel]:
    """List the endpoint's models, cached for the life of the process. Raises ModelError.

    A cached list is not used if it lacks a model that has one of the `expected` ids.
    """
    provider = connection.endpoint.provider
    if provider.cloud:  # Bedrock and Vertex AI have no such list, and Azure's lacks deployments
        return []
    key = (provider, connection.endpoint.key)
    if expected and not any(model.id in expected for model in _cache.get(key, ())):
        refresh = True
    if refresh or key not in _cache:
        if connection.endpoint.key_command:
            from soba.models.key_command import fetch_key_early

            await fetch_key_early(connection.endpoint)
        try:
            async with asyncio.timeout(2 * _TIMEOUT_SECONDS):
                _cache[key] = await (
                    _list_ollama_models if provider.adapter == "ollama" else _list_models
                )(connection)
        except TimeoutError as error:
            raise ModelError("timeout", "it took too long") from error
    return _cache[key]


async def _list_models(connection: ProviderHttpClient) -> list[ListedModel]:
    provider = connection.endpoint.provider
    route = "^/v1/models?limit=1000" if provider.adapter == "anthropic" else "/models"
    answer = await connection.fetch(route, seconds=_TIMEOUT_SECONDS)
    entries = answer if isinstance(answer, list) else get_path(answer, "data")
    if not isinstance(entries, list):
        raise ModelError("bad_response", "its answer is not a list of models")
    name = built_in_id(provider)
    models = []
    for entry in entries:
        if isinstance(get_path(entry, "id"), str):
            model = parse_listing(entry)
            if name in HOSTED_PRESETS and not (model.embeds or _can_chat(entry)):
                if not ((profile := find_profile(name, model.id)) and profile.embeds):
                    continue
                model.embeds = True
            models.append(model)
    if provider.id == "gemini":
        for model in models:
            model.id = model.id.removeprefix("models/")
    if name == "lmstudio":
        return await _lm_studio_models(connection, models)
    may_be_local = name not in VENDORS or name == "openai"
    is_llama_cpp = any(get_path(entry, "owned_by") == "llamacpp" for entry in entries)
    has_more_to_say = is_llama_cpp or not all(model.context_window for model in models)
    if may_be_local and not connection.is_vendor_url and has_more_to_say:
        await _fill_from_local_server(connection, models)
    return models


def _can_chat(entry: Any) -> bool:
    """False for what Together or Mistral lists for images, speech or embeddings."""
    other_kinds = ("image", "video", "audio", "transcribe", "embedding", "moderation", "rerank")
    if get_path(entry, "type") in other_kinds:
        return False
    return get_path(entry, "capabilities.completion_chat") is not False


async def _fetch_or_none(connection: ProviderHttpClient, route: str, body: Any = None) -> Any:
    with suppress(ModelError):
        return await connection.fetch(route, body, seconds=_TIMEOUT_SECONDS / 2)
    return None


async def _fill_from_local_server(
    connection: ProviderHttpClient, models: list[ListedModel]
) -> None:
    """Fill in context windows from the native routes of llama.cpp, LM Studio or Ollama.

    These servers can leave the window in force, and what a model can take, out of `/models`.
    """
    routes = ("^/props", "^/api/v1/models", "^/api/ps")
    llama, studio, ollama = await asyncio.gather(*(_fetch_or_none(connection, r) for r in routes))
    for model in models:
        if window := first_positive_int(llama, "default_generation_settings.n_ctx"):
            model.context_window = window
            model.may_ignore_tools = get_path(llama, "chat_template_caps.supports_tools") is False
            if isinstance(vision := get_path(llama, "modalities.vision"), bool):
                model.vision = vision
        elif entry := _find_entry(studio, "key", model.id):
            _fill_from_lm_studio(model, entry)
        elif isinstance(get_path(ollama, "models"), list):
            window = first_positive_int(_find_entry(ollama, "name", model.id), "context_length")
            model.context_window, model.guessed = window or _OLLAMA_DEFAULT_WINDOW, not window


def _find_entry(answer: Any, key: str, name: str) -> Any:
    return next(
        (entry for entry in get_list(answer, "models") if get_path(entry, key) == name), None
    )


def _fill_from_lm_studio(model: ListedModel, entry: dict[str, Any]) -> None:
    loaded = [
        first_positive_int(instance, "config.context_length")
        for instance in get_list(entry, "loaded_instances")
    ]
    published = first_positive_int(entry, "max_context_length")
    model.context_window = min(filter(None, loaded), default=published)
    model.vision = get_path(entry, "capabilities.vision")
    if levels := known_efforts(get_list(entry, "capabilities.reasoning.allowed_options")):
        model.reasoning = ReasoningSupport("effort", levels)


async def _lm_studio_models(
    connection: ProviderHttpClient, models: list[ListedModel]
) -> list[ListedModel]:
    """Describe LM Studio's models: first those in memory, then those trained for tools."""
    native = await _fetch_or_none(connection, "^/api/v1/models")
    # Versions before 0.4 have only the older route.
    has_native = get_list(native, "models")
    older = None if has_native else await _fetch_or_none(connection, "^/api/v0/models")
    ranks = {}
    for model in models:
        if entry := _find_entry(native, "key", model.id):
            _fill_from_lm_studio(model, entry)
            loaded = bool(get_list(entry, "loaded_instances"))
            for_tools = bool(get_path(entry, "capabilities.trained_for_tool_use"))
        else:
            entry = next(
                (e for e in get_list(older, "data") if get_path(e, "id") == model.id), None
            )
            window = first_positive_int(entry, "loaded_context_length", "max_context_length")
            model.context_window = window or model.context_window
            loaded = get_path(entry, "state") == "loaded"
            for_tools = "tool_use" in get_list(entry, "capabilities")
        model.embeds = get_path(entry, "type") in ("embedding", "embeddings")
        ranks[model.id] = (not loaded, not for_tools)
    return sorted(models, key=lambda one: ranks[one.id])


async def _list_ollama_models(connection: ProviderHttpClient) -> list[ListedModel]:
    """List the models that Ollama has pulled, with those in memory first."""
    tags = await connection.fetch("^/api/tags", seconds=_TIMEOUT_SECONDS)
    if not isinstance(tags, dict) or "models" not in tags:
        raise ModelError("bad_response", "its answer is not Ollama's")
    pulled = [
        entry for entry in get_list(tags, "models") if isinstance(get_path(entry, "name"), str)
    ]
    running, *all_details = await asyncio.gather(
        _fetch_or_none(connection, "^/api/ps"),
        *(_fetch_or_none(connection, "^/api/show", {"model": entry["name"]}) for entry in pulled),
    )
    models = [
        _ollama_model(entry, details, _find_entry(running, "name", entry["name"]))
        for entry, details in zip(pulled, all_details, strict=True)
    ]
    return sorted(models, key=lambda model: not _find_entry(running, "name", model.id))


def _ollama_model(entry: dict[str, Any], details: Any, loaded: Any) -> ListedModel:
    info = get_path(details, "model_info")
    sizes = info if isinstance(info, dict) else {}
    key = f"{sizes.get('general.architecture')}.context_length"
    trained = sizes[key] if type(sizes.get(key)) is int else None
    remote = bool(entry.get("remote_host") or get_path(details, "remote_host"))
    window = trained
    if chosen := re.search(r"^num_ctx\s+(\d+)", str(get_path(details, "parameters")), re.MULTILINE):
        window = int(chosen[1])  # set by the user in the Modelfile
    elif trained and not remote:
        window = max(_OLLAMA_WINDOW, first_positive_int(loaded, "context_length") or 0)
    capabilities = get_list(details, "capabilities")
    return ListedModel(
        id=entry["name"],
        context_window=min(filter(None, [window, trained]), default=None),
        reasoning=ollama_reasoning(details),
        tools="tools" in capabilities if capabilities else None,
        vision="vision" in capabilities if capabilities else None,
        remote=remote,
        embeds="embedding" in capabilities and "completion" not in capabilities,
    )


async def server_version(endpoint: ProviderEndpoint) -> str | None:
    """The version of an endpoint's server, if its wire can tell. It never raises."""
    if endpoint.provider.adapter == "ollama":
        with suppress(ModelError, ConfigError):
            async with aclosing(ProviderHttpClient(endpoint)) as connection:
                return str(get_path(await connection.fetch("^/api/version", seconds=2), "version"))
    return None
