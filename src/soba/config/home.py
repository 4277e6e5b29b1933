"""Where Soba keeps the user's files."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from soba.system.files import resolve_path

SKILL_FILE = "SKILL.md"
INSTRUCTIONS_FILE = "AGENTS.md"
COMMANDS_FOLDER = "commands"
AGENTS_FOLDER = "agents"

_scratch_homes: set[Path] = set()


class HomePaths(Struct, frozen=True):
    """The locations of the user's Soba files.

    `config` holds the files that a user edits, and `state` everything else. They are usually
    the same folder.
    """

    config: Path
    state: Path

    @property
    def config_file(self) -> Path:
        """The user's settings file."""
        return self.config / "config.json"

    @property
    def credentials_file(self) -> Path:
        """The file of saved API keys."""
        return self.config / "credentials.json"

    @property
    def instructions_file(self) -> Path:
        """The user's own instructions."""
        return self.config / INSTRUCTIONS_FILE

    @property
    def commands(self) -> Path:
        """The folder of the user's own slash commands."""
        return self.config / COMMANDS_FOLDER

    @property
    def agents(self) -> Path:
        """The folder of the user's own sub-agents."""
        return self.config / AGENTS_FOLDER

    @property
    def runs(self) -> Path:
        """The folder of run records."""
        return self.state / "runs"

    @property
    def snapshots(self) -> Path:
        """The folder of workspace snapshots, which undo restores from."""
        return self.state / "snapshots"

    @property
    def models(self) -> Path:
        """The folder of downloaded models for the embedded provider."""
        return self.state / "models"


def find_home() -> HomePaths:
    """Locate the user's files: in SOBA_HOME, else in the XDG folders, else in `~/.soba`.

    The XDG folders are used only if Soba's configuration folder exists there.
    """
    if chosen := os.environ.get("SOBA_HOME"):
        folder = resolve_path(chosen)
        return HomePaths(folder, folder)
    config = resolve_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "soba"
    if config.is_dir():
        return HomePaths(
            config, resolve_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "soba"
        )
    folder = resolve_path("~/.soba")
    return HomePaths(folder, folder)


def add_scratch_home(folder: Path) -> None:
    """Record a folder that stands in for the user's home in an app's tests."""
    _scratch_homes.add(folder)


def scratch_home_of(path: Path) -> HomePaths | None:
    """The scratch home that is `path` or holds it, if any."""
    folders = (path, *path.parents) if _scratch_homes else ()
    return next((HomePaths(one, one) for one in folders if one in _scratch_homes), None)


def candidate_homes() -> dict[str, bool]:
    """List every folder that `find_home` could choose, with or without the variables that are set.

    Links are not resolved. Each folder is mapped to whether it would be chosen just for existing.
    """
    homes = {}
    if chosen := os.environ.get("SOBA_HOME"):
        homes[chosen] = False
    for base in filter(None, ("~/.config", os.environ.get("XDG_CONFIG_HOME"))):
        homes.setdefault(f"{base}/soba", True)
    for base in filter(None, ("~/.local/state", os.environ.get("XDG_STATE_HOME"))):
        homes.setdefault(f"{base}/soba", False)
    return homes | {"~/.soba": False}


def skill_roots(homes: Iterable[str | Path]) -> list[str]:
    """List the folders that hold the user's skills, with links unresolved. The last one wins."""
    return ["~/.agents/skills", *(f"{home}/skills" for home in homes)]
