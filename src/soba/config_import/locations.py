"""Where Claude Code and Codex keep their set-up. Start-up imports this, so it must stay light."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from soba.system.git import folders_up_to_root

_CLAUDE_NAMES = ("settings.json", "CLAUDE.md", "rules", "commands", "skills")
_CODEX_NAMES = (
    *("config.toml", "hooks.json", "rules"),
    *("AGENTS.md", "AGENTS.override.md", "prompts", "skills"),
)
_PROJECT_NAMES = (
    *(".mcp.json", ".claude/settings.json", ".claude/settings.local.json"),
    *(".codex/config.toml", ".codex/hooks.json", ".codex/rules"),
)


class Sources(NamedTuple):
    """Whose files there are to import from. They may hold nothing new."""

    from_user: bool
    from_repository: bool


def find_sources(workspace: Path) -> Sources:
    """Look for the files that an import reads, without opening any."""
    claude, codex = claude_home(), codex_home()
    users = (
        str(claude_state_file()),
        *(f"{claude}/{name}" for name in _CLAUDE_NAMES),
        *(f"{codex}/{name}" for name in _CODEX_NAMES),
    )
    return Sources(any(map(os.path.lexists, users)), any(repository_paths(workspace)))


def repository_paths(workspace: Path) -> Iterator[Path]:
    """Yield the repository's files that an import reads, and its folders of rules."""
    for folder in folders_up_to_root(workspace):
        for name in _PROJECT_NAMES:
            if os.path.lexists(f"{folder}/{name}") and not is_agent_home((folder / name).parent):
                yield folder / name


def claude_home() -> Path:
    """The folder of the user's Claude Code files."""
    return _absolute(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude")


def claude_state_file() -> Path:
    """The file in which Claude Code keeps the user's MCP servers, among much else."""
    return _absolute(os.environ.get("CLAUDE_CONFIG_DIR") or "~") / ".claude.json"


def codex_home() -> Path:
    """The folder of the user's Codex files."""
    return _absolute(os.environ.get("CODEX_HOME") or "~/.codex")


def is_agent_home(folder: Path) -> bool:
    """Whether a project's `.claude` or `.codex` is really the user's, as in the home folder."""
    homes = (claude_home(), codex_home(), _absolute("~/.claude"), _absolute("~/.codex"))
    return folder in (Path(os.path.realpath(home.parent), home.name) for home in homes)


def variable_into_repository(workspace: Path) -> str:
    """Name the variable, if any, that makes a folder of the repository an agent's home."""
    top = folders_up_to_root(workspace)[-1]
    if Path(os.path.realpath(_absolute("~"))).is_relative_to(top):
        return ""
    for name, home in (("CLAUDE_CONFIG_DIR", claude_home()), ("CODEX_HOME", codex_home())):
        forms = (Path(os.path.realpath(home)), Path(os.path.realpath(home.parent), home.name))
        if os.environ.get(name) and any(form.is_relative_to(top) for form in forms):
            return name
    return ""


def short_path(path: Path) -> str:
    """Write an absolute path with `~` for the home folder."""
    home = _absolute("~")
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
