"""Whether a resumed session returns to the model that the user chose in it."""

from soba.config.endpoint import configured_provider_id, find_endpoint, redact_url
from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.core.errors import ConfigError
from soba.store.session_choices import ChosenModel


def address_of(config: Config, runtime_id: str) -> str:
    """Where a provider is, without any key in its URL. An agent has no address."""
    if runtime_id in runtime_entries(config.settings):
        return ""
    return redact_url(find_endpoint(config, runtime_id).provider.base_url)


def is_overruled(config: Config, chosen: ChosenModel) -> bool:
    """Whether a flag, a variable or an argument names a model, or another runtime."""
    given = config.is_given_for_this_run
    if given("model"):
        return True
    if given("runtime"):
        return config.settings.runtime != chosen.runtime
    names_provider = given("provider") or given("baseUrl")
    return names_provider and configured_provider_id(config) != chosen.runtime


def why_unavailable(config: Config, chosen: ChosenModel) -> str | None:
    """Why the session cannot return to its model, or None if it can.

    The address counts because a flag may have given it: the same provider's usual address would
    then be a place to which the user never sent this conversation.
    """
    if chosen.runtime in runtime_entries(config.settings):
        return None
    try:
        endpoint = find_endpoint(config, chosen.runtime, in_use=True)
    except ConfigError:
        return "its provider is not set up"
    if address_of(config, chosen.runtime) != chosen.address:
        return f"it was at {chosen.address}"
    return "its provider has no key" if endpoint.lacks_key else None
