"""Working out what an undo has to do, from a run's changes and the workspace as it is now."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from soba.snapshots.changes import ChangeSet, FileChange
from soba.snapshots.object_store import hash_blob
from soba.snapshots.run_changes import UndoError
from soba.snapshots.scanner import read_file
from soba.snapshots.snapshot import (
    MAX_FILE_BYTES,
    UNKNOWN_ATTRIBUTES,
    Attributes,
    FileVersion,
    attributes_of,
    identity_stamp,
    is_unstored,
    lstat,
    stored_version,
    unstored_version,
)


class UndoPlan(Struct, kw_only=True):
    """The operations of an undo, by relative path."""

    write: dict[str, tuple[str, Attributes]] = {}
    """The stored version and the attributes that each file gets."""
    set_attributes: dict[str, Attributes] = {}
    """The files whose content is right already."""
    remove: list[str] = []
    remove_folders: list[str] = []
    """The folders that stand where a file belongs, innermost first."""
    moves: dict[str, str] = {}
    """The earlier path of each unstored file or folder, by its present one."""
    impossible_moves: dict[str, str] = {}
    overwriting_moves: dict[str, str] = {}
    """The earlier path of each unstored file that was moved over a stored one, by that one's."""
    replaced: dict[str, FileVersion] = {}
    """The present version of each file that is written over or removed."""
    conflicts: list[str] = []
    """The paths that may hold edits that are not the run's."""


