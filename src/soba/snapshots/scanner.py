"""Taking a snapshot: listing a workspace, and storing the files that changed since the last one."""

import os
import stat
import threading
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from soba.core.errors import StorageError
from soba.snapshots.git_index import GitIndexReader
from soba.snapshots.object_store import ObjectStore, disk_bytes
from soba.snapshots.private_git import PrivateGit
from soba.snapshots.snapshot import (
    MAX_FILE_BYTES,
    ROOT,
    Entry,
    Listings,
    Omission,
    Snapshot,
    change_stamp,
    folders_above,
    identity_stamp,
    join,
    lstat,
)
from soba.snapshots.tracked_files import tracked_listings
from soba.system.git import repository_root

if TYPE_CHECKING:
    from soba.sandbox.private_files import PrivateFiles

MAX_NEW_FILES = 150_000
MAX_NEW_BYTES = 2 << 30
RECENT_SECONDS = 1.0
"""How lately a file must have been written to be among `Snapshot.recently_written`."""
_LISTING_SECONDS = 30
_READ_ATTEMPTS = 3
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

_Found = tuple[str, str, os.stat_result]
"""A folder's path, a name in it, and the status of what has that name."""


class WorkspaceTooLargeError(StorageError):
    """The workspace has too many files or bytes for a snapshot, or takes too long to list."""


class Progress:
    """What a snapshot or an undo in a thread shares with the task that waits for it."""

    def __init__(self) -> None:
        self.done = 0
        self.total = 0
        """The number of files to read. It is 0 until the workspace has been listed."""
        self.cancelled = threading.Event()


