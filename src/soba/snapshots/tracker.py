"""Tracking the files that each step of a run changes, for its receipt and for undo."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import IO

from msgspec.structs import replace

from soba.config.loader import Config
from soba.core.errors import SobaError, StorageError
from soba.core.events import Emit, Notice
from soba.core.messages import UserMessage
from soba.core.text import head_and_tail, replace_surrogates
from soba.sandbox.workspace import Workspace, credential_paths
from soba.snapshots import run_changes
from soba.snapshots.diff import SnapshotDiff, diff_since
from soba.snapshots.repository import SnapshotRepository
from soba.snapshots.run_changes import RunChanges
from soba.system.programs import trusted_program

_PROGRESS_DELAY_SECONDS = 1.0
_POLL_SECONDS = 0.05
_UNKNOWN_PATH = "."
"""The path that a receipt lists for a step whose changes could not be measured."""


def snapshot_repository(config: Config, workspace: Workspace | None = None) -> SnapshotRepository:
    """The workspace's snapshot repository. Raises StorageError if git is not installed."""
    git = trusted_program("git", workspace.folders if workspace else [config.workspace])
    if not git:
        raise StorageError("git is not installed.")
    # A run's own hidden paths are saved with its snapshot, and are added to these.
    own = (config.home.state, config.home.config)
    hidden = workspace.hidden if workspace else (*credential_paths(), *own)
    return SnapshotRepository(config.home.snapshots, config.workspace, git, hidden)


