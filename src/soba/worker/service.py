"""The file that has the system start the worker when the owner signs in."""

import os
import plistlib
import sys
from pathlib import Path

from soba.system.files import replace_file, resolve_path

# No key is among these: a service reads keys from the credentials file.
_VARIABLES = ("PATH", "SOBA_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "OLLAMA_HOST", "LANG")
_LABEL = "soba-worker"


def install(system: str) -> tuple[Path, str]:
    """Write the file for `systemd` or `launchd`. Returns it, and the command that starts it."""
    command = [sys.executable, "-P", "-m", "soba.cli.worker"]
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    if system == "launchd":
        path = resolve_path(f"~/Library/LaunchAgents/{_LABEL}.plist")
        job = {"Label": _LABEL, "ProgramArguments": command, "EnvironmentVariables": variables}
        text = plistlib.dumps(job | {"RunAtLoad": True, "KeepAlive": True}).decode()
        start = f"launchctl bootstrap gui/{os.getuid()} ~/Library/LaunchAgents/{path.name}"
    else:
        path = (
            resolve_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
            / f"systemd/user/{_LABEL}.service"
        )
        lines = [
            *("[Unit]", "Description=Soba worker", "", "[Service]"),
            f"ExecStart={' '.join(_quoted(word).replace('$', '$$') for word in command)}",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
            # Only the worker gets SIGTERM, so that it can end its runs and tell their hubs.
            *("KillMode=mixed", "Restart=on-failure", "RestartSec=5"),
            *("", "[Install]", "WantedBy=default.target", ""),
        ]
        text, start = "\n".join(lines), f"systemctl --user enable --now {_LABEL}"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text)
    return path, start


def _quoted(word: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%"), ("\n", "\\n")):
        word = word.replace(plain, escaped)
    return f'"{word}"'
