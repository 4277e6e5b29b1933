"""Reading version 1 of a run's record, in which snapshots were git trees."""

import os
import stat
from typing import Any

import msgspec
from msgspec import Struct

from soba.snapshots.changes import FileChange, FolderChange
from soba.snapshots.private_git import split_paths
from soba.snapshots.repository import SnapshotRepository
from soba.snapshots.run_changes import RunChanges
from soba.snapshots.snapshot import (
    UNKNOWN_ATTRIBUTES,
    Entry,
    FileVersion,
    Omission,
    Snapshot,
    folders_above,
    identity_stamp,
    join,
    lstat,
)

_FOLDER = Entry(0, stat.S_IFDIR, -1, -1)


class _FileChange(Struct):
    path: bytes
    before: FileVersion
    after: FileVersion
    shared: bool = False


class _Snapshot(Struct):
    time: float
    tree: str = ""
    hidden: set[str] = set()
    outside: dict[str, int | None] = {}
    """The identity stamp of each file that is not stored, and the inode of each ignored folder."""
    skipped: set[str] = set()
    """The part of `outside` that is not ignored, but too large or unreadable."""
    folders: set[str] = set()


class _Record(Struct):
    run_id: str
    session_id: str
    changes: list[_FileChange] = []
    folders: set[str] = set()
    left: set[str] = set()
    partial: bool = False
    pending: _Snapshot | None = None
    undone: bool = False


def convert(repository: SnapshotRepository, saved: dict[str, Any]) -> RunChanges:
    """Convert a version 1 record. Raises ValueError if it is damaged."""
    record = msgspec.convert(saved, _Record)
    files = dict.fromkeys(sorted(record.left), FileChange.unmeasured("unknown"))
    for change in record.changes:
        files[os.fsdecode(change.path)] = FileChange(
            change.before, change.after, shared=change.shared
        )
    return RunChanges(
        run_id=record.run_id,
        session_id=record.session_id,
        files=files,
        folders=dict.fromkeys(record.folders, FolderChange(None, UNKNOWN_ATTRIBUTES)),
        partial=record.partial,
        open_step=_convert_snapshot(repository, record.pending) if record.pending else None,
        undone=record.undone,
    )


def _convert_snapshot(repository: SnapshotRepository, old: _Snapshot) -> Snapshot:
    entries = {}
    for line in split_paths(repository.git.run("ls-tree", "-r", "-z", old.tree)):
        fields, _, path = line.partition("\t")
        mode, _, blob = fields.split()
        entries[path] = Entry(0, int(mode, 8), -1, -1, bytes.fromhex(blob))
    folders = old.folders | folders_above([*entries, *old.outside, *old.folders])
    entries |= dict.fromkeys(folders, _FOLDER)
    for path, stamp in old.outside.items():
        reason: Omission = "large" if path in old.skipped else "ignored"
        entries[path] = _omitted_entry(repository, path, stamp or 0, reason)
    for path in (join(folder, ".git") for folder in ("", *folders)):  # version 1 did not note them
        if lstat(repository.workspace / path):
            entries[path] = _omitted_entry(repository, path, None, "repository")
    snapshot = Snapshot(time=old.time, hidden=old.hidden, listings={"": {}})
    for path, entry in entries.items():
        folder, _, name = path.rpartition("/")
        snapshot.listings.setdefault(folder, {})[name] = entry
    return snapshot


def _omitted_entry(
    repository: SnapshotRepository, path: str, stamp: int | None, reason: Omission
) -> Entry:
    """The entry for what was not stored. With no `stamp`, it is taken to be unchanged."""
    place = repository.workspace / path
    status = lstat(place)
    if status and stamp in (None, status.st_ino):
        stamp = identity_stamp(place, status)
    return Entry(stamp or 0, status.st_mode if status else stat.S_IFREG, -1, -1, omitted=reason)
