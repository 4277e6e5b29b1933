"""Asking an endpoint which models it serves, and what it knows of them."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from soba.config.providers import VENDORS
from soba.core.errors import ModelError
from soba.core.models import ReasoningSupport
from soba.models.connection import ProviderConnection
from soba.models.listing import ModelListing, efforts, first_count, get_path, items, listed

_SECONDS = 5

# Ollama allocates the whole window at once, and a model's trained size can take tens of gigabytes.
_OLLAMA_WINDOW = 32_768
_OLLAMA_OWN_WINDOW = 4096

_cache: dict[tuple[str, str, str | None], list[ModelListing]] = {}


async def discover(connection: ProviderConnection, *, refresh: bool = False) -> list[ModelListing]:
    """The endpoint's models, remembered for the process. Raises ModelError."""
    provider = connection.endpoint.provider
    key = (provider.adapter, provider.base_url, connection.endpoint.key)
    if refresh or key not in _cache:
        try:
            async with asyncio.timeout(2 * _SECONDS):
                _cache[key] = await (_ollama if provider.adapter == "ollama" else _list)(connection)
        except TimeoutError as error:
            raise ModelError("timeout", "it took too long") from error
    return _cache[key]


async def _list(connection: ProviderConnection) -> list[ModelListing]:
    provider = connection.endpoint.provider
    route = "^/v1/models?limit=1000" if provider.adapter == "anthropic" else "/models"
    answer = await connection.fetch(route, seconds=_SECONDS)
    entries = answer if isinstance(answer, list) else get_path(answer, "data")
    if not isinstance(entries, list):
        raise ModelError("bad_response", "its answer is not a list of models")
    models = [listed(entry) for entry in entries if isinstance(get_path(entry, "id"), str)]
    if provider.id == "gemini":
        for model in models:
            model.id = model.id.removeprefix("models/")
    may_be_local = provider.id not in VENDORS or provider.id == "openai"
    if may_be_local and not connection.at_vendor and not all(m.context_window for m in models):
        await _ask_local_server(connection, models)
    return models


async def _optional(connection: ProviderConnection, route: str, body: Any = None) -> Any:
    with suppress(ModelError):
        return await connection.fetch(route, body, seconds=_SECONDS / 2)
    return None


async def _ask_local_server(connection: ProviderConnection, models: list[ModelListing]) -> None:
    """Fill in the window in force, which these servers give only on routes of their own."""
    routes = ("^/props", "^/api/v1/models", "^/api/ps")
    llama, studio, ollama = await asyncio.gather(*(_optional(connection, r) for r in routes))
    for model in models:
        if window := first_count(llama, "default_generation_settings.n_ctx"):
            model.context_window = window
        elif entry := _named(studio, "key", model.id):
            _take_from_lm_studio(model, entry)
        elif isinstance(get_path(ollama, "models"), list):
            window = first_count(_named(ollama, "name", model.id), "context_length")
            model.context_window, model.guessed = window or _OLLAMA_OWN_WINDOW, not window


def _named(answer: Any, key: str, name: str) -> Any:
    return next((entry for entry in items(answer, "models") if get_path(entry, key) == name), None)


def _take_from_lm_studio(model: ModelListing, entry: dict[str, Any]) -> None:
    loaded = [first_count(one, "config.context_length") for one in items(entry, "loaded_instances")]
    published = first_count(entry, "max_context_length")
    model.context_window = min(filter(None, loaded), default=published)
    model.vision = get_path(entry, "capabilities.vision")
    if levels := efforts(items(entry, "capabilities.reasoning.allowed_options")):
        model.reasoning = ReasoningSupport("effort", levels)


async def _ollama(connection: ProviderConnection) -> list[ModelListing]:
    """The models that are pulled, those in memory first."""
    tags = await connection.fetch("^/api/tags", seconds=_SECONDS)
    if not isinstance(tags, dict) or "models" not in tags:
        raise ModelError("bad_response", "its answer is not Ollama's")
    pulled = [entry for entry in items(tags, "models") if isinstance(get_path(entry, "name"), str)]
    running, *details = await asyncio.gather(
        _optional(connection, "^/api/ps"),
        *(_optional(connection, "^/api/show", {"model": entry["name"]}) for entry in pulled),
    )
    models = [
        _ollama_model(entry, shown, _named(running, "name", entry["name"]))
        for entry, shown in zip(pulled, details, strict=True)
        if items(shown, "capabilities") != ["embedding"]
    ]
    return sorted(models, key=lambda model: not _named(running, "name", model.id))


def _ollama_model(entry: dict[str, Any], shown: Any, loaded: Any) -> ModelListing:
    info = get_path(shown, "model_info")
    sizes = info if isinstance(info, dict) else {}
    key = f"{sizes.get('general.architecture')}.context_length"
    trained = sizes[key] if type(sizes.get(key)) is int else None
    remote = bool(entry.get("remote_host") or get_path(shown, "remote_host"))
    window = trained
    if chosen := re.search(r"^num_ctx\s+(\d+)", str(get_path(shown, "parameters")), re.MULTILINE):
        window = int(chosen[1])  # its owner's choice, in the Modelfile
    elif trained and not remote:
        window = max(_OLLAMA_WINDOW, first_count(loaded, "context_length") or 0)
    can = items(shown, "capabilities")
    return ModelListing(
        id=entry["name"],
        context_window=min(filter(None, [window, trained]), default=None),
        reasoning=ReasoningSupport("toggle" if "thinking" in can else "none") if can else None,
        tools="tools" in can if can else None,
        vision="vision" in can if can else None,
        remote=remote,
    )
