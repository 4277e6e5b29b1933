"""What happened in a workspace since a snapshot, and how much of that can be put back."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from soba.snapshots.exclusions import is_cache
from soba.snapshots.repository import (
    Snapshot,
    SnapshotRepository,
    TooLargeError,
    Version,
    folders_above,
    stamp,
)
from soba.system.files import birth_time_ns

# File systems stamp times from a clock that lags, and some only in whole seconds.
_CLOCK_SLACK = 0.02


class SnapshotDiff(Struct, kw_only=True):
    after: Snapshot | None = None
    changes: dict[str, tuple[Version, Version]] = {}
    """What can be put back."""
    left: set[str] = set()
    """What has changed too, but has no earlier version in the snapshot."""
    ignored: set[str] = set()
    """The part of `left` that is ignored."""
    folders: set[str] = set()
    """Those that were made."""
    overflow: TooLargeError | None = None
    """Why the rest is unknown."""

    def among(self, paths: Collection[str]) -> "SnapshotDiff":
        changes = {path: pair for path, pair in self.changes.items() if path in paths}
        folders = self.folders & folders_above(changes)
        return SnapshotDiff(after=self.after, changes=changes, folders=folders)


async def measure(shadow: SnapshotRepository, before: Snapshot) -> SnapshotDiff:
    step = SnapshotDiff()
    try:
        after = await shadow.snapshot(before.hidden)
    except TooLargeError as error:
        step.overflow = error
        try:
            after = await shadow.snapshot(before.hidden, new_files=False)
        except TooLargeError:
            return step
    step.after = after
    root, hidden = shadow.workspace, tuple(f"{path}/" for path in after.hidden)
    found = await shadow.changes(before.tree, after.tree)
    found = {path: pair for path, pair in found.items() if not f"{path}/".startswith(hidden)}

    step.ignored = {
        path
        for path, was in before.outside.items()
        if stamp(f"{root}/{path}") != was and not is_cache(path)
    }
    step.left = step.ignored | (after.skipped - before.outside.keys() - found.keys())
    step.ignored -= before.skipped | found.keys()

    def was_outside(path: str) -> bool:
        return not before.outside.keys().isdisjoint((path, *folders_above([path])))

    replaced = {old[7:] for old, _ in found.values() if old}
    # A stored file has gone and no other, so an old file with new content is that one, edited.
    renamed = not step.ignored and any(new is None for _, new in found.values())
    for path, (old, new) in found.items():
        if old or not new:
            step.changes[path] = old, new
            continue
        with suppress(OSError):
            status = (root / path).lstat()
            if was_outside(path):  # it has only ceased to be ignored, or too large
                if path not in before.outside and _since(status.st_ctime, before):
                    step.left.add(path)
            elif (
                new[7:] in replaced
                or status.st_nlink > 1
                or _since(_born(root / path, status), before)
                or (renamed and _since(status.st_mtime, before))
            ):
                step.changes[path] = old, new
            else:  # moved in from where no snapshot reaches, so this may be the only copy
                step.left.add(path)

    created = [path for path, (old, _) in step.changes.items() if not old]
    if made := (after.folders | folders_above(created)) - before.folders:
        made -= await shadow.folders_in(before.tree)
        step.folders = {path for path in made if not was_outside(path)}
    return step


def _since(moment: float, snapshot: Snapshot) -> bool:
    return moment >= snapshot.time - (2 if moment.is_integer() else _CLOCK_SLACK)


def _born(path: Path, status: os.stat_result) -> float:
    """When a file was made, which moving it does not change. Failing that, when it was written."""
    if born := birth_time_ns(path):
        return born / 10**9
    return getattr(status, "st_birthtime", status.st_mtime)
