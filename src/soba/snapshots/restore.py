"""Carrying out an undo's plan, so that no error and no kill loses a file.

Each file is prepared in a staging folder, and each that it replaces is linked into the backup
folder, before anything else changes. After that, every path changes in one atomic step. An error
reverses the steps. A kill leaves the journal, from which the next undo finishes the work.
"""

import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from soba.core.errors import StorageError
from soba.snapshots import records
from soba.snapshots.exclusions import STAGING_PREFIX
from soba.snapshots.repository import SnapshotRepository
from soba.snapshots.run_changes import VERSION, RunChanges
from soba.snapshots.snapshot import (
    ROOT,
    UNKNOWN_ATTRIBUTES,
    Attributes,
    FileVersion,
    attributes_of,
    blob_of,
    folders_above,
)
from soba.snapshots.undo_plan import UndoPlan, blocking_ancestor, status_inside
from soba.system.files import link_or_copy, make_private_dir


class UndoJournal(Struct, kw_only=True):
    """What the next undo needs in order to finish this one."""

    version: int = VERSION
    unlocked: dict[str, Attributes] = {}
    """The attributes of each folder that was made writable for the undo."""
    accepted: dict[str, FileVersion] | None = None
    """The versions that may be replaced. It is None until the undo has passed its checks."""
    folder_attributes: dict[str, Attributes] = {}
    """What each folder that the run deleted or changed is given at the end."""


