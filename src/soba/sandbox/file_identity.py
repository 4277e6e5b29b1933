"""Telling whether the paths that a sandbox is mounted on are still the same files.

A mount holds on to a file, not to its name, and comes off when that file is replaced.
"""

import os
import stat
from collections.abc import Iterable
from functools import cache
from typing import Any

Anchors = dict[str, object]
"""For each path, what differs once it is replaced. Take them before the mounts are made."""

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


def file_identities(paths: Iterable[str]) -> Anchors:
    return {path: _identity(path) for path in paths}


def _identity(path: str) -> object:
    """An inode's number alone will not do, as it is used again once it is free."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    born = _birth(path) if stat.S_ISDIR(status.st_mode) else None
    return status.st_dev, status.st_ino, born or status.st_ctime_ns


def _birth(path: str) -> bytes | None:
    """Unlike a folder's other times, this stays as its content changes. Python does not give it."""
    import ctypes

    found = (ctypes.c_uint32 * 64)()  # struct statx
    statx = _statx()
    if statx and not statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, found):
        return bytes(found)[80:92] if found[0] & _STATX_BTIME else None
    return None


@cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), "statx", None)
