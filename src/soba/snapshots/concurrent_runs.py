"""Telling apart the changes of runs that work in one workspace at the same time.

A step's two snapshots show all that changed between them, whoever changed it. So a run that ends a
step reports its changes to every run that has a step open, and those subtract them from their own.

The folder `steps` holds up to three files for a run. `RUN.live` is locked for as long as the run
lives, and lists the files that a file tool is writing. `RUN.listings` is the snapshot from before
its open step. `RUN.others` has one line for each report that it has had since.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from soba.snapshots.changes import ChangeSet, FileChange
from soba.snapshots.command_words import names_path
from soba.snapshots.repository import SnapshotRepository, try_lock
from soba.snapshots.snapshot import Snapshot, folders_above
from soba.system.files import make_private_dir


class _Report(ChangeSet, kw_only=True):
    """The changes that another run saw in one step. The `shared` ones may not be its own."""

    started: float
    by_file_tool: bool


class OpenSteps:
    """One run's view of the steps that are open in a workspace. Lock the repository first."""

    def __init__(self, repository: SnapshotRepository, run_id: str) -> None:
        self._repository = repository
        self._run_id = run_id
        self._folder = repository.folder / "steps"
        self.listings_file = self._folder / f"{run_id}.listings"
        self._reports_file = self._folder / f"{run_id}.others"
        self._live_file: IO[str] | None = None
        self._announced: list[str] | None = None
        """What `_live_file` is known to hold."""

    def announce(self, writing: Collection[str] = ()) -> None:
        """Mark the run as live until `close`, and say which files a file tool is writing."""
        if self._live_file and self._announced == list(writing):
            return
        self._announced = None
        if not self._live_file:
            make_private_dir(self._folder)
            self._live_file = (self._folder / f"{self._run_id}.live").open("a")
            try_lock(self._live_file.fileno())
        self._live_file.truncate(0)
        json.dump(list(writing), self._live_file)
        self._live_file.flush()
        self._announced = list(writing)

    def close(self) -> None:
        """Mark that the run has ended. This needs no lock."""
        if live_file := self._live_file:
            self._live_file = None
            with suppress(OSError), live_file:
                Path(live_file.name).unlink()

    def discard(self) -> None:
        """Delete the files of the run's open step."""
        self.listings_file.unlink(missing_ok=True)
        self._reports_file.unlink(missing_ok=True)

    def reported_blobs(self) -> set[bytes]:
        """The hash of each stored version in the reports that the run has had."""
        return set().union(*(report.blobs() for report in self._reports()))

    def subtract_others(self, step: ChangeSet, before: Snapshot, command: str) -> None:
        """Take other runs' changes out of a step, and mark as shared what could be either's."""
        is_named = names_path(command)
        for report in self._reports():
            nested = report.started >= before.time
            for path in step.files.keys() & report.files.keys():
                ours, theirs = step.files[path], report.files[path]
                rest: FileChange | None
                if theirs.shared:
                    rest = _settle_doubt(ours, theirs, named=is_named(path), nested=nested)
                else:
                    both_name_it = is_named(path) and not report.by_file_tool
                    rest = _subtract(ours, theirs, doubtful=both_name_it, nested=nested)
                if rest and not rest.is_void:
                    step.files[path] = rest
                else:
                    del step.files[path]
            for path, folder in report.folders.items():
                if step.folders.get(path) == folder and not is_named(path):
                    del step.folders[path]
        others = live_runs(self._repository, other_than=self._run_id)
        being_written = {path for writing in others.values() for path in writing}
        busy = any((self._folder / f"{run_id}.listings").exists() for run_id in others)
        for path, change in list(step.files.items()):
            if path in being_written and not is_named(path):
                del step.files[path]
            elif path in being_written or (busy and not is_named(path)):
                step.files[path] = replace(change, shared=True)
        for path in folders_above(being_written) - folders_above(step.files):
            step.folders.pop(path, None)

    def report(self, step: ChangeSet, before: Snapshot) -> None:
        """Tell every other run that has a step open what this run's step changed."""
        files = {path: change for path, change in step.files.items() if change.is_reported}
        if not (files or step.folders):
            return
        by_file_tool = before.only is not None
        report = _Report(
            files=files, folders=step.folders, started=before.time, by_file_tool=by_file_tool
        )
        for listings in self._folder.glob("*.listings"):
            if listings != self.listings_file:
                with listings.with_suffix(".others").open("a") as file:
                    # The line break comes first, as a killed writer may have left half a line.
                    file.write("\n" + json.dumps(msgspec.to_builtins(report)))

    def _reports(self) -> Iterator[_Report]:
        with suppress(FileNotFoundError):
            for line in self._reports_file.read_text().splitlines():
                with suppress(ValueError):
                    yield msgspec.convert(json.loads(line), _Report)


def live_runs(
    repository: SnapshotRepository, other_than: str | None = None
) -> dict[str, list[str]]:
    """The runs that are changing the workspace, with the files that each one's tool is writing."""
    found: dict[str, list[str]] = {}
    for path in (repository.folder / "steps").glob("*.live"):
        if path.stem == other_than:
            continue
        with suppress(FileNotFoundError, ValueError), path.open() as file:
            if try_lock(file.fileno()):
                path.unlink()  # its run was killed
            else:
                found[path.stem] = []
                found[path.stem] = json.load(file)
    return found


def _subtract(
    ours: FileChange, theirs: FileChange, *, doubtful: bool, nested: bool
) -> FileChange | None:
    """What remains of a change once another run's is taken out."""
    if ours.omitted or theirs.omitted:
        return replace(ours, shared=True) if doubtful or not ours.omitted else None
    if (theirs.after, theirs.after_attributes) == (ours.before, ours.before_attributes):
        return ours  # theirs came before the step began
    if doubtful:
        return replace(ours, shared=True)
    if theirs.before == ours.before:
        return replace(ours, before=theirs.after, before_attributes=theirs.after_attributes)
    if theirs.after == ours.after and nested:
        return replace(ours, after=theirs.before, after_attributes=theirs.before_attributes)
    return replace(ours, shared=True)


def _settle_doubt(ours: FileChange, theirs: FileChange, *, named: bool, nested: bool) -> FileChange:
    """Decide on a change that the other run saw too, without knowing whose it was."""
    if named:
        return ours
    if nested and (ours.before, ours.after) == (theirs.before, theirs.after):
        return replace(ours, omitted="concurrent")  # the shorter step is the likelier cause
    return replace(ours, shared=True)
