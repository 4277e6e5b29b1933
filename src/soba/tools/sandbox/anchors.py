"""Telling whether the paths that a sandbox is mounted on are still the same files."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress


class Anchors:
    """A mount holds on to a file, not to its name, and comes off when that file is replaced.

    Take them before the mounts are made. Its owner must call `close`.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._held: list[int] = []
        self.found = {path: _identity(path) for path in paths}
        for path in self.found:
            # A folder is known by its inode's number alone, which is used again once it is free.
            with suppress(OSError):
                self._held.append(os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW))

    def moved(self, among: Iterable[object] | None = None) -> bool:
        """Whether any is missing or was replaced. A path that has no anchor is passed over."""
        paths = self.found if among is None else self.found.keys() & map(str, among)
        return any(not self.found[path] or _identity(path) != self.found[path] for path in paths)

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())


def _identity(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns
