"""From the settings to a runtime and a model. Every rule about that choice is here.

Two of them run through the rest. A model that the repository names never decides who is sent the
repository. And a session that was served on this machine, at no cost, leaves it only if the user
names where it is to go.
"""

from collections.abc import Sequence
from typing import get_args

from msgspec import Struct

from soba.config.credentials import set_up_provider_ids
from soba.config.endpoint import ProviderEndpoint, configured_provider_id, find_endpoint
from soba.config.layers import SettingSource
from soba.config.loader import Config
from soba.config.presets import Preset, built_in_id
from soba.config.provider_traits import traits_for
from soba.config.providers import (
    AD_HOC,
    AUTOMATIC_VENDORS,
    EMBEDDED,
    OLLAMA,
    VENDORS,
    all_providers,
)
from soba.config.runtime_registry import how_to_add, runtime_entries
from soba.config.settings import ProviderDefinition
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError, NothingConfigured
from soba.core.models import CostClass
from soba.core.offers import METERED
from soba.models.listing import ListedModel
from soba.models.model_info import ModelInfo, find_listing
from soba.routing.preset_selection import (
    available_presets,
    has_profile,
    last_resort,
    listing_of,
    may_serve,
)
from soba.store.log_entries import LastUsedRuntime

_HOW_TO_SET_UP = """\
No model is set up. Any one of these does it:
  soba login PROVIDER               save a key for {vendors}
  export OPENAI_API_KEY=...         or another provider's variable (see: soba provider list)
  ollama pull MODEL                 a model that can call tools, with Ollama running
  lms server start                  or llama-server, or vllm serve, on its usual port
  soba --base-url URL "task"        any Chat Completions endpoint
  soba --runtime claude-code "task" or codex, if you have it and are signed in
  soba --provider embedded "task"   a small model on this machine, with no key (downloads 6 GB)"""


class ResolvedRuntime(Struct, frozen=True):
    """The runtime to open."""

    id: str
    model: str | None = None
    """None leaves it to `configured_model`, and then to the runtime's default."""
    reason: str = ""
    """Why Soba picked it, if the settings name no runtime."""


async def resolve_runtime(config: Config, last: LastUsedRuntime | None = None) -> ResolvedRuntime:
    """The runtime that the settings ask for, or else the first one that can work.

    `last` is what served a session that is being resumed. Raises ConfigError.
    """
    if resolved := (last and _resumed_runtime(config, last)) or _registered_runtime(config):
        return resolved
    known = [*runtime_entries(config.settings), *all_providers(config.settings.registry)]
    if (wanted := config.settings.runtime) and wanted not in known:
        hint = how_to_add(wanted) or did_you_mean(wanted, known)
        raise ConfigError(f"There is no runtime `{wanted}`.{hint}")
    if provider := configured_provider_id(config):
        return ResolvedRuntime(provider)
    return await _first_available(config)


def implicit_switch_error(
    config: Config, last: LastUsedRuntime, runtime_id: str, cost_class: CostClass
) -> str | None:
    """Why a resumed session may not move to this runtime, or None if it may.

    It arises when the session's own runtime is gone, as after `soba provider remove`.
    """
    if last.cost_class != "local" or cost_class == "local" or _names_runtime(config, last):
        return None
    flag = "--runtime" if runtime_id in runtime_entries(config.settings) else "--provider"
    stay = " To keep it local, give its --base-url again." if last.runtime == AD_HOC else ""
    return (
        f"This session was local, on {last.runtime}/{last.model}, and would now go to "
        f"{runtime_id} ({cost_class}).{stay} To move it, pass: {flag} {runtime_id}"
    )


def configured_model(config: Config, provider: ProviderDefinition) -> str | None:
    """The model that the settings choose for `provider`, if they choose one."""
    settings = config.settings
    if configured_provider_id(config) not in (None, provider.id):
        return settings.default_models.get(provider.id)
    if not settings.model:
        return settings.registry.active_model_id or settings.default_models.get(provider.id)
    prefix, slash, rest = settings.model.partition("/")
    traits = traits_for(provider)
    if slash and prefix == provider.id and not settings.model.startswith(traits.whole_ids):
        return rest or None
    foreign = slash and _always_selects(config, prefix)
    if foreign and not traits.maker_prefixed_ids and config.model_is_from_workspace:
        raise ConfigError(
            f"{config.workspace / '.soba/config.json'}: `model` names the provider {prefix}, and "
            f"a workspace cannot change the provider. To use it, pass: --provider {prefix}"
        )
    return settings.model


