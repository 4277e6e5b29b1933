"""Set-ups of Claude Code and Codex, and importing them in this process."""

import contextlib
import io
import json
from pathlib import Path

from soba.cli import config as config_command
from support.command import write_json


def write(path, content):
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def hook(command, event="PreToolUse", matcher="Bash", **fields):
    """A `hooks` object with one hook."""
    handler = {"type": "command", "command": command, **fields}
    return {event: [{"matcher": matcher, "hooks": [handler]}]}


def permissions(file="~/.claude/settings.json", **rules):
    return write_json(file, {"permissions": rules})


def run_import(*flags):
    """Return what `soba config import` prints, by default with --yes."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert config_command.main(["import", *(flags or ["--yes"])]) == 0
    return output.getvalue()


def lost_restrictions(output):
    return output.partition("RESTRICTIONS THAT WILL NOT HOLD")[2]


def saved():
    path = Path("~/.soba/config.json").expanduser()
    return json.loads(path.read_text()) if path.exists() else {}


def saved_here():
    return saved().get("workspaces", {}).get(str(Path.cwd()), {})


def contents(*folders):
    return {p: p.read_bytes() for f in folders for p in Path(f).rglob("*") if p.is_file()}
