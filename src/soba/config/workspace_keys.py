"""The keys of the `workspaces` setting, each of which names a folder."""

import os
from collections.abc import Iterable
from pathlib import Path


def keys_for(keys: Iterable[str], folder: Path) -> list[str]:
    """Select the keys that name `folder`, however they spell its path. A parent's key does not."""
    return [key for key in keys if _names(key, folder)]


def keys_above(keys: Iterable[str], folder: Path) -> list[str]:
    """Select the keys that name a folder above `folder`, short of the home folder and the root."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    parents = [parent for parent in folder.parents if not home.is_relative_to(parent)]
    return [key for key in keys if any(_names(key, parent) for parent in parents)]


def _names(key: str, folder: Path) -> bool:
    path = Path(os.path.normpath(os.path.expanduser(key)))
    try:
        if not (path.is_absolute() and path.samefile(folder)):
            return False
        # A command could replace a subfolder with a link to the workspace, to get its settings.
        root = folder.resolve()
        return not any(parent.resolve().is_relative_to(root) for parent in path.parents)
    except (OSError, ValueError):
        return False
