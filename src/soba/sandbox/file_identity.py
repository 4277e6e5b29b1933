"""Telling whether the paths that a sandbox is mounted on are still the same files.

A mount holds on to a file, not to its name, and comes off when that file is replaced.
"""

import os
import stat
from collections.abc import Iterable

from soba.system.files import birth_time_ns

Anchors = dict[str, object]
"""For each path, what differs once it is replaced. Take them before the mounts are made."""


def file_identities(paths: Iterable[str]) -> Anchors:
    return {path: _identity(path) for path in paths}


def _identity(path: str) -> object:
    """An inode's number alone will not do, as it is used again once it is free."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # Unlike a folder's other times, its birth time stays as its content changes.
    born = birth_time_ns(path) if stat.S_ISDIR(status.st_mode) else None
    return status.st_dev, status.st_ino, status.st_ctime_ns if born is None else born