class WorkspaceRestorer:
    """Makes the changes of one undo. Its methods block, and raise OSError or StorageError."""

    def __init__(self, repository: SnapshotRepository, run: RunChanges) -> None:
        self._repository = repository
        self._root = repository.workspace
        self._run = run
        self._journal_path = records.journal_path(repository, run.run_id)
        self._resumed = self._journal_path.exists()
        self.journal = (
            records.read_json(self._journal_path, UndoJournal) if self._resumed else UndoJournal()
        )
        self._had_begun = self.journal.accepted is not None
        self.backup_folder = repository.folder / "undone" / run.run_id
        self._had_backups = os.path.lexists(self.backup_folder)
        self._staging = self._root / f"{STAGING_PREFIX}{run.run_id}"
        self._temporary_name = f"{self._staging.name}.tmp"
        self._rollback: list[Callable[[], object]] = []
        self.removed_folders: list[str] = []

    def unlock_folders(self) -> None:
        """Give the owner full access to each folder that the undo has to read or change."""
        paths = [*self._run.restorable, *self._run.moves.values()]
        folders = {*self._run.folders, *self._run.moves}
        for path in (ROOT, *sorted(folders | folders_above([*paths, *folders]))):
            status = self._folder_status(path)
            locked = status and not os.access(self._root / path, os.R_OK | os.W_OK | os.X_OK)
            if status and locked and status.st_uid == os.geteuid():
                self.journal.unlocked.setdefault(path, attributes_of(status))
                self._save_journal(sync=False)
                (self._root / path).chmod(status.st_mode | stat.S_IRWXU)
        if self._resumed:
            for folder in (ROOT, *folders_above(paths)):
                if self._folder_status(folder):
                    (self._root / folder / self._temporary_name).unlink(missing_ok=True)
        self._remove_staging()

    def restore(self, plan: UndoPlan) -> None:
        """Carry out a plan. Follow it with `commit`, or with `roll_back` if it raises."""
        if self.journal.accepted is None:
            self.journal.folder_attributes = self._earlier_folder_attributes()
        self.journal.accepted = (self.journal.accepted or {}) | plan.replaced
        self._save_journal(sync=True)
        staged = self._stage(plan)
        make_private_dir(self.backup_folder)
        replaced = (p for p in (*plan.remove, *plan.write) if plan.replaced.get(p))
        backups = {path: self._back_up(path) for path in self._each(replaced)}
        for path in self._each(plan.remove):
            (self._root / path).unlink()
            self._rollback.append(partial(self._put_back, backups[path], path))
        self._make_folders(plan)
        for source, target in plan.moves.items():
            self._move(plan, source, target)
        for source, target in plan.overwriting_moves.items():
            if not os.path.lexists(self._root / target):  # as it does after a killed undo
                self._rollback.append(partial(self._put_back, None, target))
                self._put_back(self._root / source, target)
        for path in plan.remove_folders:
            self._remove_folder(path)
        for path in self._each(plan.write):
            self._rollback.append(partial(self._put_back, backups.get(path), path))
            self._put_in_place(staged[path], self._root / path)
        self._remove_staging()
        for path in sorted(self._run.folders, reverse=True):
            if not self._run.folders[path].before and self._folder_status(path):
                with suppress(OSError):  # it holds something that is not the run's
                    if self._root / path != Path.cwd():
                        self._remove_folder(path)
        for path, attributes in plan.set_attributes.items():
            self._change_attributes(path, attributes)
        self._set_folder_attributes(self.journal.unlocked | self.journal.folder_attributes)

    def commit(self) -> None:
        """End the undo. Until this returns, the next undo takes it up again."""
        self._journal_path.unlink()

    def roll_back(self) -> None:
        """Reverse what this process has done. If that fails, the journal stays."""
        while self._rollback:
            self._rollback.pop()()
        self._remove_staging()
        self._set_folder_attributes(self.journal.unlocked)
        if not self._had_begun:
            self._journal_path.unlink(missing_ok=True)
        if not self._had_backups:
            shutil.rmtree(self.backup_folder, ignore_errors=True)

    def _each(self, paths: Iterable[str]) -> Iterable[str]:
        for path in paths:
            if self._repository.progress.cancelled.is_set():
                raise StorageError("The undo was cancelled.")
            yield path

    def _save_journal(self, *, sync: bool) -> None:
        records.write_json(self._journal_path, self.journal, sync=sync)

    def _folder_status(self, path: str) -> os.stat_result | None:
        status = status_inside(self._root, path)
        return status if status and stat.S_ISDIR(status.st_mode) else None

    def _earlier_folder_attributes(self) -> dict[str, Attributes]:
        """The attributes to give back to each folder, unless the user has set others since."""
        found = {}
        for path, change in self._run.folders.items():
            status = self._folder_status(path)
            now = status and self.journal.unlocked.get(path, attributes_of(status))
            if change.before and now == change.after:
                found[path] = change.before
        moved = {target: source for source, target in self._run.moves.items()}
        unlocked = self.journal.unlocked
        return found | {t: unlocked[s] for t, s in moved.items() if s in unlocked}

    def _stage(self, plan: UndoPlan) -> dict[str, Path]:
        if not plan.write:
            return {}
        self._staging.mkdir(mode=0o700)
        staged = {path: self._staging / str(number) for number, path in enumerate(plan.write)}
        contents = self._repository.objects.read(blob_of(v) for v, _ in plan.write.values())
        for path, data in zip(self._each(plan.write), contents, strict=True):
            version, attributes = plan.write[path]
            if version.startswith("120000"):
                staged[path].symlink_to(os.fsdecode(data))
            else:
                staged[path].touch(0o777 if version.startswith("100755") else 0o666)
                staged[path].write_bytes(data)
            _set_attributes(staged[path], attributes)
        return staged

    def _back_up(self, path: str) -> Path:
        source, backup = self._root / path, self.backup_folder / path
        while os.path.lexists(backup):  # from an undo that was killed
            if _same_content(source, backup):
                return backup
            backup = backup.with_name(f"{backup.name}~")
        make_private_dir(backup.parent)
        (temporary := self.backup_folder / self._temporary_name).unlink(missing_ok=True)
        link_or_copy(source, temporary)
        return temporary.rename(backup)

    def _make_folders(self, plan: UndoPlan) -> None:
        deleted = {path for path, c in self._run.folders.items() if c.before and not c.after}
        needed = folders_above(
            [*plan.write, *plan.moves.values(), *plan.overwriting_moves.values()]
        )
        for path in sorted(needed | deleted | folders_above(deleted)):
            place = self._root / path
            if not os.path.lexists(place) and not blocking_ancestor(self._root, path):
                # It may have been private, so it is until it gets its own mode back.
                known = self.journal.folder_attributes.get(path, UNKNOWN_ATTRIBUTES)
                place.mkdir(0o777 if known == UNKNOWN_ATTRIBUTES else 0o700)
                self._rollback.append(place.rmdir)

    def _move(self, plan: UndoPlan, source: str, target: str) -> None:
        try:
            (self._root / source).rename(self._root / target)
        except OSError:
            plan.impossible_moves[source] = target
        else:
            self._rollback.append(partial((self._root / target).rename, self._root / source))

    def _remove_folder(self, path: str) -> None:
        place = self._root / path
        attributes = attributes_of(place.lstat())
        place.rmdir()
        self.removed_folders.append(path)
        self._rollback += partial(_set_attributes, place, attributes), place.mkdir

    def _put_in_place(self, source: Path, target: Path) -> None:
        """Replace `target` by `source`, atomically unless it is a mount point."""
        temporary = target.with_name(self._temporary_name)
        try:
            try:
                source.replace(target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                shutil.copy2(source, temporary, follow_symlinks=False)
                _set_attributes(temporary, attributes_of(source.lstat()))
                temporary.replace(target)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(source, target)
        finally:
            temporary.unlink(missing_ok=True)

    def _put_back(self, backup: Path | None, path: str) -> None:
        target = self._root / path
        if not backup:
            target.unlink(missing_ok=True)
        elif not (os.path.lexists(target) and _same_content(backup, target)):
            link_or_copy(backup, temporary := target.with_name(self._temporary_name))
            self._put_in_place(temporary, target)

    def _set_folder_attributes(self, folders: dict[str, Attributes]) -> None:
        """Set the attributes of the folders that exist, innermost first."""
        for path in sorted(folders, key=lambda path: (path != ROOT, path), reverse=True):
            if self._folder_status(path):
                self._change_attributes(path, folders[path])

    def _change_attributes(self, path: str, attributes: Attributes) -> None:
        place = self._root / path
        self._rollback.append(partial(_set_attributes, place, attributes_of(place.lstat())))
        _set_attributes(place, attributes)

    def _remove_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)


def _same_content(first: Path, second: Path) -> bool:
    statuses = first.lstat(), second.lstat()
    if os.path.samestat(*statuses):
        return True
    regular = all(stat.S_ISREG(status.st_mode) for status in statuses)
    same_mode = statuses[0].st_mode == statuses[1].st_mode
    return regular and same_mode and filecmp.cmp(first, second, shallow=False)


def _set_attributes(path: Path, attributes: Attributes) -> None:
    """Set what is allowed of a path's mode and owners. Only root can give a file away."""
    if attributes == UNKNOWN_ATTRIBUTES or attributes == attributes_of(status := path.lstat()):
        return
    mode, owner, group = attributes
    for pair in ((-1, group), (owner, -1)):
        with suppress(OSError):
            os.lchown(path, *pair)
    if not stat.S_ISLNK(status.st_mode):
        with suppress(PermissionError):  # as on a file system that has no modes
            path.chmod(mode)
