"""What each run changed in a workspace, and putting that back."""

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
from soba.snapshots.diff import SnapshotDiff, measure
from soba.snapshots.repository import Snapshot, SnapshotRepository, Version
from soba.snapshots.restore import blocker, swap
from soba.system.files import find_by_id, make_private_dir, newest_first, replace_file

VERSION = 1

KEPT_RUNS = 50
_KEPT_DAYS = 30
_MOST_NAMED = 10


class UndoError(SobaError):
    code = "undo"


class Change(Struct, frozen=True, omit_defaults=True):
    path: bytes
    """Bytes, as a name need not be text."""
    before: Version
    after: Version
    shared: bool = False
    """Somebody else may have edited the file too."""


class RunChanges(Struct, kw_only=True):
    version: int = VERSION
    run_id: str
    session_id: str
    changes: list[Change] = []
    folders: set[str] = set()
    """Those that it made."""
    left: set[str] = set()
    """The paths that it changed outside the snapshot."""
    partial: bool = False
    """It took a step that no snapshot covers."""
    trees: list[str] = []
    """The snapshots that hold every version named here."""
    pending: Snapshot | None = None
    """The snapshot from before a step whose end has not been seen."""
    undone: bool = False

    @property
    def empty(self) -> bool:
        return not (self.changes or self.folders or self.left or self.partial or self.pending)

    @property
    def caveat(self) -> str:
        """What an undo cannot put back, in words for the user, if there is any such thing."""
        return f"Not put back, as outside the snapshot: {left}." if (left := _left(self)) else ""

    def add(self, step: SnapshotDiff, *, shared: bool = False) -> None:
        """Take in what has happened since `pending`."""
        if step.changes and self.pending and step.after:
            self.trees += [self.pending.tree, step.after.tree]
        self.folders |= step.among(step.changes).folders if shared else step.folders
        self.left |= step.left
        self.partial |= bool(step.overflow)
        changes = {change.path: change for change in self.changes}
        for name, (before, after) in step.changes.items():
            path = os.fsencode(name)
            if earlier := changes.pop(path, None):
                mixed = shared or earlier.shared or earlier.after != before
                changes[path] = Change(path, earlier.before, after, mixed)
            else:
                changes[path] = Change(path, before, after, shared)
        self.changes = [change for change in changes.values() if change.before != change.after]


class UndoResult(Struct, frozen=True):
    run: RunChanges
    restored: list[str]
    removed: list[str]
    kept_in: Path
    """Holds each file as it was just before the undo."""


def _left(run: RunChanges) -> str:
    unknown = ["whatever else it did while no snapshot could be taken"] * run.partial
    return ", and ".join(filter(None, [_some(sorted(run.left)), *unknown]))


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return replace_surrogates(", ".join(names[:_MOST_NAMED]) + more)


def _only_outside(run: RunChanges) -> str:
    """Why nothing can be shown or undone, if that is so."""
    if run.changes or run.folders or not (left := _left(run)):
        return ""
    return f"The run {run.run_id} changed only what is outside the snapshot: {left}."


def save(shadow: SnapshotRepository, run: RunChanges) -> None:
    path = shadow.folder / "runs" / f"{run.run_id}.json"
    if run.empty:
        path.unlink(missing_ok=True)
    else:
        make_private_dir(path.parent)
        # Unlike msgspec, json can write a name that is not text.
        replace_file(path, json.dumps(msgspec.to_builtins(run)), sync=not run.pending)


async def load(shadow: SnapshotRepository, run_id: str | None) -> RunChanges:
    """A run's changes, by default those of the latest that is not undone."""
    folder = shadow.folder / "runs"
    if run_id:
        return await _settled(
            shadow, _read(find_by_id(folder, run_id, "run with changes", ".json"))
        )
    for path in newest_first(folder, ".json"):
        if not (run := _read(path)).undone and not (await _settled(shadow, run)).empty:
            return run
    raise SessionError(f"No run has changes left in {shadow.workspace}.")


async def _settled(shadow: SnapshotRepository, run: RunChanges) -> RunChanges:
    """After a kill in mid-step, the run's last changes cannot be told from later ones."""
    if run.pending:
        run.add(await measure(shadow, run.pending), shared=True)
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
    shadow: SnapshotRepository, run_id: str | None = None, *, binary: bool = True
) -> bytes:
    """A run's changes, byte for byte, in the form that `git apply` takes."""
    async with shadow.held():
        run = await load(shadow, run_id)
        if reason := _only_outside(run):
            raise UndoError(reason)
        versions = {os.fsdecode(c.path): (c.before, c.after) for c in run.changes}
        return await shadow.diff(versions, binary)


