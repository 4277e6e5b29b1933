"""Undoing a command's changes to the protected paths that its back end could not close."""

import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from soba.sandbox.workspace import Workspace

_LARGEST_COPY = 1 << 20


class _Entry(Struct, frozen=True):
    mode: int
    content: bytes | None = None
    """A file's bytes, or where a link leads."""
    stamp: int = 0
    """The time of the last change, for what cannot be copied and so can only be set aside."""


class ProtectedPathRestorer:
    """Remembers paths for as long as any sandboxed command of a session runs.

    Commands share one record: a record of its own could take another's change for the original.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._hidden = set(map(str, workspace.hidden))  # Soba's own files, which it may be writing
        self._before: dict[str, dict[str, _Entry]] = {}
        self._commands = 0

    def enter(self, paths: Sequence[Path]) -> None:
        """A command that could change `paths` is about to start. `leave` must follow."""
        self._commands += 1
        for path in map(str, paths):
            if path not in self._before:
                self._before[path] = self._record(path)

    def leave(self) -> str:
        """A command has ended: `restore`, and after the last one forget."""
        try:
            return self.restore()
        finally:
            self._commands -= 1
            if not self._commands:
                self._before.clear()

    def restore(self) -> str:
        """Put back what changed, and say what that was.

        The change may be the user's own, so what is taken away is kept in the temp folder.
        """
        undone, failed, aside = [], [], ""
        for root, before in self._before.items():
            parent = os.path.dirname(root)
            if self._record(root) == before or not os.path.lexists(parent):
                continue
            try:
                if os.path.realpath(parent) != parent:  # writing there would follow a new link
                    raise NotADirectoryError(parent)
                aside = aside or tempfile.mkdtemp(prefix="undone-", dir=self._workspace.temp)
                self._put_back(root, before, aside)
                undone.append(os.path.relpath(root, self._workspace.root))
            except OSError:
                failed.append(os.path.relpath(root, self._workspace.root))
        notes = []
        if undone:
            notes.append(
                f"The sandbox keeps {', '.join(undone)} read-only, so a change made while a "
                f"sandboxed command ran was undone. The changed version is in {aside}."
            )
        if failed:
            notes.append(
                f"A change to {', '.join(failed)} could not be undone. Check it before using git."
            )
        return " ".join(notes)

    def _put_back(self, root: str, before: dict[str, _Entry], aside: str) -> None:
        now = self._record(root)
        for path, entry in now.items():
            old = before.get(path)
            if old and stat.S_ISDIR(old.mode) and stat.S_ISDIR(entry.mode):
                os.chmod(path, stat.S_IMODE(old.mode))
            elif old != entry and os.path.lexists(path):  # else it went with its folder
                shutil.move(path, tempfile.mkdtemp(dir=aside))
        for path, entry in before.items():
            if os.path.lexists(path):
                continue
            if stat.S_ISDIR(entry.mode):
                os.mkdir(path, stat.S_IMODE(entry.mode))
            elif entry.content is not None and stat.S_ISLNK(entry.mode):
                os.symlink(entry.content, path)
            elif entry.content is not None:
                with open(path, "xb") as file:
                    file.write(entry.content)
                    os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))

    def _record(self, root: str) -> dict[str, _Entry]:
        """All that is at and under `root`, each folder before its content."""
        entries, waiting = {}, [root]
        while waiting:
            if (path := waiting.pop()) in self._hidden:
                continue
            with suppress(OSError):
                status = os.lstat(path)
                mode = status.st_mode
                entries[path] = _Entry(mode, stamp=status.st_ctime_ns)
                if stat.S_ISDIR(mode):
                    entries[path] = _Entry(mode)
                    waiting += [f"{path}/{name}" for name in os.listdir(path)]
                elif stat.S_ISLNK(mode):
                    entries[path] = _Entry(mode, os.readlink(os.fsencode(path)))
                elif stat.S_ISREG(mode) and status.st_size <= _LARGEST_COPY:
                    with open(path, "rb", buffering=0) as file:
                        entries[path] = _Entry(mode, file.read())
        return entries
