"""Changing the providers in the user's file."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from soba.config.credentials import save_key, saved_keys
from soba.config.endpoint import redact_url
from soba.config.files import read_json_object
from soba.config.home import HomePaths
from soba.config.loader import named_provider
from soba.config.providers import AD_HOC, EMBEDDED, built_in
from soba.config.runtime_registry import RUNTIMES
from soba.config.setting_names import SPELLINGS
from soba.config.settings import ProviderDefinition
from soba.config.user_file import editing_settings, remove_setting, set_setting
from soba.config.validation import did_you_mean, validate_settings
from soba.core.errors import ConfigError

_RESERVED = (AD_HOC, EMBEDDED, "tavily", "auto")
_PLACE = "soba provider"

# They were chosen for the provider in force, and mean nothing, or harm, to another.
_BOUND_KEYS = ("model", "registry.activeModelId", "baseUrl", "apiKey", "runtime")


def add(home: HomePaths, provider: ProviderDefinition, *, activate: bool) -> list[str]:
    """Define `provider`. Return what the user should be told of activating it."""
    if provider.id in (*_RESERVED, *RUNTIMES):
        raise ConfigError(f"The id `{provider.id}` is Soba's own. Choose another.")
    with editing_settings(home) as content:
        own = _own(home, content)
        if any(entry["id"] == provider.id for entry in own):
            raise ConfigError(
                f"There is a provider `{provider.id}` already. "
                f"To replace it, first run: soba provider remove {provider.id}"
            )
        entry = msgspec.json.decode(msgspec.json.encode(provider))
        set_setting(content, "registry.customProviders", [*own, entry], _PLACE)
    return use(home, provider.id) if activate else []


def use(home: HomePaths, provider_id: str) -> list[str]:
    """Make a provider the active one. Return what the user should be told."""
    saved = _save_outgoing_key(home, provider_id)
    with editing_settings(home) as content:
        removed = ", ".join(_activate(home, content, provider_id))
    said = f"Removed from your configuration, as they were for the last: {removed}."
    return [said, *saved] if removed else []


def remove(home: HomePaths, provider_id: str) -> None:
    with editing_settings(home) as content:
        own = _own(home, content)
        kept = [entry for entry in own if entry["id"] != provider_id]
        if kept == own:
            why = "is built in" if provider_id in built_in() else "is not in your configuration"
            raise ConfigError(f"The provider `{provider_id}` {why}, so it cannot be removed.")
        if _active(home, content) == provider_id:
            for key in ("provider", *_BOUND_KEYS):
                remove_setting(content, key)
        set_setting(content, "registry.customProviders", kept, _PLACE)
    # Or the built-in provider of that id, or a later one, would be sent it at another address.
    address = next(entry for entry in own if entry not in kept)["baseUrl"]
    heir = built_in().get(provider_id)
    if provider_id in saved_keys(home) and not (heir and heir.base_url == address):
        save_key(home, provider_id, None)


def set_key(home: HomePaths, key: str, value: Any) -> list[str]:
    """Set any key of the file. Return what the user should be told."""
    with keeping_keys_in_place(home) as (content, notes):
        notes += set_setting(content, key, value, "the new value")
        if SPELLINGS.get(key, key) == "provider":
            # Either of these can name a provider too, and would outrank the new one.
            for other in ("model", "runtime"):
                alone = {"provider": value, other: content.get(other)}
                known = {"registry": content.get("registry", {})}
                if _endpoint(home, alone | known)[0] not in (None, value) and remove_setting(
                    content, other
                ):
                    notes.append(f"`{other}` is removed, as it named another provider.")
        if SPELLINGS.get(key, key) in ("provider", "runtime") and isinstance(value, str):
            with contextlib.suppress(ConfigError):  # a broken file must stay open to repair
                ids = [*_known(home, content), *RUNTIMES, AD_HOC]
                if value not in ids:
                    notes.append(f"There is no {key} `{value}` yet.{did_you_mean(value, ids)}")
    return notes


@contextlib.contextmanager
def keeping_keys_in_place(home: HomePaths) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Edit the file, but never so that one endpoint gets the key that was given for another.

    Yields its content, and a list for what the user should be told.
    """
    notes: list[str] = []
    with editing_settings(home) as content:
        key, (provider, address) = content.get("apiKey"), _endpoint(home, content)
        yield content, notes
        new_provider, new_address = _endpoint(home, content)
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


def _endpoint(home: HomePaths, content: dict[str, Any]) -> tuple[str | None, str | None]:
    """The file's provider and address."""
    try:
        return _active(home, content), _values(home, content).get("baseUrl")
    except ConfigError:  # a broken file sends nothing, and must stay open to repair
        return None, None


def _values(home: HomePaths, content: dict[str, Any]) -> dict[str, Any]:
    return validate_settings(content, str(home.config_file))[0]


def _own(home: HomePaths, content: dict[str, Any]) -> list[dict[str, Any]]:
    return list(_values(home, content).get("registry", {}).get("customProviders", []))


def _known(home: HomePaths, content: dict[str, Any]) -> dict[str, object]:
    return {**built_in(), **{entry["id"]: entry for entry in _own(home, content)}}


def _active(home: HomePaths, content: dict[str, Any]) -> str | None:
    return named_provider(_values(home, content), _known(home, content))


def _save_outgoing_key(home: HomePaths, successor: str) -> list[str]:
    """The file's `apiKey` is about to go, and may be the only copy. Both files share one lock.

    With a `baseUrl`, it was for that address, and must not reach the provider's own.
    """
    content = read_json_object(home.config_file) or {}
    active, address = _endpoint(home, content)
    if not active or address or active in (successor, *RUNTIMES):
        return []
    key = _values(home, content).get("apiKey")
    if not key or saved_keys(home).get(active) == key:
        return []
    # It outranked a saved key, so it is the one that is known to work.
    replaced = ", in place of the one before" * save_key(home, active, key)
    return [f"That `apiKey` is now {active}'s saved key{replaced}."]


def _activate(home: HomePaths, content: dict[str, Any], provider_id: str) -> list[str]:
    active = _active(home, content)
    unbound = active is None and not _values(home, content).get("baseUrl")
    keys = () if unbound or active == provider_id else _BOUND_KEYS
    removed = [key for key in keys if remove_setting(content, key)]
    set_setting(content, "provider", provider_id, _PLACE)
    return removed