async def diff(shadow: SnapshotRepository, run_id: str | None = None) -> str:
    """A run's changes, for reading."""
    return (await patch(shadow, run_id, binary=False)).decode(errors="replace")


async def undo(
    shadow: SnapshotRepository,
    run_id: str | None = None,
    *,
    force: bool = False,
    by: str | None = None,
) -> UndoResult:
    """Put back all that a run changed, or raise with the workspace as it was.

    A run with nothing that can be put back raises once, and is passed over from then on. The
    run's session is to be told, and so is the session `by`.
    """
    async with shadow.held():
        if shadow.is_worked_on():
            raise UndoError("Nothing was undone: a run is at work here. Let it end, or cancel it.")
        run = await load(shadow, run_id)
        if run.undone:
            raise UndoError(_only_outside(run) or f"The run {run.run_id} is undone already.")
        run.undone = True
        if reason := _only_outside(run):
            save(shadow, run)
            raise UndoError(f"Nothing was undone. {reason} Undo again for the run before it.")
        changes = {n: (c.before, c.after) for n, c in _to_undo(shadow, run, force).items()}
        kept_in = shadow.folder / "undone" / run.run_id
        while kept_in.exists():  # from an undo that was killed
            kept_in = kept_in.with_name(f"{kept_in.name}+")
        try:
            await swap(shadow, changes, kept_in, lambda: save(shadow, run))
        except (OSError, StorageError) as error:
            raise UndoError(f"The undo failed, and can be tried again: {error}") from error
        emptied = _remove_empty(shadow.workspace, run.folders)
        with contextlib.suppress(OSError):
            make_private_dir(untold := shadow.folder / "untold")
            for session_id in filter(None, (run.session_id, by)):
                (untold / f"{session_id}.{run.run_id}").touch()
    restored = {name for name, (before, _) in changes.items() if before}
    removed = changes.keys() - restored if changes else emptied
    return UndoResult(run, sorted(restored), sorted(removed), kept_in)


def newly_undone(shadow: SnapshotRepository, session_id: str) -> Iterator[RunChanges]:
    """The session's runs that were undone, by whichever process, since this was last asked."""
    for mark in sorted((shadow.folder / "untold").glob(f"{session_id}.*")):
        with contextlib.suppress(OSError, UndoError):
            mark.unlink()
            yield _read(shadow.folder / "runs" / f"{mark.suffix[1:]}.json")


def _remove_empty(workspace: Path, folders: set[str]) -> list[str]:
    removed = []
    for name in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            if not blocker(workspace, name) and workspace / name != Path.cwd():
                (workspace / name).rmdir()
                removed.append(f"{name}/")
    return removed


def _to_undo(shadow: SnapshotRepository, run: RunChanges, force: bool) -> dict[str, Change]:
    changes = {os.fsdecode(change.path): change for change in run.changes}
    wanted, edited = {}, []
    for name, change in changes.items():
        in_the_way = blocker(shadow.workspace, name)
        if in_the_way and in_the_way not in changes:
            raise UndoError(f"Nothing was undone: {in_the_way} is no longer a folder.")
        now = None if in_the_way else shadow.version_on_disk(name)
        if now == "folder" and change.before is None:
            continue  # the run's file is gone already
        if now == "folder" and change.after is None:
            inside = (p for p in (shadow.workspace / name).rglob("*") if not p.is_dir())
            if all(str(path.relative_to(shadow.workspace)) in changes for path in inside):
                wanted[name] = change
                continue
        if now != change.before:
            wanted[name] = change
            edited += [name] * (now != change.after or change.shared)
    if edited and not force:
        raise UndoError(
            "Nothing was undone, as these may hold edits that are not the run's: "
            f"{_some(edited)}. "
            f"See `soba runs diff {run.run_id}`. With --force they are put back too, and a copy "
            "of each is kept."
        )
    return wanted


async def tidy(shadow: SnapshotRepository) -> None:
    """Forget all but the latest runs, and the snapshots of workspaces that are long unused."""
    oldest = time.time() - _KEPT_DAYS * 86400
    for lock in shadow.folder.parent.glob("*/lock"):
        if lock.stat().st_mtime < oldest:
            shutil.rmtree(lock.parent, ignore_errors=True)
    paths = newest_first(shadow.folder / "runs", ".json")
    if len(paths) >= KEPT_RUNS * 3 // 2:  # now and then, as pruning reads the whole store
        for path in paths[KEPT_RUNS:]:
            path.unlink()
            for kept in shadow.folder.glob(f"undone/{path.stem}*"):
                shutil.rmtree(kept, ignore_errors=True)
        runs = [_read(path) for path in paths[:KEPT_RUNS]]
        pending = {run.pending.tree for run in runs if run.pending}
        await shadow.prune(pending.union(*(run.trees for run in runs)))
