"""Comparing a workspace with an earlier snapshot, and working out which changes can be undone."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from soba.snapshots.exclusions import is_cache
from soba.snapshots.repository import (
    Snapshot,
    SnapshotRepository,
    StoredVersion,
    WorkspaceTooLargeError,
    file_stamp,
    folders_above,
)
from soba.system.files import birth_time_ns

# File systems stamp times from a clock that lags, and some only in whole seconds.
_CLOCK_SLACK_SECONDS = 0.02


class SnapshotDiff(Struct, kw_only=True):
    """The changes to a workspace between two snapshots."""

    after: Snapshot | None = None
    changes: dict[str, tuple[StoredVersion, StoredVersion]] = {}
    """The old and new version of each path that can be restored."""
    left: set[str] = set()
    """The paths that changed too, but have no earlier version in the snapshot."""
    ignored: set[str] = set()
    """Those of the unrestorable paths that an ignore rule covers."""
    folders: set[str] = set()
    """The folders that were created."""
    overflow: WorkspaceTooLargeError | None = None
    """The limit that the workspace exceeded, if that left other changes unknown."""

    def restricted_to(self, paths: Collection[str]) -> "SnapshotDiff":
        """Return only the restorable changes to `paths`, with the folders created for them."""
        changes = {path: pair for path, pair in self.changes.items() if path in paths}
        folders = self.folders & folders_above(changes)
        return SnapshotDiff(after=self.after, changes=changes, folders=folders)


async def diff_since(repository: SnapshotRepository, before: Snapshot) -> SnapshotDiff:
    """Take a new snapshot and compare it with `before`. The repository must be locked."""
    diff = SnapshotDiff()
    try:
        after = await repository.snapshot(before.hidden)
    except WorkspaceTooLargeError as error:
        diff.overflow = error
        try:
            after = await repository.snapshot(before.hidden, new_files=False)
        except WorkspaceTooLargeError:
            return diff
    diff.after = after
    root, hidden = repository.workspace, tuple(f"{path}/" for path in after.hidden)
    found = await repository.changes(before.tree, after.tree)
    found = {path: pair for path, pair in found.items() if not f"{path}/".startswith(hidden)}

    diff.ignored = {
        path
        for path, was in before.outside.items()
        if file_stamp(f"{root}/{path}") != was and not is_cache(path)
    }
    diff.left = diff.ignored | (after.skipped - before.outside.keys() - found.keys())
    diff.ignored -= before.skipped | found.keys()

    def was_outside(path: str) -> bool:
        return not before.outside.keys().isdisjoint((path, *folders_above([path])))

    replaced = {old[7:] for old, _ in found.values() if old}
    # If a stored file vanished and no ignored path changed, an old file that appears with fresh
    # content is taken to be that file, renamed and edited.
    renamed = not diff.ignored and any(new is None for _, new in found.values())
    for path, (old, new) in found.items():
        if old or not new:
            diff.changes[path] = old, new
            continue
        with suppress(OSError):
            status = (root / path).lstat()
            if was_outside(path):  # not new: it used to be ignored or too large
                if path not in before.outside and _is_after(status.st_ctime, before):
                    diff.left.add(path)
            elif (
                new[7:] in replaced
                or status.st_nlink > 1
                or _is_after(_creation_time(root / path, status), before)
                or (renamed and _is_after(status.st_mtime, before))
            ):
                diff.changes[path] = old, new
            else:  # moved in from outside the snapshot, so deleting it could lose the only copy
                diff.left.add(path)

    created = [path for path, (old, _) in diff.changes.items() if not old]
    if made := (after.folders | folders_above(created)) - before.folders:
        made -= await repository.folders_in(before.tree)
        diff.folders = {path for path in made if not was_outside(path)}
    return diff


def _is_after(moment: float, snapshot: Snapshot) -> bool:
    return moment >= snapshot.time - (2 if moment.is_integer() else _CLOCK_SLACK_SECONDS)


def _creation_time(path: Path, status: os.stat_result) -> float:
    """Return when a file was created, which a move keeps, or else when it was last written."""
    if born := birth_time_ns(path):
        return born / 10**9
    return getattr(status, "st_birthtime", status.st_mtime)
