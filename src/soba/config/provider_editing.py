"""Editing the providers in the user's file, without sending one provider's key to another."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from soba.config.credentials import save_key, saved_keys
from soba.config.endpoint import redact_url
from soba.config.files import read_json_object
from soba.config.home import HomePaths
from soba.config.layers import ConfigLayer
from soba.config.presets import PRESET_IDS
from soba.config.provider_binding import allows_preset_prefixes, correct_case_of_ids, named_provider
from soba.config.providers import AD_HOC, EMBEDDED, all_providers, built_in_providers
from soba.config.runtime_registry import RUNTIMES, agent_ids, how_to_add
from soba.config.setting_names import ALIASES
from soba.config.settings import ProviderDefinition, ProviderRegistry
from soba.config.user_file import editing_settings, remove_setting, set_setting
from soba.config.validation import did_you_mean, validate_settings
from soba.core.errors import ConfigError

_RESERVED_IDS = (AD_HOC, EMBEDDED, "tavily", "auto")
_ERROR_SOURCE = "soba provider"

# These settings belong to the active provider, and are useless or harmful with another.
_PROVIDER_BOUND_KEYS = ("model", "registry.activeModelId", "baseUrl", "apiKey", "runtime")


def add(home: HomePaths, provider: ProviderDefinition, *, activate: bool) -> list[str]:
    """Add a custom provider, and optionally make it active. Returns notes for the user."""
    if provider.id in (*_RESERVED_IDS, *RUNTIMES):
        raise ConfigError(f"The id `{provider.id}` is Soba's own. Choose another.")
    with editing_settings(home) as content:
        if provider.id.lower() in map(str.lower, agent_ids(content) - RUNTIMES.keys()):
            raise ConfigError(f"The id `{provider.id}` is in your `acpAgents`. Choose another.")
        own = _custom_providers(home, content)
        if any(entry["id"] == provider.id for entry in own):
            raise ConfigError(
                f"There is a provider `{provider.id}` already. "
                f"To replace it, first run: soba provider remove {provider.id}"
            )
        entry = msgspec.json.decode(msgspec.json.encode(provider))
        set_setting(content, "registry.customProviders", [*own, entry], _ERROR_SOURCE)
    return use(home, provider.id) if activate else []


def use(home: HomePaths, provider_id: str) -> list[str]:
    """Make a provider active, removing the previous one's settings. Returns notes for the user."""
    saved = _save_outgoing_key(home, provider_id)
    with editing_settings(home) as content:
        removed = ", ".join(_activate(home, content, provider_id))
    note = f"Removed from your configuration, as they were for the last: {removed}."
    return [note, *saved] if removed else []


def remove(home: HomePaths, provider_id: str) -> None:
    """Delete a custom provider, with the settings and the saved key that belong to it.

    The key is kept if a built-in provider has the same id and address, unless that is a preset, to
    which a saved key would opt the user in.
    """
    with editing_settings(home) as content:
        own = _custom_providers(home, content)
        kept = [entry for entry in own if entry["id"] != provider_id]
        if kept == own:
            why = (
                "is built in"
                if provider_id in built_in_providers()
                else "is not in your configuration"
            )
            raise ConfigError(f"The provider `{provider_id}` {why}, so it cannot be removed.")
        address = next(
            (one["baseUrl"] for one in own if one not in kept and "baseUrl" in one), None
        )
        if address and _active_provider(home, content) == provider_id:
            for key in ("provider", *_PROVIDER_BOUND_KEYS):
                remove_setting(content, key)
        set_setting(content, "registry.customProviders", kept, _ERROR_SOURCE)
    if not address:  # it only added to a built-in provider, which remains
        return
    # Delete the saved key, or a built-in or future provider with this id would send it elsewhere.
    same_id_built_in = None if provider_id in PRESET_IDS else built_in_providers().get(provider_id)
    if provider_id in saved_keys(home) and not (
        same_id_built_in and same_id_built_in.base_url == address
    ):
        save_key(home, provider_id, None)


def set_user_setting(home: HomePaths, key: str, value: Any) -> list[str]:
    """Set one setting, by its dotted name, in the user's file. Returns notes for the user."""
    with edit_guarding_api_key(home) as (content, notes):
        if (name := ALIASES.get(key, key)) in ("provider", "runtime") and value:
            with contextlib.suppress(ConfigError):
                registry = {"customProviders": _custom_providers(home, content)}
                value = _validated(home, {name: value, "registry": registry})[name]
        notes += set_setting(content, key, value, "the new value")
        if ALIASES.get(key, key) == "provider":
            # `model` and `runtime` can also name a provider, and would override the new one.
            for other in ("model", "runtime"):
                candidate = {"provider": value, other: content.get(other)}
                known = {name: content[name] for name in ("registry", "baseUrl") if name in content}
                selected, _ = _provider_and_address(home, candidate | known)
                if selected not in (None, value) and remove_setting(content, other):
                    notes.append(f"`{other}` is removed, as it named another provider.")
        if ALIASES.get(key, key) in ("provider", "runtime") and isinstance(value, str):
            with contextlib.suppress(ConfigError):  # a broken file must stay open to repair
                ids = [*_known_providers(home, content), *agent_ids(content), AD_HOC]
                if value not in ids:
                    hint = how_to_add(value) or did_you_mean(value, ids)
                    notes.append(f"There is no {key} `{value}` yet.{hint}")
    return notes