class WorkspaceScanner:
    """Takes one snapshot. Its methods block, and raise StorageError or OSError.

    A command may be changing the workspace meanwhile. So whatever is opened must be the file or
    folder that was listed, and not what a new link leads to.
    """

    def __init__(
        self,
        workspace: Path,
        objects: ObjectStore,
        hidden: Iterable[str],
        progress: Progress,
        private_files: "PrivateFiles | None" = None,
    ) -> None:
        self._private_files = private_files
        self._workspace = workspace
        self._objects = objects
        self._progress = progress
        self._snapshot = Snapshot(time=time.time(), hidden=set(hidden))
        self._previous: Listings = {}
        self._is_first = False
        self._to_list: list[tuple[str, os.stat_result]] = []
        self._to_read: list[_Found] = []
        self._unknown: list[_Found] = []
        """What the previous snapshot did not cover, and so may be ignored."""

    def scan_files(self, paths: Collection[str]) -> Snapshot:
        """Snapshot only these files, ignored or not, and the folders that they are in."""
        self._snapshot.only = sorted(paths)
        self._snapshot.listings[""] = {}
        for path in sorted({*paths, *folders_above(paths)}):
            folder, _, name = path.rpartition("/")
            if folder in self._snapshot.listings and (status := lstat(self._workspace / path)):
                self._add(folder, name, status)
                if stat.S_ISDIR(status.st_mode):
                    self._snapshot.listings[path] = {}
        return self._store_files()

    def scan_workspace(
        self,
        previous: Listings | None,
        git: PrivateGit,
        indexes: GitIndexReader,
        covered: Collection[str],
        *,
        new_files: bool,
    ) -> Snapshot:
        """Snapshot the workspace, reading only what differs from the `previous` snapshot.

        The `covered` files are stored even if they are ignored. Without `new_files`, whatever
        `previous` lacks is left out.
        """
        self._previous, self._is_first = previous or {}, previous is None
        work_tree = repository_root(self._workspace) if self._is_first else None
        if work_tree and work_tree != self._workspace:
            self._add_tracked(work_tree)
        top = os.lstat(self._workspace)
        self._to_list.append(("", top))
        covered, new_count = {*covered, *folders_above(covered)}, 0
        deadline = time.monotonic() + _LISTING_SECONDS
        while self._to_list:
            self._list_folder(*self._to_list.pop())
            self._check_cancelled()
            if time.monotonic() > deadline:
                raise WorkspaceTooLargeError(f"Listing its files takes over {_LISTING_SECONDS} s.")
            # Git is asked about many paths at once, but an ignored folder is never entered.
            if new_files and (len(self._unknown) > MAX_NEW_FILES or not self._to_list):
                new_count += self._add_unknown(git, indexes, covered)
            if new_count > MAX_NEW_FILES:
                raise WorkspaceTooLargeError(
                    f"It has over {MAX_NEW_FILES:,} files that git neither tracks nor ignores."
                )
        for folder, name, status in self._unknown:
            if name in self._previous.get(folder, ()):
                self._omit(folder, name, status, "ignored")
        self._snapshot.listings[""][ROOT] = Entry.for_folder(top)
        return self._store_files()

    def _add_tracked(self, work_tree: Path) -> None:
        """Take what a repository tracks for the previous snapshot of its files."""
        for folder, entries in tracked_listings(work_tree, self._workspace, self._objects).items():
            self._previous[folder] = self._previous.get(folder, {}) | entries

    def _list_folder(self, folder: str, listed: os.stat_result) -> None:
        try:
            found = self._read_folder(folder, listed)
        except OSError:
            if not folder:
                raise
            parent, _, name = folder.rpartition("/")
            self._omit(parent, name, listed, "unreadable")
            return
        if self._is_first and ".git" in found:
            self._add_tracked(self._workspace / folder)
        entries = self._snapshot.listings[folder] = {}
        known, hidden = self._previous.get(folder, {}), self._snapshot.hidden
        if self._private_files:
            private = self._private_files.among(self._workspace / folder, found)
            hidden.update(join(folder, name) for name in private)
        for name, status in found.items():
            old = known.get(name)
            if hidden and join(folder, name) in hidden:
                continue
            if old and old.blob and old.stamp == change_stamp(status):
                if old.mode != status.st_mode:  # git's index holds only the executable bit
                    old = Entry(old.stamp, status.st_mode, status.st_uid, status.st_gid, old.blob)
                entries[name] = old
            elif name == ".git":
                self._omit(folder, name, status, "repository")
            elif old and old.omitted != "ignored":
                self._add(folder, name, status)
            else:
                self._unknown.append((folder, name, status))

    def _read_folder(self, folder: str, listed: os.stat_result) -> dict[str, os.stat_result]:
        descriptor = os.open(f"{self._workspace}/{folder}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not os.path.samestat(os.fstat(descriptor), listed):
                raise FileNotFoundError(folder)
            found = {}
            for name in os.listdir(descriptor):
                try:
                    found[name] = os.lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
            return found
        finally:
            os.close(descriptor)

    def _add_unknown(self, git: PrivateGit, indexes: GitIndexReader, covered: set[str]) -> int:
        """Add or omit each path that may be ignored, and return how many were added."""
        unknown, self._unknown = self._unknown, []
        paths = [join(folder, name) for folder, name, _ in unknown]
        ignored = git.filter_ignored(paths) - covered if paths else set()
        if not self._is_first:  # which starts from all that is tracked
            ignored -= indexes.filter_tracked(ignored)
        for path, found in zip(paths, unknown, strict=True):
            if path in ignored:
                self._omit(*found, "ignored")
            else:
                self._add(*found)
        return len(paths) - len(ignored)

    def _add(self, folder: str, name: str, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            self._snapshot.listings[folder][name] = Entry.for_folder(status)
            self._to_list.append((join(folder, name), status))
        elif status.st_size > MAX_FILE_BYTES:
            self._omit(folder, name, status, "large")
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            self._to_read.append((folder, name, status))

    def _omit(self, folder: str, name: str, status: os.stat_result, why: Omission) -> None:
        stamp = identity_stamp(f"{self._workspace}/{join(folder, name)}", status)
        entry = Entry(stamp, status.st_mode, status.st_uid, status.st_gid, omitted=why)
        self._set_entry(folder, name, status, entry)

    def _set_entry(self, folder: str, name: str, status: os.stat_result, entry: Entry) -> None:
        self._snapshot.listings[folder][name] = entry
        if status.st_mtime > self._snapshot.time - RECENT_SECONDS:
            old = self._previous.get(folder, {}).get(name)
            if not old or old.version != entry.version:
                self._snapshot.recently_written.add(join(folder, name))

    def _store_files(self) -> Snapshot:
        needed = 0
        for folder, name, status in self._to_read:
            # A tracked file that git last saw elsewhere, as in a copied repository, is only read.
            if not (self._is_first and self._previous_blob(folder, name)):
                needed += disk_bytes(status.st_size)
        if needed > MAX_NEW_BYTES:
            raise WorkspaceTooLargeError(
                f"It has over {MAX_NEW_BYTES >> 30} GiB of files to copy that are not ignored."
            )
        self._objects.require_space(needed)
        self._progress.total = len(self._to_read)
        for found in self._to_read:
            self._check_cancelled()
            self._store_file(*found)
            self._progress.done += 1
        return self._snapshot

    def _store_file(self, folder: str, name: str, status: os.stat_result) -> None:
        path = f"{self._workspace}/{join(folder, name)}"
        for _ in range(_READ_ATTEMPTS):
            try:
                data, now = read_file(path, status)
            except FileNotFoundError:
                return
            except OSError:
                self._omit(folder, name, status, "unreadable")
                return
            if data is not None:
                blob = self._objects.add(data, self._previous_blob(folder, name))
                # A file this new could change again, and keep its times.
                stamp = 0 if self._snapshot.precedes(now.st_ctime) else change_stamp(now)
                entry = Entry(stamp, now.st_mode, now.st_uid, now.st_gid, blob)
                self._set_entry(folder, name, now, entry)
                return
            # It was replaced, as editors do. Its folders may have been too, by links.
            if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
                break
            status = now
        self._omit(folder, name, status, "changing")

    def _previous_blob(self, folder: str, name: str) -> bytes:
        old = self._previous.get(folder, {}).get(name)
        return old.blob if old else b""

    def _check_cancelled(self) -> None:
        if self._progress.cancelled.is_set():
            raise StorageError("The snapshot was cancelled.")


def read_file(path: str, listed: os.stat_result) -> tuple[bytes | None, os.stat_result]:
    """Return a file's content and its status. The content is None if it is not as listed."""
    if stat.S_ISLNK(listed.st_mode):
        data, now = os.fsencode(os.readlink(path)), os.lstat(path)
    else:
        with open(os.open(path, _READ_FLAGS), "rb") as file:
            data = file.read(min(listed.st_size, MAX_FILE_BYTES) + 1) or b""
            now = os.fstat(file.fileno())
    unchanged = change_stamp(now) == change_stamp(listed) and len(data) <= MAX_FILE_BYTES
    return data if unchanged else None, now