class UndoPlanner:
    """Plans one undo. It changes nothing."""

    def __init__(
        self, workspace: Path, run: ChangeSet, accepted: Mapping[str, FileVersion] | None
    ) -> None:
        """`accepted` is `UndoPlan.replaced` from an interrupted undo of the run, if any."""
        self._workspace = workspace
        self._run = run
        self._files = run.restorable
        self._accepted = accepted
        self._plan = UndoPlan()
        # Version 1 has no attributes, but a file that the run renamed still has its own.
        self._renamed = {change.after: p for p, change in self._files.items() if not change.before}

    def plan(self) -> UndoPlan:
        """Make the plan. Raises UndoError if not even `--force` could carry it out."""
        plan = self._plan
        for source, target in self._run.moves.items():
            self._plan_move(source, target)
        for path, change in self._files.items():
            self._plan_file(path, change)
        self._plan_overwriting_moves()
        if self._accepted is None:
            plan.conflicts += (f"{p}/" for p, c in self._run.folders.items() if c.shared)
        # Where case does not count, a file that the run renamed to other case has both names.
        removed = {status.st_ino for path in plan.remove if (status := self._status(path))}
        for path, change in self._files.items():
            status = None if change.after or path in plan.write else self._status(path)
            if change.before and status and status.st_ino in removed:
                plan.write[path] = change.before, attributes_of(status)
        return plan

    def _plan_move(self, source: str, target: str) -> None:
        version = self._run.files[source].after
        if self._identity(target) == version:
            return
        possible = self._identity(source) == version and not self._status(target)
        if possible and self._is_reachable(target):
            self._plan.moves[source] = target
        else:
            self._plan.impossible_moves[source] = target

    def _plan_overwriting_moves(self) -> None:
        """Find the only copies that restoring a file would otherwise leave among the backups."""
        left = ((path, self._run.files[path]) for path in self._run.left)
        gone = {c.before: path for path, c in left if is_unstored(c.before) and not c.after}
        for path in self._plan.write if gone else ():
            identity = self._identity(path)
            earlier = gone.get(identity)
            is_free = earlier and self._identity(earlier) in (None, identity)
            if earlier and is_free and not blocking_ancestor(self._workspace, earlier):
                self._plan.overwriting_moves[path] = earlier

    def _plan_file(self, path: str, change: FileChange) -> None:
        plan = self._plan
        if change.before and not self._is_reachable(path):
            in_the_way = blocking_ancestor(self._workspace, path)
            raise UndoError(f"Nothing was undone: {in_the_way} is no longer a folder.")
        status = self._status(path)
        if status and stat.S_ISDIR(status.st_mode):
            if not change.before:
                return  # the run's file is gone already
            self._clear_folder(path)
            status = None
        now = self._version(path, status)
        if now == change.before:
            differ = change.before_attributes not in (UNKNOWN_ATTRIBUTES, change.after_attributes)
            if differ and status and attributes_of(status) == change.after_attributes:
                plan.set_attributes[path] = change.before_attributes
                self._check_owned(path, now, not change.shared)
            return
        as_left = now == change.after or (
            is_unstored(change.after) and self._identity(path) == change.after
        )
        self._check_owned(path, now, as_left and not change.shared)
        if change.before:
            plan.write[path] = change.before, self._attributes_for(change, status)
        else:
            plan.remove.append(path)

    def _check_owned(self, path: str, now: FileVersion, is_the_runs: bool) -> None:
        """Note the version that is about to be replaced, and a conflict unless it is the run's."""
        self._plan.replaced[path] = now
        accepted = self._accepted is not None and now in (None, self._accepted.get(path))
        if not (is_the_runs or accepted):
            self._plan.conflicts.append(path)

    def _clear_folder(self, path: str) -> None:
        """Plan to remove a folder that stands where a file belongs, and whatever is in it."""
        for name in sorted(os.listdir(self._workspace / path)):
            inner = f"{path}/{name}"
            status = self._status(inner)
            if not status or inner in self._plan.moves:
                continue
            if stat.S_ISDIR(status.st_mode):
                self._clear_folder(inner)
            elif inner not in self._files:
                self._check_owned(inner, self._version(inner, status), False)
                self._plan.remove.append(inner)
        self._plan.remove_folders.append(path)

    def _attributes_for(self, change: FileChange, status: os.stat_result | None) -> Attributes:
        """The earlier attributes, unless the user has set others since or none were recorded."""
        if change.before_attributes == UNKNOWN_ATTRIBUTES:
            if not status and change.before in self._renamed:
                status = self._status(self._renamed[change.before])
        elif status and change.after_attributes in (UNKNOWN_ATTRIBUTES, attributes_of(status)):
            status = None
        if not status or not stat.S_ISREG(status.st_mode):
            return change.before_attributes
        mode, owner, group = attributes_of(status)
        if bool(mode & 0o100) != (executable := str(change.before).startswith("100755")):
            mode = mode & ~0o111 | ((mode & 0o444) >> 2 if executable else 0)
        return mode, owner, group

    def _is_reachable(self, path: str) -> bool:
        """Whether the folders above a path exist or can be made, once the run's files are gone."""
        in_the_way = blocking_ancestor(self._workspace, path)
        return not in_the_way or (in_the_way in self._files and not self._files[in_the_way].before)

    def _status(self, path: str) -> os.stat_result | None:
        return status_inside(self._workspace, path)

    def _identity(self, path: str) -> FileVersion:
        status = self._status(path)
        return unstored_version(identity_stamp(self._workspace / path, status)) if status else None

    def _version(self, path: str, status: os.stat_result | None) -> FileVersion:
        """The version that a snapshot would record for a file now."""
        if not status:
            return None
        storable = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        if storable and status.st_size <= MAX_FILE_BYTES:
            with suppress(OSError):
                data, _ = read_file(str(self._workspace / path), status)
                if data is not None:
                    return stored_version(status.st_mode, hash_blob(data))
        return self._identity(path)


def status_inside(workspace: Path, path: str) -> os.stat_result | None:
    """Return a path's status, or None if it is missing or can be reached only through a link."""
    return None if blocking_ancestor(workspace, path) else lstat(f"{workspace}/{path}")


def blocking_ancestor(workspace: Path, path: str) -> str | None:
    """Return the file or link that stands where one of the path's folders should be, if any."""
    end = -1
    while (end := path.find("/", end + 1)) > 0:
        if not (status := lstat(f"{workspace}/{path[:end]}")):
            break
        if not stat.S_ISDIR(status.st_mode):
            return path[:end]
    return None