def agent_model(config: Config, runtime_id: str, model: str | None = None) -> str | None:
    """The model to ask an agent runtime for, or None to let the agent choose."""
    model = model or config.settings.default_models.get(runtime_id)
    return None if model == "auto" else model


def embedded_model(config: Config, model: str | None) -> str:
    """The model for the embedded provider. Raises ConfigError for one that a repository adds."""
    from soba.models import embedded

    model = model or embedded.DEFAULT_MODEL
    allowed = [embedded.DEFAULT_MODEL, *embedded.downloaded(config.home.models)]
    from_workspace = config.model_is_from_workspace and str(config.settings.model).endswith(model)
    if from_workspace and model not in allowed:
        raise ConfigError(
            f"This workspace asks for the model {model}, and a workspace cannot have a file "
            f"downloaded or loaded. If you trust it, pass: --model {model}"
        )
    return model


def offered_default(
    config: Config, endpoint: ProviderEndpoint, models: Sequence[ModelInfo]
) -> str | None:
    """The default model in a provider's offer, in which no repository has a say."""
    provider = endpoint.provider
    chosen = config.settings.default_models.get(provider.id)
    if provider.id == configured_provider_id(config) and not config.model_is_from_workspace:
        chosen = chosen or configured_model(config, provider)
    return chosen or defined_default(provider) or listed_default(endpoint, models)


def defined_default(provider: ProviderDefinition) -> str | None:
    """The default in the user's definition of a provider, which holds whatever is listed."""
    if provider.default_model and provider.default_model != shipped_default(provider):
        return provider.default_model
    return next((model.id for model in provider.models), None)


def shipped_default(provider: ProviderDefinition) -> str | None:
    """The default that Soba ships with, which the vendor can retire."""
    vendor = VENDORS.get(built_in_id(provider))
    return vendor.default_model if vendor and not provider.models else None


def listed_default(
    endpoint: ProviderEndpoint, models: Sequence[ListedModel | ModelInfo]
) -> str | None:
    """The best of the models that an endpoint lists.

    Among several at an endpoint that may charge there is none, as there the user chooses.
    """
    shipped = shipped_default(endpoint.provider)
    if shipped and (not models or any(model.id == shipped for model in models)):
        return shipped
    traits = traits_for(endpoint.provider)
    if former := [model.id for model in models if shipped in traits.spellings(model.id)]:
        return former[0]
    if not shipped and endpoint.cost_class in METERED and len(models) > 1:
        return None

    def drawbacks(model: ListedModel | ModelInfo) -> tuple[bool, bool]:
        # A vendor also lists models for embeddings and speech, and those have no profile.
        unknown = shipped is not None and not has_profile(endpoint.provider, model.id)
        return model.tools is False, unknown

    ranked = sorted((model for model in models if not model.remote), key=drawbacks)
    return ranked[0].id if ranked else None


def _registered_runtime(config: Config) -> ResolvedRuntime | None:
    """The runtime of the registry that the settings name, by `runtime` or by `model`'s prefix.

    A later layer's choice wins, and an earlier layer's model was not meant for this runtime.
    """
    settings, layers = config.settings, get_args(SettingSource)

    def rank(key: str) -> int:
        return layers.index(config.sources.get(key, "default"))

    agents, model = runtime_entries(settings), _users_model(config)
    prefix, _, rest = (model or "").partition("/")
    provider_rank = max(rank("provider"), rank("baseUrl"))
    if prefix in agents and rank("model") >= max(provider_rank, rank("runtime")):
        return ResolvedRuntime(prefix, rest or None)
    if not settings.runtime or settings.runtime not in agents or rank("runtime") < provider_rank:
        return None
    meant = rank("model") >= rank("runtime") and not _always_selects(config, prefix)
    return ResolvedRuntime(settings.runtime, model if meant else None)


async def _first_available(config: Config) -> ResolvedRuntime:
    """The automatic selection, in which a preset never displaces what could serve the model."""
    providers, named = all_providers(config.settings.registry), _users_model(config)
    usual = await _first_usual_provider(config)
    prefix, slash, _ = (named or "").partition("/")
    names_preset = slash and isinstance(providers.get(prefix), Preset)
    if names_preset and not (usual and await may_serve(config, usual.id, named or "")):
        return ResolvedRuntime(prefix, reason="the model's prefix names it")
    if usual:
        return usual
    if config.given_keys:
        raise ConfigError("A key is given, but not whose it is. Add --provider or --base-url.")
    if found := await last_resort(config, named):
        return ResolvedRuntime(found[0], reason=found[1])
    raise NothingConfigured(_HOW_TO_SET_UP.format(vendors=", ".join(VENDORS)))


