"""The keys of the `workspaces` setting, each of which names a folder."""

import os
from collections.abc import Iterable
from pathlib import Path


def keys_for(keys: Iterable[str], folder: Path) -> list[str]:
    """Select the keys that name `folder`, however they spell its path. A parent's key does not."""
    return [key for key in keys if _names(key, folder)]


def _names(key: str, folder: Path) -> bool:
    path = os.path.expanduser(key)
    try:
        return os.path.isabs(path) and os.path.realpath(path) == os.path.realpath(folder)
    except ValueError:  # a null character
        return False