@contextlib.contextmanager
def edit_guarding_api_key(home: HomePaths) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Edit the user's file, refusing a change that would send its `apiKey` to another endpoint.

    Yields the file's content, and a list of notes for the user.
    """
    notes: list[str] = []
    with editing_settings(home) as content:
        key, (provider, address) = content.get("apiKey"), _provider_and_address(home, content)
        yield content, notes
        new_provider, new_address = _provider_and_address(home, content)
        moved = (provider or address) not in (None, new_provider or new_address)
        if key and moved and content.get("apiKey") == key:
            raise ConfigError(
                "Your configuration's `apiKey` was given for the provider or address that this "
                "would leave, so nothing was changed. First run: soba config unset apiKey"
            )
        if new_provider and address and new_provider != provider:
            if provider:
                remove_setting(content, "baseUrl")
                notes.append(
                    f"`baseUrl` is removed, as it was for {provider}: {redact_url(address)}"
                )
            else:
                notes.append(
                    f"{new_provider}'s key now goes to your `baseUrl`: {redact_url(address)}"
                )


def _provider_and_address(
    home: HomePaths, content: dict[str, Any]
) -> tuple[str | None, str | None]:
    """The provider and the `baseUrl` that the file selects."""
    try:
        return _active_provider(home, content), _validated(home, content).get("baseUrl")
    except ConfigError:  # a broken file sends nothing, and must stay open to repair
        return None, None


def _validated(home: HomePaths, content: dict[str, Any]) -> dict[str, Any]:
    layer = ConfigLayer("user", *validate_settings(content, str(home.config_file)))
    correct_case_of_ids([layer])
    return layer.values


def _custom_providers(home: HomePaths, content: dict[str, Any]) -> list[dict[str, Any]]:
    return list(_validated(home, content).get("registry", {}).get("customProviders", []))


def _known_providers(home: HomePaths, content: dict[str, Any]) -> dict[str, ProviderDefinition]:
    registry = {"customProviders": _custom_providers(home, content)}
    return all_providers(msgspec.convert(registry, ProviderRegistry))


def _active_provider(home: HomePaths, content: dict[str, Any]) -> str | None:
    values, known = _validated(home, content), _known_providers(home, content)
    return named_provider(values, known, preset_prefixes=allows_preset_prefixes([values], known))


def _save_outgoing_key(home: HomePaths, successor: str) -> list[str]:
    """Copy the file's `apiKey` to the saved keys before a change of provider removes it.

    It may be the only copy. Call this outside `editing_settings`, as both files share one lock. A
    key that comes with a `baseUrl` is not saved: it was for that address, and must not reach the
    provider's default one.
    """
    content = read_json_object(home.config_file) or {}
    active, address = _provider_and_address(home, content)
    if not active or address or active in (successor, *agent_ids(content)):
        return []
    key = _validated(home, content).get("apiKey")
    if not key or saved_keys(home).get(active) == key:
        return []
    # `apiKey` took precedence over any saved key, so it is the one that is known to work.
    replaced_older_key = save_key(home, active, key)
    suffix = ", in place of the one before" if replaced_older_key else ""
    return [f"That `apiKey` is now {active}'s saved key{suffix}."]


def _agent_keys(values: dict[str, Any]) -> list[str]:
    """The file's settings that select an agent runtime, which would outrank any provider."""
    prefix, slash, _ = str(values.get("model", "")).partition("/")
    keys = ["runtime"] if values.get("runtime") in agent_ids(values) else []
    # Beside such a `runtime`, a model with no prefix is that agent's.
    if prefix in agent_ids(values) or (keys and not slash):
        keys.append("model")
    return keys


def _activate(home: HomePaths, content: dict[str, Any], provider_id: str) -> list[str]:
    """Select a provider in `content`, and return the names of the settings that this removed."""
    active = _active_provider(home, content)
    unbound = active is None and not _validated(home, content).get("baseUrl")
    keys = () if unbound or active == provider_id else _PROVIDER_BOUND_KEYS
    removed = [
        key
        for key in (*keys, *_agent_keys(_validated(home, content)))
        if remove_setting(content, key)
    ]
    set_setting(content, "provider", provider_id, _ERROR_SOURCE)
    # A preset's prefix, which selected nothing while there was no provider, would now outrank it.
    if _active_provider(home, content) != provider_id and remove_setting(content, "model"):
        removed.append("model")
    return removed
