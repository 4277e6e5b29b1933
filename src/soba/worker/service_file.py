"""Installing the systemd unit or launchd job that starts the worker when its owner logs in."""

import os
import plistlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from soba.config.presets import ADDRESS_VARIABLES
from soba.core.errors import ConfigError
from soba.system.files import replace_file, resolve_path
from soba.tools.mcp.company_network import certificate_variables, proxy_variables

WORKER_COMMAND = (sys.executable, "-P", "-m", "soba.cli.worker")

_OTHER_CERTIFICATE_VARIABLES = ("AWS_CA_BUNDLE", "CODEX_CA_CERTIFICATE")
_AGENT_FOLDER_VARIABLES = ("CLAUDE_CONFIG_DIR", "CODEX_HOME")
# The variables that the service inherits. None holds a key: it reads the credentials file.
_INHERITED_VARIABLES = (
    "PATH",
    "SOBA_HOME",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
    "OLLAMA_HOST",
    *ADDRESS_VARIABLES.values(),
    "LANG",
    *_AGENT_FOLDER_VARIABLES,
    *_OTHER_CERTIFICATE_VARIABLES,
)
_SERVICE_NAME = "soba-worker"


def install_service(system: str) -> tuple[Path, str]:
    """Write the service file for `system`, which is `systemd` or `launchd`.

    Returns the file's path and the command that starts the service. Only its owner can read the
    file, as a proxy's URL may hold a password.
    """
    command, environment = list(WORKER_COMMAND), with_absolute_paths(os.environ)
    names = (*_INHERITED_VARIABLES, *proxy_variables(), *certificate_variables())
    variables = {name: environment[name] for name in names if name in environment}
    for name, value in variables.items():
        if re.search(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]", value):
            raise ConfigError(f"{name} holds a character that a service file cannot. Correct it.")
    if system == "launchd":
        path = resolve_path(f"~/Library/LaunchAgents/{_SERVICE_NAME}.plist")
        job = {
            "Label": _SERVICE_NAME,
            "ProgramArguments": command,
            "EnvironmentVariables": variables,
        }
        text = plistlib.dumps(job | {"RunAtLoad": True, "KeepAlive": True}).decode()
        start = f"launchctl bootstrap gui/{os.getuid()} ~/Library/LaunchAgents/{path.name}"
    else:
        path = (
            resolve_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
            / f"systemd/user/{_SERVICE_NAME}.service"
        )
        lines = [
            *("[Unit]", "Description=Soba worker", "", "[Service]"),
            f"ExecStart={' '.join(_systemd_quote(word).replace('$', '$$') for word in command)}",
            *(
                f"Environment={_systemd_quote(f'{name}={value}')}"
                for name, value in variables.items()
            ),
            # Only the worker gets SIGTERM, so that it can end its runs and tell their hubs.
            *("KillMode=mixed", "Restart=on-failure", "RestartSec=5"),
            *("", "[Install]", "WantedBy=default.target", ""),
        ]
        text, start = "\n".join(lines), f"systemctl --user enable --now {_SERVICE_NAME}"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text)
    return path, start


def with_absolute_paths(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` for a worker that starts in another folder than this process."""
    found = dict(environment)
    if home := found.get("SOBA_HOME"):
        found["SOBA_HOME"] = str(resolve_path(home))
    for name in (*certificate_variables(), *_OTHER_CERTIFICATE_VARIABLES, *_AGENT_FOLDER_VARIABLES):
        if os.path.exists(found.get(name, "")):  # some hold a switch or a list, and not a path
            found[name] = os.path.abspath(found[name])
    return found


def _systemd_quote(word: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%"), ("\n", "\\n")):
        word = word.replace(plain, escaped)
    return f'"{word}"'
