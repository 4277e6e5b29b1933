"""Telling when a runtime's credentials have changed, without reading an agent's."""

import os
from contextlib import suppress
from pathlib import Path

from soba.config.endpoint import find_endpoint
from soba.config.loader import Config
from soba.config.runtime_registry import runtime_entries
from soba.config.settings import Settings

# Each agent's variable for its folder, the default folder, its sign-in file and its command.
_AGENTS = {
    "claude-code": ("CLAUDE_CONFIG_DIR", "~/.claude", ".credentials.json", "claude auth login"),
    "codex": ("CODEX_HOME", "~/.codex", "auth.json", "codex login"),
    "opencode": ("XDG_DATA_HOME", "~/.local/share", "opencode/auth.json", "opencode auth login"),
    "gemini-cli": ("GEMINI_CLI_HOME", "~", ".gemini/oauth_creds.json", "gemini"),
}


def sign_in_state(config: Config, runtime_id: str) -> object:
    """A value that differs after a new sign-in, unless that went to the system's keychain.

    Raises ConfigError if there is no such runtime.
    """
    if runtime_id not in runtime_entries(config.settings):
        endpoint = find_endpoint(config, runtime_id)
        return endpoint.provider, endpoint.key
    modified = None
    if runtime_id in _AGENTS:
        variable, folder, name, _ = _AGENTS[runtime_id]
        with suppress(OSError):
            path = Path(os.environ.get(variable) or folder, name).expanduser()
            modified = path.stat().st_mtime_ns
    return modified, config.settings.acp_agents.get(runtime_id)


def sign_in_command(config: Config | None, runtime_id: str) -> str:
    """What the owner runs to give a runtime new credentials. `config` is None if it is broken."""
    entries = runtime_entries(config.settings if config else Settings())
    if not (entry := entries.get(runtime_id)):
        return f"soba login {runtime_id}"
    return _AGENTS[runtime_id][3] if runtime_id in _AGENTS else f"sign in to {entry.name} again"
