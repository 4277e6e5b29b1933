"""Comparing two snapshots, and working out which of the changes can be undone."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from soba.sandbox.placeholders import has_placeholder_mode
from soba.snapshots.changes import ChangeSet, FileChange, FolderChange, Reason
from soba.snapshots.exclusions import STAGING_PREFIX, is_cache
from soba.snapshots.repository import SnapshotRepository
from soba.snapshots.scanner import WorkspaceTooLargeError
from soba.snapshots.snapshot import (
    UNKNOWN_ATTRIBUTES,
    Entry,
    Snapshot,
    blob_of,
    differing_paths,
    folders_above,
    identity_stamp,
    lstat,
)
from soba.system.files import birth_time_ns


class SnapshotDiff(ChangeSet, kw_only=True):
    """The changes to a workspace since a snapshot."""

    after: Snapshot | None = None
    overflow: WorkspaceTooLargeError | None = None
    """The limit that the workspace exceeded, if that left other changes unknown."""


async def diff_since(
    repository: SnapshotRepository, before: Snapshot, covered: Collection[str] = ()
) -> SnapshotDiff:
    """Take a new snapshot of what `before` covers, and compare them. Lock the repository first.

    The `covered` files are stored even if they are ignored.
    """
    if before.only is None:
        return await repository.in_thread(lambda: _diff_workspace(repository, before, covered))
    after = repository.snapshot_files(before.only)
    changes = compare(repository.workspace, before, after)
    return SnapshotDiff(files=changes.files, folders=changes.folders, after=after)


def _diff_workspace(
    repository: SnapshotRepository, before: Snapshot, covered: Collection[str]
) -> SnapshotDiff:
    overflow = None
    try:
        after = repository.snapshot_workspace(before.hidden, covered)
    except WorkspaceTooLargeError as error:
        overflow = error
        try:
            after = repository.snapshot_workspace(before.hidden, new_files=False)
        except WorkspaceTooLargeError:
            return SnapshotDiff(overflow=overflow)
    changes = compare(repository.workspace, before, after)
    return SnapshotDiff(
        files=changes.files, folders=changes.folders, after=after, overflow=overflow
    )


def compare(
    workspace: Path, before: Snapshot, after: Snapshot, paths: Iterable[str] | None = None
) -> ChangeSet:
    """The changes between two snapshots, at these `paths` or at all. `after` must be fresh."""
    hidden = tuple(f"{path}/" for path in before.hidden | after.hidden)
    changes = ChangeSet()
    for path in sorted(differing_paths(before, after) if paths is None else paths):
        if f"{path}/".startswith(hidden) or path.rpartition("/")[2].startswith(STAGING_PREFIX):
            continue
        old, new = _users_entry(before, path), _users_entry(after, path)
        if not new and after.omits_folder_of(path):
            continue
        if not old and before.omits_folder_of(path):  # it came into view, and need not be new
            status = lstat(workspace / path)
            if new and new.blob and status and before.precedes(status.st_ctime):
                changes.files[path] = FileChange.unmeasured(_ignored(path))
            continue
        if file := _file_change(workspace, path, old, new):
            changes.files[path] = file
        if folder := _folder_change(old, new):
            changes.folders[path] = folder
    if before.only is None:
        _leave_what_moved_in(workspace, before, changes)
    moves = changes.moves
    moved = {*moves, *moves.values()}
    changes.files = {p: c for p, c in changes.files.items() if c.omitted != "cache" or p in moved}
    return changes


def _users_entry(snapshot: Snapshot, path: str) -> Entry | None:
    entry = snapshot.get(path)
    return None if entry and has_placeholder_mode(entry.mode) else entry


def _ignored(path: str) -> Reason:
    return "cache" if is_cache(path) else "ignored"


def _file_change(
    workspace: Path, path: str, old: Entry | None, new: Entry | None
) -> FileChange | None:
    reason: Reason = old.omitted if old else ""
    if old and new and old.omitted and not new.omitted:
        status = lstat(workspace / path)
        untouched = status and identity_stamp(workspace / path, status) == old.stamp
        if untouched and not (old.is_folder and old.omitted == "unreadable"):
            return None
    # A stored file can be restored even if what replaced it was not stored.
    if new and not reason and (not (old and old.blob) or new.omitted == "changing"):
        reason = new.omitted
    change = FileChange(
        old.version if old else None,
        new.version if new else None,
        old.attributes if old and old.version else UNKNOWN_ATTRIBUTES,
        new.attributes if new and new.version else UNKNOWN_ATTRIBUTES,
        omitted=_ignored(path) if reason == "ignored" else reason,
        too_large=bool(new and new.omitted == "large"),
    )
    return None if change.is_void else change


def _folder_change(old: Entry | None, new: Entry | None) -> FolderChange | None:
    folders = [entry if entry and entry.is_folder else None for entry in (old, new)]
    known = [f if f and f.omitted in ("", "unreadable") else None for f in folders]
    before, after = (folder.attributes if folder else None for folder in known)
    if before == after or (all(folders) and (not all(known) or before == UNKNOWN_ATTRIBUTES)):
        return None
    return FolderChange(before, after)


def _leave_what_moved_in(workspace: Path, before: Snapshot, changes: ChangeSet) -> None:
    """Keep undo from removing what is new only to the snapshots, as it may be the only copy."""
    files = changes.files.values()
    replaced = {blob_of(change.before) for change in files}
    # If a stored file vanished and no ignored path changed, an old file that appears with fresh
    # content is taken to be that file, renamed and edited.
    renamed = any(not change.after and not change.omitted for change in files) and not any(
        change.before and change.omitted == "ignored" for change in files
    )
    created = []
    for path, change in changes.restorable.items():
        if change.before:
            continue
        if (
            blob_of(change.after) in replaced
            or not (status := lstat(workspace / path))
            or status.st_nlink > 1
            or before.precedes(_creation_time(workspace / path, status))
            or (renamed and before.precedes(status.st_mtime))
        ):
            created.append(path)
        else:
            changes.files[path] = replace(change, omitted="moved_in")
    filled = folders_above(created)
    inodes = {entry.stamp for path in changes.folders if (entry := before.get(path))}
    for path in [p for p, c in changes.folders.items() if not c.before and p not in filled]:
        status = lstat(workspace / path)
        is_old = status and not before.precedes(_creation_time(workspace / path, status))
        if status and is_old and status.st_ino not in inodes:
            del changes.folders[path]


def _creation_time(path: Path, status: os.stat_result) -> float:
    """Return when a file was created, which a move keeps, or else when it was last written."""
    if born := birth_time_ns(path):
        return born / 10**9
    return getattr(status, "st_birthtime", status.st_mtime)
