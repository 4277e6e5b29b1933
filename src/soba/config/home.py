"""Where Soba keeps the user's files."""

import os
from pathlib import Path

from msgspec import Struct

from soba.system.files import resolve_path


class HomePaths(Struct, frozen=True):
    """`config` holds the two files that a user edits, `state` all else. Usually they are one."""

    config: Path
    state: Path

    @property
    def config_file(self) -> Path:
        return self.config / "config.json"

    @property
    def credentials_file(self) -> Path:
        return self.config / "credentials.json"

    @property
    def runs(self) -> Path:
        return self.state / "runs"

    @property
    def snapshots(self) -> Path:
        return self.state / "snapshots"

    @property
    def models(self) -> Path:
        return self.state / "models"


def find_home() -> HomePaths:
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