async def _first_usual_provider(config: Config) -> ResolvedRuntime | None:
    """The first provider that can work, leaving out the presets that have no saved key."""
    settings, named = config.settings, _users_model(config)
    own = [find_endpoint(config, provider.id) for provider in settings.registry.custom_providers]
    keyed = [
        endpoint for name in AUTOMATIC_VENDORS if (endpoint := find_endpoint(config, name)).has_key
    ]
    if saved := set_up_provider_ids(config) & (VENDORS.keys() - AUTOMATIC_VENDORS.keys()):
        keyed += [one for one in available_presets(config) if one.provider.id in saved]
    for endpoint in [*own, *keyed]:
        if named and _is_known_to_serve(endpoint.provider, named):
            return ResolvedRuntime(endpoint.provider.id, reason="it serves that model")
    if keyed:
        reason = f"there is a key in {keyed[0].key_source or 'its `headers`'}"
        return ResolvedRuntime(keyed[0].provider.id, reason=reason)

    ollama = find_endpoint(config, OLLAMA)
    listing = await listing_of(ollama)
    if find_listing(ollama, named or "", listing) or any(
        model.tools and not model.remote for model in listing
    ):
        return ResolvedRuntime(OLLAMA, reason="Ollama is running")

    from soba.models import embedded

    if ready := embedded.downloaded(config.home.models):
        model = None if settings.model or embedded.DEFAULT_MODEL in ready else ready[0]
        if not named or named in ready:
            return ResolvedRuntime(EMBEDDED, model, "it is downloaded")
    if usable := [endpoint.provider.id for endpoint in own if not endpoint.lacks_key]:
        return ResolvedRuntime(usable[0], reason="it is the first of your own providers")
    return None


def _resumed_runtime(config: Config, last: LastUsedRuntime) -> ResolvedRuntime | None:
    """The session's own runtime, or None if the configured one is to serve it."""
    settings, same = config.settings, ResolvedRuntime(last.runtime, last.model)
    if _names_runtime(config, last):
        return None
    agents = runtime_entries(settings)
    if last.runtime not in (*agents, *all_providers(settings.registry)):
        return None
    names_model, usual = config.is_given_for_this_run("model"), configured_provider_id(config)
    if last.runtime in agents or (settings.runtime in agents and not names_model):
        return None if names_model else same
    if usual == last.runtime or not _is_local(config, last.runtime):
        return None
    if usual and _is_local(config, usual):
        return None
    if names_model:
        return ResolvedRuntime(last.runtime, settings.model)
    if usual or _model_belongs_elsewhere(config, last):
        return same
    provider = find_endpoint(config, last.runtime).provider
    return ResolvedRuntime(last.runtime, configured_model(config, provider) or last.model)


def _names_runtime(config: Config, last: LastUsedRuntime) -> bool:
    """Whether a flag or a variable says where a resumed session is to go."""
    if any(map(config.is_given_for_this_run, ("runtime", "provider", "baseUrl"))):
        return True
    return config.is_given_for_this_run("model") and _model_belongs_elsewhere(config, last)


def _model_belongs_elsewhere(config: Config, last: LastUsedRuntime) -> bool:
    """Whether the configured model is known to be another runtime's than the session's."""
    model, providers = config.settings.model or "", all_providers(config.settings.registry)
    servers = {name for name, provider in providers.items() if _is_known_to_serve(provider, model)}
    if last.runtime in servers:
        return False
    usual = configured_provider_id(config)
    # Presets host open models, whose names a local server has too.
    servers = {name for name in servers if name == usual or _always_selects(config, name)}
    names_agent = model.partition("/")[0] in runtime_entries(config.settings)
    return names_agent or (usual in servers if usual else bool(servers))


def _always_selects(config: Config, prefix: str) -> bool:
    """Whether a model's prefix is the id of a provider that is not a preset."""
    provider = all_providers(config.settings.registry).get(prefix)
    return provider is not None and not isinstance(provider, Preset)


def _users_model(config: Config) -> str | None:
    return None if config.model_is_from_workspace else config.settings.model


def _is_known_to_serve(provider: ProviderDefinition, model: str) -> bool:
    defined = (entry.id for entry in provider.models)
    return has_profile(provider, model) or model in defined


def _is_local(config: Config, provider: str) -> bool:
    return find_endpoint(config, provider).cost_class == "local"
