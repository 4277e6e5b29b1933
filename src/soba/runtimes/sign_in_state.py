"""Telling when a runtime's credentials have changed, without reading an agent's."""

import os
from pathlib import Path

from soba.config.endpoint import find_endpoint
from soba.config.loader import Config
from soba.config.runtime_registry import RUNTIMES

# Each agent's variable for its folder, the default folder, its sign-in file and its command.
_AGENTS = {
    "claude-code": ("CLAUDE_CONFIG_DIR", "~/.claude", ".credentials.json", "claude auth login"),
    "codex": ("CODEX_HOME", "~/.codex", "auth.json", "codex login"),
}


def sign_in_state(config: Config, runtime_id: str) -> object:
    """A value that differs after a new sign-in, unless that went to the system's keychain.

    Raises ConfigError if there is no such runtime.
    """
    if runtime_id not in RUNTIMES:
        endpoint = find_endpoint(config, runtime_id)
        return endpoint.provider, endpoint.key
    if runtime_id not in _AGENTS:
        return None
    variable, folder, name, _ = _AGENTS[runtime_id]
    try:
        return Path(os.environ.get(variable) or folder, name).expanduser().stat().st_mtime_ns
    except OSError:
        return None


def sign_in_command(runtime_id: str) -> str:
    """What the owner runs to give a runtime new credentials."""
    if runtime_id in RUNTIMES and runtime_id not in _AGENTS:
        return f"sign in to {RUNTIMES[runtime_id].name} again"
    return _AGENTS[runtime_id][3] if runtime_id in _AGENTS else f"soba login {runtime_id}"
