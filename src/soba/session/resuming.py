"""Which runtime a saved session goes on with, when no wish decides that.

What was kept on this machine, at no cost, leaves it only if someone names where it is to go.
"""

from soba.config.endpoint import configured_provider_id, find_endpoint, named_model
from soba.config.loader import Config
from soba.config.providers import AD_HOC, AGENTS, all_providers
from soba.runtimes.base import Runtime
from soba.runtimes.factory import is_known_to_serve
from soba.store.log_entries import ServedBy


def own_runtime(config: Config, last: ServedBy) -> tuple[str, str | None] | None:
    """The session's own runtime and a model for it, or None if the configured ones serve."""
    if _names_runtime(config, last):
        return None
    if last.runtime not in (*AGENTS, *all_providers(config.settings.registry)):
        return None
    named, usual = _is_named(config, "model"), configured_provider_id(config)
    if last.runtime in AGENTS or (config.settings.runtime in AGENTS and not named):
        return None if named else (last.runtime, last.model)
    if usual == last.runtime or not _is_local(config, last.runtime):
        return None
    if usual and _is_local(config, usual):
        return None
    if named:
        return last.runtime, config.settings.model
    if usual or _model_is_anothers(config, last):
        return last.runtime, last.model
    provider = find_endpoint(config, last.runtime).provider
    return last.runtime, named_model(config, provider) or last.model


def unasked_move(config: Config, last: ServedBy, runtime: Runtime) -> str | None:
    """Why `runtime` may not take over, as after `--base-url` or `soba provider remove`."""
    if last.cost_class != "local" or runtime.cost_class == "local" or _names_runtime(config, last):
        return None
    flag = "--runtime" if runtime.id in AGENTS else "--provider"
    stay = " To keep it local, give its --base-url again." * (last.runtime == AD_HOC)
    return (
        f"This session was local, on {last.runtime}/{last.model}, and would now go to "
        f"{runtime.id} ({runtime.cost_class}).{stay} To move it, pass: {flag} {runtime.id}"
    )


def _names_runtime(config: Config, last: ServedBy) -> bool:
    if any(_is_named(config, key) for key in ("runtime", "provider", "baseUrl")):
        return True
    return _is_named(config, "model") and _model_is_anothers(config, last)


def _model_is_anothers(config: Config, last: ServedBy) -> bool:
    model, providers = config.settings.model or "", all_providers(config.settings.registry)
    servers = {name for name, provider in providers.items() if is_known_to_serve(provider, model)}
    if last.runtime in servers:
        return False
    usual = configured_provider_id(config)
    return model.partition("/")[0] in AGENTS or (usual in servers if usual else bool(servers))


def _is_named(config: Config, key: str) -> bool:
    return config.sources.get(key) in ("env", "flag")


def _is_local(config: Config, provider: str) -> bool:
    return find_endpoint(config, provider).cost_class == "local"