class ChangeTracker:
    """Records a run's file changes by taking a snapshot before and after each step.

    What the user changes between steps is therefore not counted as the run's. The tracker never
    fails a run: without snapshots, the receipt lists only what the file tools report.
    """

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
        self._active_marker: IO[str] | None = None
        self._disabled = False
        self._run = RunChanges(run_id="", session_id="")
        self._touched_paths: set[str] = set()
        self._unreported: list[str] = []
        self._had_background = False
        """Whether a background command was running when the pending snapshot was taken."""
        self._background_watch: asyncio.Task[None] | None = None
        """The task that measures a background command's changes between steps, if any."""
        self.counts_all_changes = False
        """Whether every change counts as the run's, as when an agent runtime works throughout."""

    def begin(self, run_id: str, session_id: str) -> None:
        """Start an empty record for a new run."""
        self._run = RunChanges(run_id=run_id, session_id=session_id)
        self._touched_paths, self._unreported, self.counts_all_changes = set(), [], False

    def undo_notes(self, session_id: str) -> list[UserMessage]:
        """Build a message for each newly undone run, to tell the model its changes are gone."""
        with contextlib.suppress(StorageError):
            repository = self._repository or snapshot_repository(self._config, self._workspace)
            return [*map(_undo_note, run_changes.newly_undone(repository, session_id))]
        return []

    def reverted_paths(self) -> set[str]:
        """The paths that the run has changed and changed back."""
        lasting = [*self._run.left, *(os.fsdecode(change.path) for change in self._run.changes)]
        return self._touched_paths - set(map(replace_surrogates, lasting))

    def overwritten_paths(self) -> set[str]:
        """The paths that existed before the run, and that it has changed or deleted."""
        changes = self._run.changes
        return {replace_surrogates(os.fsdecode(c.path)) for c in changes if c.before}

    async def before_step(self, targets: tuple[str, ...] = ()) -> None:
        """Take the snapshot that precedes a step that may change files."""
        await self._stop_watching()
        if self._disabled:
            self._mark_partial()
        if self._disabled or (self.counts_all_changes and self._run.pending):
            return
        slow = Notice(code="progress", message="Taking a snapshot, for undo")
        timer = asyncio.get_running_loop().call_later(_PROGRESS_DELAY_SECONDS, self._notify, slow)
        try:
            self._repository = repository = self._repository or snapshot_repository(
                self._config, self._workspace
            )
            async with repository.lock():
                self._active_marker = self._active_marker or repository.mark_run_active()
                self._had_background = self._has_background()
                self._run.pending = await repository.snapshot()
                run_changes.save(repository, self._run)
        except StorageError as error:
            self._disable(error)
        finally:
            timer.cancel()

    async def after_step(self, only: tuple[str, ...] | None = None) -> tuple[str, ...]:
        """End a step, and return the changed paths that have not been reported yet.

        Pass `only` if the step is known to have written exactly those paths.
        """
        await self._end_step(only)
        return self._take_unreported()

    async def _end_step(self, only: tuple[str, ...] | None) -> None:
        """Measure a step's changes, and keep watching if a background command is running."""
        await self._stop_watching()
        watch = not self.counts_all_changes and self._has_background()
        await self._measure(
            None if self.counts_all_changes else only,
            keep_tracking=self.counts_all_changes or watch,
        )
        if watch and self._run.pending:
            self._background_watch = asyncio.create_task(self._await_background())

    async def end(self) -> tuple[str, ...]:
        """End the run, and return the changes no step reported, such as a cancelled command's."""
        self.counts_all_changes = False
        try:
            await self._stop_watching()
            await self._measure(None)
        finally:
            if self._active_marker:
                self._active_marker.close()
            self._active_marker = None
        if self._repository and not self._run.empty:
            with contextlib.suppress(SobaError):
                async with self._repository.lock():
                    await run_changes.prune_old(self._repository)
        return self._take_unreported()

    def _take_unreported(self) -> tuple[str, ...]:
        paths, self._unreported = self._unreported, []
        return tuple(dict.fromkeys(paths))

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

    async def _measure(self, only: tuple[str, ...] | None, *, keep_tracking: bool = False) -> None:
        """Record the changes since the pending snapshot. If cancelled, it can be called again.

        With `keep_tracking`, the new snapshot becomes the pending one.
        """
        repository, run = self._repository, self._run
        if not repository or not run.pending:
            if only:
                run.left.update(only)
                self._mark_partial()
            return
        try:
            async with repository.lock():
                step = await diff_since(repository, run.pending)
                self._record_step(step, only)
                run.folders = {f for f in run.folders if os.path.isdir(repository.workspace / f)}
                run.pending = step.after if keep_tracking else None
                self._had_background = keep_tracking
                run_changes.save(repository, run)
            if step.overflow:
                raise step.overflow
        except StorageError as error:
            if only is None or self._had_background:
                self._unreported.append(_UNKNOWN_PATH)
            self._disable(error)

    def _record_step(self, step: SnapshotDiff, only: tuple[str, ...] | None) -> None:
        """Add a step's diff to the run, limited to `only` unless a background command ran too."""
        if only is None:
            self._run.add(step)
        else:
            own = step.restricted_to(only)
            own.left = set(only) - own.changes.keys()
            self._run.add(own)
            if self._had_background:  # the rest may be a background command's, or the user's
                rest = {path: pair for path, pair in step.changes.items() if path not in only}
                self._run.add(replace(step, changes=rest), shared=True)
            else:
                step = own
        self._touched_paths.update(map(replace_surrogates, step.changes))
        self._unreported += map(
            replace_surrogates, [*step.changes, *sorted(step.left - step.ignored)]
        )

    def _mark_partial(self) -> None:
        """Record that a step had no snapshot, so that undo does not skip the run as empty."""
        self._run.pending, self._run.partial = None, True
        if self._repository:
            with contextlib.suppress(OSError):
                run_changes.save(self._repository, self._run)

    def _disable(self, error: StorageError) -> None:
        self._disabled = True
        self._mark_partial()
        message = f"This workspace gets no snapshots, so nothing more can be undone. {error}"
        self._notify(Notice(code="no_snapshot", message=message, level="warning"))


def _undo_note(run: RunChanges) -> UserMessage:
    paths = [os.fsdecode(change.path) for change in run.changes] or sorted(run.folders)
    names = head_and_tail(replace_surrogates(", ".join(paths)), 2000)
    text = f"The user has undone an earlier run's changes to: {names}. {run.caveat}"
    return UserMessage(f"[{text.strip()}]", author="soba")
