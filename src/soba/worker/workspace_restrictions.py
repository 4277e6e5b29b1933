"""What a run from a hub takes from the owner's `workspaces`: only what restricts it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from soba.config.settings import Settings
from soba.config.workspace_keys import keys_for
from soba.policy.modes import stricter


def entries_for(settings: Settings, folders: Sequence[Path]) -> list[dict[str, Any]]:
    """Select the entries of `workspaces` that name any of `folders`."""
    keys = (key for folder in folders for key in keys_for(settings.workspaces, folder))
    return [settings.workspaces[key] for key in dict.fromkeys(keys)]


def restrict(settings: Settings, entries: Sequence[dict[str, Any]]) -> Settings:
    """Add the entries' deny rules to `settings`, and their mode and bounds where stricter."""
    for entry in entries:
        settings = replace(
            settings,
            deny_commands=(*settings.deny_commands, *entry.get("denyCommands", ())),
            deny_paths=(*settings.deny_paths, *entry.get("denyPaths", ())),
            permissions=stricter(settings.permissions, entry.get("permissions", "full")),
            max_turns=_lower_bound(settings.max_turns, entry.get("maxTurns", 0)),
            max_run_minutes=_lower_bound(settings.max_run_minutes, entry.get("maxRunMinutes", 0)),
            max_cost=_lower_bound(settings.max_cost, entry.get("maxCost", 0)),
        )
    return settings


def session_folders(entries: Sequence[dict[str, Any]], folder: Path) -> list[Path]:
    """The folders in which the entries have the owner's own sessions saved, working in `folder`."""
    named = filter(None, (entry.get("sessionDir") for entry in entries))
    return [folder / os.path.expanduser(name) for name in named]


def _lower_bound(first: Any, second: Any) -> Any:
    """The lower of two bounds, of which 0 means none."""
    return min(filter(None, [first, second]), default=0)
