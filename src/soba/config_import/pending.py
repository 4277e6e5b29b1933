"""What `soba config import` would add, for the line that a session starts with."""

import os
from pathlib import Path

from soba.config.loader import Config
from soba.config_import.locations import repository_paths
from soba.config_import.plan import find_setup, plan_import

_MAX_REPOSITORY_BYTES = 48 << 10


def count_pending(config: Config) -> dict[str, int]:
    """Count what an import would add or update now, by nouns such as "MCP server".

    It changes nothing and never raises. Changes inside a skill that Soba has are not looked for.
    Nothing is counted if the repository's files are large, as they would delay every start.
    Check `locations.find_sources` first, as this module takes time to import.
    """
    try:
        if sum(map(_size, repository_paths(config.workspace))) > _MAX_REPOSITORY_BYTES:
            return {}
        return plan_import(find_setup(config, only_new_skills=True)).counts("add", "update")
    except Exception:  # the import itself names the cause, and a session must still start
        return {}


def _size(path: Path) -> int:
    """The size of a file, or of a folder's files of rules."""
    files = path.glob("*.rules") if os.path.isdir(path) else [path]
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
