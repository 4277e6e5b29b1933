"""The default model that the owner has chosen for a runtime: reading the choice, and saving it."""

from soba.config.endpoint import configured_provider_id, find_endpoint
from soba.config.home import HomePaths
from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.config.user_file import editing_settings, set_setting
from soba.routing.resolve import agent_model, configured_model, shipped_default


def chosen_model(config: Config, runtime_id: str) -> str | None:
    """The model that the owner's settings make a runtime's default, whether it is listed or not."""
    if runtime_id in runtime_entries(config.settings):
        return agent_model(config, runtime_id)
    provider = find_endpoint(config, runtime_id).provider
    chosen = config.settings.default_models.get(runtime_id)
    if runtime_id == configured_provider_id(config) and not config.model_is_from_workspace:
        chosen = chosen or configured_model(config, provider)
    if provider.default_model != shipped_default(provider):
        chosen = chosen or provider.default_model
    return chosen


def save_default_model(home: HomePaths, runtime_id: str, model: str | None) -> None:
    """Set a runtime's entry in `defaultModels`, or remove it if `model` is None."""
    with editing_settings(home) as content:
        chosen = {**content.get("defaultModels", {}), runtime_id: model}
        set_setting(content, "defaultModels", {k: v for k, v in chosen.items() if v}, "The hub")
