"""Empty files, folders and sockets that stand in for missing paths, as a mount point must exist.

A placeholder is known by its mode, which is its owner's alone plus the sticky bit. So any session
can recognise one, even after the session that made it was killed.

Removing a mount point detaches its mounts in every sandbox. So a session holds a shared lock on the
folder around each placeholder that it relies on, and removal needs that lock exclusively. The lock
is not on the placeholder itself, as Soba locks its home folder to edit the settings.
"""

import fcntl
import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Literal

Placeholder = Literal["folder", "file", "json", "socket", "none"]
"""What can stand at a missing path without changing what programs do: `none` if nothing can."""

_FOLDER_MODE, _FILE_MODE = stat.S_IFDIR | 0o1700, stat.S_IFREG | 0o1600
_SOCKET_MODE = stat.S_IFSOCK | 0o1600
_EMPTY_JSON = b"{}\n"
_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 100, 0.01


class Placeholders:
    """The placeholders that one user of a sandbox relies on, until it calls `release`."""

    def __init__(self) -> None:
        self._locks: dict[tuple[int, int], int] = {}
        self._held: set[str] = set()
        self._created: set[str] = set()
        """These count as placeholders even on a file system that does not keep the mode."""

    def hold(self, paths: Mapping[str, Placeholder]) -> None:
        """Create each missing path, and keep other sessions from removing it. Parents come first.

        A path that cannot be created stays missing, and the sandbox must protect it another way.
        Raises TimeoutError if another program keeps a folder locked.
        """
        for path, kind in paths.items():
            folder = os.path.dirname(path)
            if kind == "none" or _is_users(path) or os.path.realpath(folder) != folder:
                continue
            try:
                self._lock(folder)
                self._held.add(path)
                _create(path, kind)
                self._created.add(path)
            except TimeoutError:
                raise
            except OSError:
                continue

    def release(self) -> None:
        """Remove the placeholders that no other session needs. End their sandboxes first."""
        while self._locks:
            os.close(self._locks.popitem()[1])
        remove_unused_placeholders(self._held, self._created)
        self._held, self._created = set(), set()

    def _lock(self, folder: str) -> None:
        status = os.stat(folder)
        if (key := (status.st_dev, status.st_ino)) in self._locks:
            return
        for _ in range(_LOCK_ATTEMPTS):
            try:
                self._locks[key] = _lock_folder(folder, fcntl.LOCK_SH)
                return
            except BlockingIOError:  # another session is removing a placeholder
                time.sleep(_LOCK_PAUSE_SECONDS)
        raise TimeoutError(f"another program keeps {folder} locked")


def remove_unused_placeholders(paths: Iterable[str], created: Collection[str] = ()) -> None:
    """Remove the placeholders among `paths` that no session holds.

    One that something was put in is kept, and becomes an ordinary file or folder.
    """
    for path in sorted(paths, reverse=True):
        folder = os.path.dirname(path)
        if (path in created or _is_marked(path)) and os.path.realpath(folder) == folder:
            with suppress(OSError):
                lock = _lock_folder(folder, fcntl.LOCK_EX)
                try:
                    _remove_or_keep(path)
                finally:
                    os.close(lock)


def _lock_folder(folder: str, operation: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _has_placeholder_mode(mode: int) -> bool:
    # A folder can inherit the set-group-id bit.
    return mode & ~stat.S_ISGID in (_FOLDER_MODE, _FILE_MODE, _SOCKET_MODE)


def _is_marked(path: str) -> bool:
    try:
        return _has_placeholder_mode(os.lstat(path).st_mode)
    except OSError:
        return False


def _is_users(path: str) -> bool:
    """Whether something other than a placeholder is at `path`."""
    try:
        return not _has_placeholder_mode(os.lstat(path).st_mode)
    except OSError:
        return False


def _create(path: str, kind: Placeholder) -> None:
    if kind == "folder":
        os.mkdir(path, stat.S_IMODE(_FOLDER_MODE))
        return
    if kind == "socket":
        os.mknod(path, _SOCKET_MODE)
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(_FILE_MODE))
    with open(descriptor, "wb") as file:
        file.write(_EMPTY_JSON if kind == "json" else b"")


def _remove_or_keep(path: str) -> None:
    if os.lstat(path).st_mode == _SOCKET_MODE:
        os.unlink(path)
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode):
            if not any(_is_users(f"{path}/{name}") for name in os.listdir(descriptor)):
                os.rmdir(path)  # fails while it has placeholders that another session holds
                return
        elif stat.S_ISREG(mode) and os.read(descriptor, 8) in (b"", _EMPTY_JSON):
            os.unlink(path)
            return
        os.fchmod(descriptor, stat.S_IMODE(mode) & ~stat.S_ISVTX)
    finally:
        os.close(descriptor)
