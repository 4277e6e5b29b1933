"""Which runtime the configuration asks for, or with nothing configured, the first that can work."""

import contextlib
from typing import get_args

from soba.config.endpoint import Endpoint, configured_provider_id, find_endpoint
from soba.config.loader import Config, Source
from soba.config.providers import AGENTS, EMBEDDED, OLLAMA, VENDORS, all_providers
from soba.config.settings import ProviderDefinition
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError, ModelError, NothingConfigured
from soba.core.events import Emit, Notice
from soba.models import profiles
from soba.models.catalog import find_listed
from soba.models.connection import ProviderConnection
from soba.models.discovery import discover
from soba.runtimes.base import Runtime
from soba.runtimes.model_runtime import ModelRuntime

_HOW_TO_SET_UP = """\
No model is set up. Any one of these does it:
  soba login PROVIDER               save a key for {vendors}
  export OPENAI_API_KEY=...         or another provider's variable (see: soba provider list)
  ollama pull MODEL                 a model that can call tools, with Ollama running
  soba --base-url URL "task"        any Chat Completions endpoint
  soba --runtime claude-code "task" or codex, if you have it and are signed in
  soba --provider embedded "task"   a small model on this machine, with no key (downloads 6 GB)"""


async def open_runtime(
    config: Config, notify: Emit, stream: bool, chosen: tuple[str, str | None] | None = None
) -> Runtime:
    """`chosen` is a runtime and a model that take the place of the configured ones."""
    chosen = chosen or _configured_agent(config)
    if chosen and chosen[0] in AGENTS:
        from soba.runtimes.agents.runtime import AgentRuntime

        return await AgentRuntime.open(config, *chosen, notify)
    if chosen:
        endpoint = find_endpoint(config, chosen[0])
        return await ModelRuntime.open(config, endpoint, notify, stream, chosen[1])
    known = all_providers(config.settings.registry)
    if (wanted := config.settings.runtime) and wanted not in (*known, *AGENTS):
        hint = did_you_mean(wanted, [*AGENTS, *known])
        raise ConfigError(f"There is no runtime `{wanted}`.{hint}")
    if provider := configured_provider_id(config):
        return await ModelRuntime.open(config, find_endpoint(config, provider), notify, stream)
    endpoint, model, reason = await _first_available(config)
    runtime = await ModelRuntime.open(config, endpoint, notify, stream, model)
    unused = " The key that you gave names no provider, so it is unused." * bool(config.given_keys)
    notify(Notice(code="chosen", message=f"Using {runtime.id}/{runtime.model}: {reason}.{unused}"))
    return runtime


def is_known_to_serve(provider: ProviderDefinition, model: str) -> bool:
    """Without asking it."""
    defined = (entry.id for entry in provider.models)
    return provider.id in profiles.vendors_of(model) or model in defined


def _configured_agent(config: Config) -> tuple[str, str | None] | None:
    """A later layer's choice wins, and an earlier layer's model was not meant for the agent."""
    settings, layers = config.settings, get_args(Source)

    def rank(key: str) -> int:
        return layers.index(config.sources.get(key, "default"))

    prefix, _, rest = (settings.model or "").partition("/")
    elsewhere = max(rank("provider"), rank("baseUrl"))
    if (
        prefix in AGENTS
        and config.sources["model"] != "workspace"
        and rank("model") >= max(elsewhere, rank("runtime"))
    ):
        return prefix, rest or None
    if settings.runtime not in AGENTS or rank("runtime") < elsewhere:
        return None
    meant = rank("model") >= rank("runtime") and prefix not in all_providers(settings.registry)
    return settings.runtime, settings.model if meant and config.sources[
        "model"
    ] != "workspace" else None


async def _first_available(config: Config) -> tuple[Endpoint, str | None, str]:
    settings = config.settings
    # A workspace's model must not decide who is sent the workspace.
    named = settings.model if config.sources.get("model") != "workspace" else None
    own = [find_endpoint(config, provider.id) for provider in settings.registry.custom_providers]
    keyed = [endpoint for name in VENDORS if (endpoint := find_endpoint(config, name)).key]
    for endpoint in [*own, *keyed] if named else ():
        if is_known_to_serve(endpoint.provider, named or ""):
            return endpoint, None, "it serves that model"
    if keyed:
        return keyed[0], None, f"there is a key in {keyed[0].key_source}"

    ollama = find_endpoint(config, OLLAMA)
    with contextlib.suppress(ModelError):
        async with contextlib.aclosing(ProviderConnection(ollama)) as connection:
            listing = await discover(connection)
        if find_listed(ollama, named or "", listing) or any(
            model.tools and not model.remote for model in listing
        ):
            return ollama, None, "Ollama is running"

    from soba.models import embedded

    if ready := embedded.downloaded(config.home.models):
        model = None if settings.model or embedded.DEFAULT_MODEL in ready else ready[0]
        if not named or named in ready:
            return find_endpoint(config, EMBEDDED), model, "it is downloaded"
    if usable := [endpoint for endpoint in own if not endpoint.lacks_key]:
        return usable[0], None, "it is the first of your own providers"
    if config.given_keys:
        raise ConfigError("A key is given, but not whose it is. Add --provider or --base-url.")
    raise NothingConfigured(_HOW_TO_SET_UP.format(vendors=", ".join(VENDORS)))
