"""The effective settings, with secrets masked for display."""

import re
from typing import Any

import msgspec

from soba.config import setting_names
from soba.config.credentials import known_secrets
from soba.config.endpoint import redact_url
from soba.config.loader import Config
from soba.config.settings import Settings
from soba.core.secrets import MASK, Secrets

# What follows `TOKEN=`, `--token`, `Authorization: Bearer` or `://user:` in a hook's command.
_KEY_IN_COMMAND = (
    r"""(?i)((?:(?:key|token|secret|password)(?:=|:\s*)|--[\w-]*(?:key|token|secret|password)\s+"""
    r"""|authorization:\s*(?:\w+\s+)?+)["']?)[^\s"'$;&|][^\s"';&|]*"""
    r"""|(://[^\s/:@]*:)[^\s/@]+(?=@)"""
)


def masked_settings(config: Config) -> dict[str, dict[str, Any]]:
    """Map each dotted key to its `value`, with secrets masked, and the `source` that set it."""
    secrets = known_secrets(config)
    values = setting_names.dotted_values(config.settings)
    values["reasoning"] = values["reasoning"] or setting_names.expand_reasoning("default")
    entries = config.settings.workspaces
    values["workspaces"] = {folder: _normalized(entry) for folder, entry in entries.items()}
    # Most events have no hooks, so only those that are set get a row.
    unset = [key for key in values if key.startswith("hooks.") and key not in config.sources]
    values = {key: value for key, value in values.items() if key not in unset}
    if not any(key.startswith("hooks.") for key in values):
        values["hooks"] = {}
    return {
        key: {"value": _masked(key, value, secrets), "source": config.sources.get(key, "default")}
        for key, value in values.items()
    }


def _normalized(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry of `workspaces` without other spellings or unknown keys, which may hold secrets."""
    values = setting_names.dotted_values(msgspec.convert(entry, Settings))
    normalized: dict[str, Any] = {}
    for key, _ in setting_names.flatten(entry):
        if key in values:
            setting_names.assign(normalized, key, values[key])
    return normalized


def _masked(key: str, value: Any, secrets: Secrets) -> Any:
    if isinstance(value, list):
        return [_masked(key, item, secrets) for item in value]
    if isinstance(value, dict):
        if key in ("env", "headers"):
            return dict.fromkeys(value, MASK)
        return {name: _masked(name, inner, secrets) for name, inner in value.items()}
    if not isinstance(value, str):
        return value
    if key == "apiKey":
        return MASK
    if key == "command":
        value = re.sub(_KEY_IN_COMMAND, lambda found: f"{found[1] or found[2]}{MASK}", value)
    return secrets.scrub(redact_url(value) if key in ("baseUrl", "url") else value)
