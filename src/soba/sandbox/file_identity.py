"""Telling whether the paths that a sandbox is mounted on are still the same files.

A mount holds on to a file, not to its name, and comes off when that file is replaced.
"""

import os
import stat
from collections.abc import Iterable

from soba.system.files import birth_time_ns

FileIdentities = dict[str, object]
"""For each path, a value that differs once the file there is replaced."""


def file_identities(paths: Iterable[str]) -> FileIdentities:
    """Identify the file now at each path. Call this before the mounts are made."""
    return {path: _identity(path) for path in paths}


def _identity(path: str) -> object:
    """Combine the inode number with a time, since a freed number is used again."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # Unlike a folder's other times, its birth time stays as its content changes.
    born = birth_time_ns(path) if stat.S_ISDIR(status.st_mode) else None
    return status.st_dev, status.st_ino, status.st_ctime_ns if born is None else born
