"""The saved record of each run's file changes, and the diff and undo that are built on it."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from soba.core.errors import SessionError, SobaError, StorageError
from soba.core.text import replace_surrogates
from soba.snapshots.diff import SnapshotDiff, diff_since
from soba.snapshots.repository import Snapshot, SnapshotRepository, StoredVersion
from soba.snapshots.restore import blocking_ancestor, restore_files
from soba.system.files import find_by_id, make_private_dir, newest_first, replace_file

VERSION = 1

KEPT_RUNS = 50
_KEPT_DAYS = 30
_MAX_NAMES_SHOWN = 10


class UndoError(SobaError):
    """A run's changes cannot be shown or undone. The message says why."""

    code = "undo"


class FileChange(Struct, frozen=True, omit_defaults=True):
    """One file's version before and after a run."""

    path: bytes
    """Bytes, as a name need not be text."""
    before: StoredVersion
    after: StoredVersion
    shared: bool = False
    """Whether something other than the run may have edited the file too."""


class RunChanges(Struct, kw_only=True):
    """Everything that one run changed in a workspace, as it is saved for undo."""

    version: int = VERSION
    run_id: str
    session_id: str
    changes: list[FileChange] = []
    folders: set[str] = set()
    """The folders that the run created."""
    left: set[str] = set()
    """The paths that the run changed outside the snapshot, which cannot be restored."""
    partial: bool = False
    """Whether the run took a step that no snapshot covers."""
    trees: list[str] = []
    """The snapshots that hold every version named here."""
    pending: Snapshot | None = None
    """The snapshot from before a step whose end has not been seen."""
    undone: bool = False

    @property
    def empty(self) -> bool:
        """Whether the run is known to have changed nothing."""
        return not (self.changes or self.folders or self.left or self.partial or self.pending)

    @property
    def caveat(self) -> str:
        """A sentence for the user on what an undo cannot restore, or "" if it restores all."""
        return (
            f"Not put back, as outside the snapshot: {left}."
            if (left := _describe_unrestorable(self))
            else ""
        )

    def add(self, step: SnapshotDiff, *, shared: bool = False) -> None:
        """Merge in one step's changes since the `pending` snapshot.

        Pass `shared` if something other than the run may have made them.
        """
        if step.changes and self.pending and step.after:
            self.trees += [self.pending.tree, step.after.tree]
        self.folders |= step.restricted_to(step.changes).folders if shared else step.folders
        self.left |= step.left
        self.partial |= bool(step.overflow)
        changes = {change.path: change for change in self.changes}
        for name, (before, after) in step.changes.items():
            path = os.fsencode(name)
            if earlier := changes.pop(path, None):
                mixed = shared or earlier.shared or earlier.after != before
                changes[path] = FileChange(path, earlier.before, after, mixed)
            else:
                changes[path] = FileChange(path, before, after, shared)
        self.changes = [change for change in changes.values() if change.before != change.after]


class UndoResult(Struct, frozen=True):
    """The paths that an undo restored and removed, and where it kept a backup."""

    run: RunChanges
    restored: list[str]
    removed: list[str]
    backup_folder: Path
    """The folder that holds each file as it was just before the undo."""


def _describe_unrestorable(run: RunChanges) -> str:
    unknown = ["whatever else it did while no snapshot could be taken"] if run.partial else []
    return ", and ".join(filter(None, [_format_names(sorted(run.left)), *unknown]))


