"""Tracking the files that each step of a run changes, for its receipt and for undo."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.config.loader import Config
from soba.core.errors import SobaError, StorageError
from soba.core.events import Emit, Notice
from soba.core.messages import ToolEffect, UserMessage
from soba.core.text import replace_surrogates
from soba.sandbox.workspace import Workspace
from soba.snapshots import records
from soba.snapshots.busy_files import BusyFileDetector
from soba.snapshots.changes import ChangeSet, FileChange, Reason
from soba.snapshots.concurrent_runs import OpenSteps
from soba.snapshots.diff import compare, diff_since
from soba.snapshots.repository import SnapshotRepository, snapshot_repository
from soba.snapshots.retention import prune_if_due
from soba.snapshots.run_changes import RunChanges
from soba.snapshots.snapshot import Entry, Snapshot

if TYPE_CHECKING:
    from soba.core.kept_files import KeptFileList
    from soba.core.secrets import Secrets
    from soba.snapshots.authorship import Authorship
    from soba.snapshots.undo_notes import KnownChangesLog

_PROGRESS_DELAY_SECONDS, _PROGRESS_INTERVAL_SECONDS = 1.0, 3.0
_POLL_SECONDS = 0.05
_UNKNOWN_PATH = "."
"""The path that a receipt lists for a step whose changes could not be measured."""


class ChangeTracker:
    """Records a run's file changes by taking a snapshot before and after each step.

    What the user changes between steps is therefore not counted as the run's. A file tool's
    snapshots hold only its own files. The tracker never fails a run.
    """

    log: "KnownChangesLog"
    """The session's log, which the session sets for `undo_notes`."""

    def __init__(
        self,
        config: Config,
        workspace: Workspace,
        notify: Emit,
        has_background: Callable[[], bool] = lambda: False,
    ) -> None:
        self._config = config
        self._workspace = workspace
        self._notify = notify
        self._has_background = has_background
        self._repository: SnapshotRepository | None = None
        self._open_steps: OpenSteps | None = None
        self._disabled = False
        """Whether the whole workspace gets no more snapshots. Single files still do."""
        self._warned = False
        self._background_watch: asyncio.Task[None] | None = None
        """The task that measures a background command's changes between steps, if any."""
        self.keeps_files = False
        """Whether the next run to begin is to be ready for `copy_changes`."""
        self.begin("", "")

    def begin(self, run_id: str, session_id: str) -> None:
        """Start an empty record for a new run."""
        self._run = RunChanges(run_id=run_id, session_id=session_id)
        self._busy_files = BusyFileDetector(self._config.workspace)
        self._command = ""
        self._touched_paths: set[str] = set()
        self.preexisting_paths: set[str] = set()
        """The paths that steps have changed, and that existed before the run."""
        self._unreported: dict[str, bool] = {}
        """The paths for the next step's effect, and whether git ignores each."""
        self.counts_all_changes = False
        """Whether every change counts as the run's, as when an agent runtime works throughout."""
        self._authorship: Authorship | None = None
        if self.keeps_files:
            from soba.snapshots import authorship

            self._authorship = authorship.Authorship(self._workspace.root)

    def undo_notes(self, session_id: str) -> list[UserMessage]:
        """Build the messages that tell the model which runs' changes have gone or come back."""
        with contextlib.suppress(StorageError):
            repository = self._repository or snapshot_repository(self._config, self._workspace)
            if not records.has_had_undo(repository) and all(self.log.known_changes.values()):
                return []
            from soba.snapshots.undo_notes import undo_notes

            return undo_notes(repository, session_id, self.log)
        return []

    def reverted_paths(self) -> set[str]:
        """The paths that steps have reported, and that have since proved not to be changes."""
        lasting = (path for path, change in self._run.files.items() if change.is_reported)
        return self._touched_paths - set(map(replace_surrogates, lasting))

    async def before_step(self, targets: Collection[str] = (), command: str = "") -> None:
        """Take the snapshot that precedes an action that may change files.

        Pass the absolute `targets` of an action that writes no others, or else its `command`.
        """
        await self._end_file_step(None)
        if self._run.open_step and not self._background_watch:
            self._command += f" {command}"
        elif targets and not self.counts_all_changes:
            await self._begin_file_step(targets)
        else:
            await self._stop_watching()
            await self._begin_step(command)

    async def before_hooks(self, paths: Collection[str]) -> None:
        """Begin a step for the user's hooks, which may change any file, and likeliest `paths`."""
        await self.before_step(command=" ".join(paths))
        if paths and not self._run.open_step:  # the workspace gets no snapshots, but files do
            await self.before_step([str(self._workspace.root / path) for path in paths])

    async def after_step(self, only: Collection[str] | None = None) -> ToolEffect:
        """End a step, and return the changed paths that have not been reported yet.

        Pass `only` if the step is known to have written exactly those paths.
        """
        if self.counts_all_changes:
            await self._measure(None, keep_open=True)
            return self._take_unreported()
        measured = await self._end_file_step(only)
        if not self._background_watch and self._run.open_step:
            measured |= await self._measure(only, keep_open=self._has_background())
            if self._run.open_step:
                self._background_watch = asyncio.create_task(self._await_background())
        if unmeasured := set(only or ()) - measured:
            self._record_unmeasured(unmeasured, "unknown" if self._warned else "outside")
        return self._take_unreported()

    async def end(self) -> ToolEffect:
        """End the run, and return the changes no step reported, such as a cancelled command's."""
        authorship = self._authorship
        try:
            await self.measure_if_idle(lambda: not (authorship and authorship.has_unmeasured_call))
            self.counts_all_changes = False
            await self._end_file_step(None)
            await self._stop_watching()
            await self._measure(None)
            if self._open_steps:
                await self._finish_record()
        finally:
            if self._open_steps:
                self._open_steps.close()
            self._open_steps = None
        return self._take_unreported()

    async def measure_if_idle(self, is_idle: Callable[[], bool]) -> None:
        """Keep the changes since an agent's last call from being copied, as they are not its own.

        `is_idle` says whether no call can have written anything since the last step ended.
        """
        if not (self._authorship and self.counts_all_changes and self._run.open_step):
            return
        if is_idle() and not self._has_background():
            paths = await self._measure(None, keep_open=True)
            if is_idle():  # another call may have begun meanwhile
                self._authorship.note_idle(paths)

    def note_unmeasured_call(self) -> None:
        """Note that a call was cut short, so that the changes found at the end may be the run's."""
        if self._authorship:
            self._authorship.has_unmeasured_call = True

    def copy_changes(
        self, secrets: "Secrets", copies: Iterator[Path], reported: Sequence[str]
    ) -> "KeptFileList":
        """Copy the files of an ended run that `keeps_files` to `copies`, in turn. This blocks."""
        from soba.snapshots.kept_copies import KeptFileCopier

        assert self._authorship
        copier = KeptFileCopier(self._workspace, self._authorship, secrets, copies)
        return copier.copy(self._run.files, reported)

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[tuple[SnapshotRepository, OpenSteps]]:
        """Lock the repository, and report progress if the block takes long."""
        repository = self._repository or snapshot_repository(self._config, self._workspace)
        self._repository = repository
        with _reporting_progress(repository, self._notify):
            async with repository.lock():
                self._open_steps = self._open_steps or OpenSteps(repository, self._run.run_id)
                yield repository, self._open_steps

    async def _begin_file_step(self, targets: Collection[str]) -> None:
        run = self._run
        try:
            async with self._locked() as (repository, open_steps):
                paths = list(filter(None, map(repository.relative_path, targets)))
                open_steps.announce(paths)
                snapshot = repository.snapshot_files(paths)
                if run.open_step:  # a background command, or the user, may have changed them
                    before = run.open_step.with_entries(run.written_in_open_step)
                    self._record(compare(repository.workspace, before, snapshot, paths).as_shared())
                run.open_file_step = snapshot
                records.save(repository, run)
        except StorageError as error:
            run.open_file_step = None
            self._warn(f"No snapshot was taken, so this edit cannot be undone. {error}")

    async def _end_file_step(self, only: Collection[str] | None) -> set[str]:
        """Record a file tool's changes, if one has begun, and return the paths that it covered."""
        run = self._run
        if not (before := run.open_file_step):
            return set()
        try:
            async with self._locked() as (repository, open_steps):
                step = await diff_since(repository, before)
                # If the tool wrote nothing, a change is the user's, and may be why it refused.
                own = step if only is None or only else ChangeSet()
                self._record(own)
                self._busy_files.note_file_tool(own)
                if run.open_step and step.after:
                    run.written_in_open_step |= _entries_to_update(run.open_step, step.after, own)
                run.open_file_step = None
                records.save(repository, run)
                open_steps.report(own, before)
                open_steps.announce()
        except StorageError as error:
            run.open_file_step = None
            self._record_unmeasured(before.only or (), "unknown")
            self._warn(f"No snapshot was taken, so this edit cannot be undone. {error}")
        paths = set(map(replace_surrogates, before.only or ()))
        self._touched_paths |= paths
        return paths

    async def _begin_step(self, command: str) -> None:
        self._command = command
        try:
            if not self._disabled:
                async with self._locked() as (repository, open_steps):
                    open_steps.announce()
                    snapshot = await repository.snapshot(covered=self._run.restorable)
                    records.save_open_step(repository, self._run, snapshot)
                return
        except StorageError as error:
            self._disable(error)
        if not self._run.partial:
            self._unreported[_UNKNOWN_PATH] = True  # as for an ignored file, checks still count
        self._mark_partial()

    async def _measure(self, only: Collection[str] | None, *, keep_open: bool = False) -> set[str]:
        """Record the changes since the open step began, and return their paths.

        If cancelled, it can be called again. With `keep_open`, a new step begins at once.
        """
        run = self._run
        if not run.open_step:
            return set()
        try:
            async with self._locked() as (repository, open_steps):
                before = run.open_step.with_entries(run.written_in_open_step)
                step = await diff_since(repository, before, run.restorable)
                open_steps.subtract_others(step, before, self._command)
                if self._authorship:
                    self._authorship.note_command(before)
                if only is None:
                    self._busy_files.note_command(before, step, run, self._command)
                    self._record(step)
                    open_steps.report(step, before)
                else:
                    self._record(own := step.restricted_to(only))
                    open_steps.report(own, before)
                    if self._background_watch or self._has_background():
                        # The rest may be a background command's, or the user's.
                        writing = run.open_file_step and run.open_file_step.only
                        rest = step.files.keys() - {*only, *(writing or ())}
                        self._record(step.restricted_to(rest).as_shared())
                self._command = ""
                if step.overflow:
                    raise step.overflow
                if keep_open and step.after:
                    records.save_open_step(repository, run, step.after)
                else:
                    run.open_step, run.written_in_open_step = None, {}
                    records.save(repository, run)
                return set(map(replace_surrogates, step.files))
        except StorageError as error:
            self._unreported[_UNKNOWN_PATH] = False
            self._disable(error)
            self._mark_partial()
            return set()

    async def _await_background(self) -> None:
        """Measure when the last background command ends, since later changes are the user's."""
        while self._has_background():
            await asyncio.sleep(_POLL_SECONDS)
        await self._measure(())

    async def _stop_watching(self) -> None:
        if self._background_watch:
            self._background_watch.cancel()
            await asyncio.wait([self._background_watch])
            await self._measure(())
            self._background_watch = None

    async def _finish_record(self) -> None:
        """Leave out what another program is writing, save the record to disk, and prune."""
        files = self._run.files
        for path in set() if self._has_background() else await self._busy_files.find():
            if path in files:
                files[path] = replace(files[path], omitted="concurrent")
        with contextlib.suppress(SobaError):
            async with self._locked() as (repository, _):
                records.save(repository, self._run, sync=True)
                await repository.in_thread(lambda: prune_if_due(repository))

    def _record(self, step: ChangeSet) -> None:
        self._run.add(step)
        if self._authorship:
            self._authorship.note_changes(step)
        for path, change in step.files.items():
            if (whole_run := self._run.files.get(path)) and whole_run.before:
                self.preexisting_paths.add(replace_surrogates(path))
            if change.is_reported:
                self._touched_paths.add(name := replace_surrogates(path))
                self._unreported[name] = change.omitted == "ignored"

    def _record_unmeasured(self, paths: Collection[str], reason: Reason) -> None:
        self._record(ChangeSet(files=dict.fromkeys(paths, FileChange.unmeasured(reason))))

    def _take_unreported(self) -> ToolEffect:
        paths, self._unreported = self._unreported, {}
        ignored = tuple(path for path, is_ignored in paths.items() if is_ignored)
        return ToolEffect(changed=tuple(paths), ignored=ignored)

    def _mark_partial(self) -> None:
        """Record that a step had no snapshot, so that undo does not skip the run as empty."""
        self._run.open_step, self._run.partial = None, True
        if self._repository:
            with contextlib.suppress(OSError):
                records.save(self._repository, self._run)

    def _disable(self, error: StorageError) -> None:
        self._disabled = True
        self._warn(f"This workspace gets no snapshots, so commands cannot be undone. {error}")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._notify(Notice(code="no_snapshot", message=message, level="warning"))
        self._warned = True


def _entries_to_update(
    open_step: Snapshot, after: Snapshot, written: ChangeSet
) -> dict[str, Entry | None]:
    """The entries that bring an open step's snapshot up to date with a file tool's changes."""
    folders = (path for path in written.folders if not open_step.omits_folder_of(path))
    return {path: after.get(path) for path in (*(after.only or ()), *folders)}


@contextlib.contextmanager
def _reporting_progress(repository: SnapshotRepository, notify: Emit) -> Iterator[None]:
    timer: asyncio.TimerHandle

    def report() -> None:
        nonlocal timer
        done, total = repository.progress.done, repository.progress.total
        counts = f": {done:,} of {total:,} files" if done < total else ""
        notify(Notice(code="progress", message=f"Taking a snapshot, for undo{counts}"))
        timer = loop.call_later(_PROGRESS_INTERVAL_SECONDS, report)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(_PROGRESS_DELAY_SECONDS, report)
    try:
        yield
    finally:
        timer.cancel()
