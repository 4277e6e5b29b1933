"""Planned changes to files, and writing several of them as one: all or none."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from soba.core.errors import ToolError
from soba.tools.diagnostics import FileChange
from soba.tools.files import disk

MAX_LOADED_BYTES = 8 << 20
"""The maximum number of bytes of one file that are loaded into memory."""


class FileBeforeEdit(Struct, frozen=True):
    """A file before a change. If it does not exist, it has no `status` and no `version`."""

    path: str
    """The path as the model gave it. `target` is the resolved one."""
    target: Path
    data: bytes = b""
    status: os.stat_result | None = None
    version: disk.FileVersion | None = None

    @property
    def fully_loaded(self) -> bool:
        """Whether `data` is all of the file."""
        return self.status is None or self.status.st_size <= MAX_LOADED_BYTES

    @property
    def is_named_notebook(self) -> bool:
        """Whether the file has the name of a Jupyter notebook."""
        return self.target.suffix.lower() == ".ipynb"

    def has_content(self, data: bytes) -> bool:
        """Whether the file exists and holds exactly `data`."""
        return self.status is not None and self.fully_loaded and data == self.data


class FileUpdate(Struct, frozen=True):
    """A file, and the content that it is to have. None deletes it."""

    original: FileBeforeEdit
    data: bytes | None
    is_known: bool = False
    """Whether the model has given all of `data`, and so need not read it."""
    moved_from: FileBeforeEdit | None = None
    """The file that `data` comes from, whose mode it keeps. Another update removes that."""

    @property
    def changes_file(self) -> bool:
        """Whether the file is not yet as it is to be."""
        if self.data is None:
            return self.original.status is not None
        return not self.original.has_content(self.data)

    @property
    def is_rename(self) -> bool:
        """Whether a file moves to a name that had none."""
        return bool(self.moved_from and not self.original.status)

    @property
    def source(self) -> FileBeforeEdit:
        """The file to compare `data` with."""
        return self.moved_from if self.moved_from and self.is_rename else self.original

    def as_change(self) -> FileChange:
        """The update as diagnostics take it."""
        source = self.moved_from or self.original
        before = source.data if source.status else None
        moved_from = self.moved_from.target if self.moved_from else None
        return FileChange(self.original.target, before, self.data, moved_from)


def write_updates(updates: Sequence[FileUpdate], tool: str) -> list[disk.FileVersion | None]:
    """Write every update and return the new versions, or put back the files and raise ToolError.

    Deletions come last, so that a kill in between loses no file that was being moved.
    """
    versions: dict[Path, disk.FileVersion] = {}
    done: list[FileUpdate] = []
    new_folders: set[Path] = set()
    try:
        for update in sorted(updates, key=lambda update: update.data is None):
            original = update.original
            with disk.translate_os_errors(_verb(update, tool), original.path):
                if update.data is None:
                    disk.delete(original.target)
                else:
                    if not original.status:
                        new_folders.update(up for up in original.target.parents if not up.exists())
                    like = update.moved_from.status if update.moved_from else None
                    versions[original.target] = disk.write_file(
                        original.target, update.data, original.status, like
                    )
            done.append(update)
    except ToolError as error:
        lost = [update.original.path for update in reversed(done) if not _put_back(update)]
        for folder in sorted(new_folders, reverse=True):
            with suppress(OSError):
                disk.delete(folder, is_folder=True)
        if lost:
            cause = str(error).removesuffix(disk.NOTHING_CHANGED)
            raise ToolError(
                f"{cause} Changed, and could not be put back: {', '.join(lost)}."
            ) from None
        raise
    return [versions.get(update.original.target) for update in updates]


def _verb(update: FileUpdate, tool: str) -> str:
    if update.data is None:
        return "delete"
    return "edit" if tool == "edit" else "write"


def _put_back(update: FileUpdate) -> bool:
    original = update.original
    try:
        if not original.status:
            disk.delete(original.target)
        elif not original.fully_loaded:
            return False
        else:
            current = None if update.data is None else os.lstat(original.target)
            disk.write_file(original.target, original.data, current, original.status)
    except OSError:
        return False
    return True
