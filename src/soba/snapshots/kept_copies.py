"""Copying the files that a run changed, and nothing else, out of its workspace.

Anything may be changing the workspace meanwhile. So no link is followed at any depth, every check
is made on the open file, and a copy counts only if it is what the run's last step left.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from soba.core import kept_files
from soba.core.kept_files import KeptFileList, Omission
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.sandbox.workspace import Workspace
from soba.snapshots.authorship import Authorship
from soba.snapshots.changes import FileChange
from soba.snapshots.exclusions import is_cache
from soba.snapshots.snapshot import blob_of, change_stamp

_CHUNK_BYTES = 1 << 20
_OVERLAP_CHARACTERS = 64
"""More than the part of a key by which it is recognized."""
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class _NotKept(Exception):
    def __init__(self, reason: Omission) -> None:
        self.reason = reason


class KeptFileCopier:
    """Copies one run's changed files. Its methods block."""

    def __init__(
        self, workspace: Workspace, authorship: Authorship, secrets: Secrets, copies: Iterator[Path]
    ) -> None:
        """`copies` gives the place for each copy that is kept, in turn."""
        self._workspace = workspace
        self._authorship = authorship
        self._secrets = secrets
        self._copies, self._next_copy = copies, next(copies)
        self._listed = KeptFileList({}, {})
        self._total_bytes = 0

    def copy(self, changes: Mapping[str, FileChange], reported: Sequence[str]) -> KeptFileList:
        """Copy what can be kept of `changes`. `reported` are the paths in the run's receipt."""
        new_folders = []
        for path, change in changes.items():
            if change.omitted == "ignored" and not change.before and self._is_own_folder(path):
                new_folders.append(path)
            if change.omitted not in ("cache", "repository"):
                self._keep(path, change)
        # Last, so that a build's many files do not crowd out the others.
        for folder in new_folders:
            for path in self._files_in(folder):
                self._keep(path, None)
                if len(self._listed.omitted) >= kept_files.MAX_FILES:
                    break
        for name in reported:
            if name not in self._listed.sizes and name not in self._listed.omitted:
                self._omit(name, "unknown")
        return self._listed

    def _is_own_folder(self, path: str) -> bool:
        with suppress(OSError), self._open_parent(path) as (parent, name):
            status = os.lstat(name, dir_fd=parent)
            is_own = path not in self._authorship.foreign
            return (
                is_own
                and stat.S_ISDIR(status.st_mode)
                and self._authorship.is_as_left(path, status)
            )
        return False

    def _files_in(self, folder: str) -> Iterator[str]:
        """List a folder that the run made, and that snapshots do not enter as git ignores it."""
        root = self._workspace.root
        for parent, folders, names in os.walk(root / folder):
            folders[:] = sorted(name for name in folders if name != ".git" and not is_cache(name))
            yield from (str(Path(parent, name).relative_to(root)) for name in sorted(names))

    def _keep(self, path: str, change: FileChange | None) -> None:
        name = replace_surrogates(path)
        if (
            not kept_files.is_valid_path(name)
            or name in self._listed.sizes
            or self._workspace.is_hidden(self._workspace.root / path)
            or self._secrets.found_in(name)
        ):
            return
        try:
            size = self._copy_file(path, change)
        except _NotKept as refusal:
            self._omit(name, refusal.reason)
            with suppress(OSError):
                self._next_copy.unlink()
        else:
            self._listed.sizes[name] = size
            self._total_bytes += size
            self._next_copy = next(self._copies)

    def _omit(self, name: str, reason: Omission) -> None:
        if len(self._listed.omitted) < kept_files.MAX_FILES and kept_files.is_valid_path(name):
            self._listed.omitted[name] = reason

    def _copy_file(self, path: str, change: FileChange | None) -> int:
        """Copy a file to the next place, and return its size. Raises _NotKept."""
        is_foreign = replace_surrogates(path) in self._authorship.foreign
        if is_foreign or (change and not change.is_reported):
            raise _NotKept("not_own")
        if change and not change.after:
            raise _NotKept("deleted")
        try:
            with self._open_file(path) as file:
                status = os.fstat(file.fileno())
                self._check(path, change, status)
                blob = self._write_copy(file, status.st_size)
                is_steady = change_stamp(os.fstat(file.fileno())) == change_stamp(status)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENOTDIR):
                raise _NotKept("not_regular") from error
            raise _NotKept("not_own" if error.errno == errno.ENOENT else "storage") from error
        if not is_steady or (change and blob_of(change.after) not in (b"", blob)):
            raise _NotKept("not_own")
        return status.st_size

    def _check(self, path: str, change: FileChange | None, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise _NotKept("not_regular")
        if change:
            is_own = bool(blob_of(change.after)) or self._authorship.is_as_left(path, status)
        else:
            is_own = self._authorship.changed_during_command(status)
        if not is_own:
            raise _NotKept("not_own")
        if status.st_size > kept_files.MAX_FILE_BYTES:
            raise _NotKept("too_large")
        if (
            len(self._listed.sizes) >= kept_files.MAX_FILES
            or self._total_bytes + status.st_size > kept_files.MAX_TOTAL_BYTES
        ):
            raise _NotKept("too_many")

    def _write_copy(self, file: BinaryIO, size: int) -> bytes:
        """Copy `size` bytes, and return the hash by which git would know them."""
        digest, text = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False), ""
        with self._next_copy.open("wb") as copy:
            while chunk := file.read(min(_CHUNK_BYTES, size - copy.tell())):
                # Masking a key would hand over a file that is not the run's, and may be corrupt.
                text = text[-_OVERLAP_CHARACTERS:] + chunk.decode("latin-1")
                if self._secrets.found_in(text):
                    raise _NotKept("secret")
                digest.update(chunk)
                copy.write(chunk)
        return digest.digest()

    def _open_file(self, path: str) -> BinaryIO:
        with self._open_parent(path) as (parent, name):
            # Merely opening a pipe or a device has effects.
            if not stat.S_ISREG(os.lstat(name, dir_fd=parent).st_mode):
                raise _NotKept("not_regular")
            return open(name, "rb", opener=lambda *_: os.open(name, _FILE_FLAGS, dir_fd=parent))

    @contextmanager
    def _open_parent(self, path: str) -> Iterator[tuple[int, str]]:
        """Give the descriptor of the folder that holds `path`, and the name in it."""
        *folders, name = path.split("/")
        descriptor = os.open(self._workspace.root, _FOLDER_FLAGS)
        try:
            for folder in folders:
                outer, descriptor = descriptor, os.open(folder, _FOLDER_FLAGS, dir_fd=descriptor)
                os.close(outer)
            yield descriptor, name
        finally:
            os.close(descriptor)