def _format_names(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return replace_surrogates(", ".join(names[:_MAX_NAMES_SHOWN]) + more)


def _why_nothing_restorable(run: RunChanges) -> str:
    """Return a message if the run changed only what is outside the snapshot, or else ""."""
    if run.changes or run.folders or not (left := _describe_unrestorable(run)):
        return ""
    return f"The run {run.run_id} changed only what is outside the snapshot: {left}."


def save(repository: SnapshotRepository, run: RunChanges) -> None:
    """Write a run's record, or delete it if the run changed nothing."""
    path = repository.folder / "runs" / f"{run.run_id}.json"
    if run.empty:
        path.unlink(missing_ok=True)
    else:
        make_private_dir(path.parent)
        # Unlike msgspec, json can write a name that is not text.
        replace_file(path, json.dumps(msgspec.to_builtins(run)), sync=not run.pending)


async def load(repository: SnapshotRepository, run_id: str | None) -> RunChanges:
    """Read a run's record, by default that of the latest run that has changes to undo."""
    folder = repository.folder / "runs"
    if run_id:
        return await _resolve_pending(
            repository, _read(find_by_id(folder, run_id, "run with changes", ".json"))
        )
    for path in newest_first(folder, ".json"):
        if not (run := _read(path)).undone and not (await _resolve_pending(repository, run)).empty:
            return run
    raise SessionError(f"No run has changes left in {repository.workspace}.")


async def _resolve_pending(repository: SnapshotRepository, run: RunChanges) -> RunChanges:
    """Add the changes of a step that was killed before it could be measured.

    They are marked as shared, since they cannot be told from changes that were made later.
    """
    if run.pending:
        run.add(await diff_since(repository, run.pending), shared=True)
        run.pending = None
    return run


def _read(path: Path) -> RunChanges:
    try:
        run = msgspec.convert(json.loads(path.read_bytes()), RunChanges)
    except (ValueError, RecursionError) as error:
        raise UndoError(f"{path} is damaged ({error}). Delete it to undo earlier runs.") from error
    if run.version > VERSION:
        raise UndoError(f"{path} was written by a newer Soba. Update Soba.")
    return run


async def patch(
    repository: SnapshotRepository, run_id: str | None = None, *, binary: bool = True
) -> bytes:
    """Return a run's changes, byte for byte, in the form that `git apply` takes."""
    async with repository.lock():
        run = await load(repository, run_id)
        if reason := _why_nothing_restorable(run):
            raise UndoError(reason)
        versions = {os.fsdecode(c.path): (c.before, c.after) for c in run.changes}
        return await repository.diff(versions, binary)


async def diff(repository: SnapshotRepository, run_id: str | None = None) -> str:
    """Return a run's changes as a text diff for reading, without binary content."""
    return (await patch(repository, run_id, binary=False)).decode(errors="replace")


async def undo(
    repository: SnapshotRepository,
    run_id: str | None = None,
    *,
    force: bool = False,
    by: str | None = None,
) -> UndoResult:
    """Restore all that a run changed, or raise with the workspace as it was.

    `force` also overwrites files that may hold someone else's edits. A run with nothing to restore
    raises once, and is skipped from then on. `newly_undone` reports the undo to the run's own
    session, and to the session whose id is `by`.
    """
    async with repository.lock():
        if repository.has_active_run():
            raise UndoError("Nothing was undone: a run is at work here. Let it end, or cancel it.")
        run = await load(repository, run_id)
        if run.undone:
            raise UndoError(
                _why_nothing_restorable(run) or f"The run {run.run_id} is undone already."
            )
        run.undone = True
        if reason := _why_nothing_restorable(run):
            save(repository, run)
            raise UndoError(f"Nothing was undone. {reason} Undo again for the run before it.")
        changes = {
            n: (c.before, c.after) for n, c in _changes_to_undo(repository, run, force).items()
        }
        backup_folder = repository.folder / "undone" / run.run_id
        while backup_folder.exists():  # from an undo that was killed
            backup_folder = backup_folder.with_name(f"{backup_folder.name}+")
        try:
            await restore_files(repository, changes, backup_folder, lambda: save(repository, run))
        except (OSError, StorageError) as error:
            raise UndoError(f"The undo failed, and can be tried again: {error}") from error
        emptied = _remove_empty_folders(repository.workspace, run.folders)
        with contextlib.suppress(OSError):
            make_private_dir(unannounced := repository.folder / "untold")
            for session_id in filter(None, (run.session_id, by)):
                (unannounced / f"{session_id}.{run.run_id}").touch()
    restored = {name for name, (before, _) in changes.items() if before}
    removed = changes.keys() - restored if changes else emptied
    return UndoResult(run, sorted(restored), sorted(removed), backup_folder)


def newly_undone(repository: SnapshotRepository, session_id: str) -> Iterator[RunChanges]:
    """Yield the runs that any process has undone and this session has not yet been told of."""
    for mark in sorted((repository.folder / "untold").glob(f"{session_id}.*")):
        with contextlib.suppress(OSError, UndoError):
            mark.unlink()
            yield _read(repository.folder / "runs" / f"{mark.suffix[1:]}.json")


def _remove_empty_folders(workspace: Path, folders: set[str]) -> list[str]:
    removed = []
    for name in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            if not blocking_ancestor(workspace, name) and workspace / name != Path.cwd():
                (workspace / name).rmdir()
                removed.append(f"{name}/")
    return removed


def _changes_to_undo(
    repository: SnapshotRepository, run: RunChanges, force: bool
) -> dict[str, FileChange]:
    changes = {os.fsdecode(change.path): change for change in run.changes}
    wanted, edited = {}, []
    for name, change in changes.items():
        in_the_way = blocking_ancestor(repository.workspace, name)
        if in_the_way and in_the_way not in changes:
            raise UndoError(f"Nothing was undone: {in_the_way} is no longer a folder.")
        now = None if in_the_way else repository.version_on_disk(name)
        if now == "folder" and change.before is None:
            continue  # the run's file is gone already
        if now == "folder" and change.after is None:
            inside = (p for p in (repository.workspace / name).rglob("*") if not p.is_dir())
            if all(str(path.relative_to(repository.workspace)) in changes for path in inside):
                wanted[name] = change
                continue
        if now != change.before:
            wanted[name] = change
            if now != change.after or change.shared:
                edited.append(name)
    if edited and not force:
        raise UndoError(
            "Nothing was undone, as these may hold edits that are not the run's: "
            f"{_format_names(edited)}. "
            f"See `soba runs diff {run.run_id}`. With --force they are put back too, and a copy "
            "of each is kept."
        )
    return wanted


async def prune_old(repository: SnapshotRepository) -> None:
    """Delete all but the latest runs' records, and the snapshots of long-unused workspaces."""
    oldest = time.time() - _KEPT_DAYS * 86400
    for lock in repository.folder.parent.glob("*/lock"):
        if lock.stat().st_mtime < oldest:
            shutil.rmtree(lock.parent, ignore_errors=True)
    paths = newest_first(repository.folder / "runs", ".json")
    if len(paths) >= KEPT_RUNS * 3 // 2:  # now and then, as pruning reads the whole store
        for path in paths[KEPT_RUNS:]:
            path.unlink()
            for kept in repository.folder.glob(f"undone/{path.stem}*"):
                shutil.rmtree(kept, ignore_errors=True)
        runs = [_read(path) for path in paths[:KEPT_RUNS]]
        pending = {run.pending.tree for run in runs if run.pending}
        await repository.prune(pending.union(*(run.trees for run in runs)))
