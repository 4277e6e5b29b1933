"""Finding out what each step of a run really changes, for its receipt and for undo."""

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

_SLOW_SECONDS = 1.0
_POLL_SECONDS = 0.05
_UNKNOWN = "."
"""Stands in a receipt for the changes of a step that could not be measured."""


def snapshot_repository(config: Config, workspace: Workspace | None = None) -> SnapshotRepository:
    git = trusted_program("git", workspace.folders if workspace else [config.workspace])
    if not git:
        raise StorageError("git is not installed.")
    # A run's own hidden paths are saved with its snapshot, and are added to these.
    own = (config.home.state, config.home.config)
    hidden = workspace.hidden if workspace else (*credential_paths(), *own)
    return SnapshotRepository(config.home.snapshots, config.workspace, git, hidden)


class ChangeTracker:
    """A snapshot is taken on each side of a step, so what the user does meanwhile is not the run's.

    It never fails a run: with no snapshots, the receipt has only what the file tools report.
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
        self._shadow: SnapshotRepository | None = None
        self._mark: IO[str] | None = None
        self._off = False
        self._run = RunChanges(run_id="", session_id="")
        self._seen: set[str] = set()
        self._unreported: list[str] = []
        self._accompanied = False
        """A background command was alive at the pending snapshot."""
        self._watch: asyncio.Task[None] | None = None
        """Set while the pending snapshot is from the end of a step, for a background command."""
        self.counts_all_changes = False
        """An outside agent is at work for the whole run, so all that changes is the run's."""

    def begin(self, run_id: str, session_id: str) -> None:
        self._run = RunChanges(run_id=run_id, session_id=session_id)
        self._seen, self._unreported, self.counts_all_changes = set(), [], False

    def undo_notes(self, session_id: str) -> list[UserMessage]:
        """What the model must be told, so as not to believe in changes that are gone."""
        with contextlib.suppress(StorageError):
            shadow = self._shadow or snapshot_repository(self._config, self._workspace)
            return [*map(_undo_note, run_changes.newly_undone(shadow, session_id))]
        return []

    def without_effect(self) -> set[str]:
        """The paths that the run has changed and changed back."""
        lasting = [*self._run.left, *(os.fsdecode(one.path) for one in self._run.changes)]
        return self._seen - set(map(replace_surrogates, lasting))

    async def before(self) -> None:
        await self._stop_watching()
        if self._off:
            self._note_gap()
        if self._off or (self.counts_all_changes and self._run.pending):
            return
        slow = Notice(code="progress", message="Taking a snapshot, for undo")
        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._notify, slow)
        try:
            self._shadow = shadow = self._shadow or snapshot_repository(
                self._config, self._workspace
            )
            async with shadow.lock():
                self._mark = self._mark or shadow.mark_run_active()
                self._accompanied = self._has_background()
                self._run.pending = await shadow.snapshot()
                run_changes.save(shadow, self._run)
        except StorageError as error:
            self._give_up(error)
        finally:
            timer.cancel()

    async def after(self, only: tuple[str, ...] | None = None) -> tuple[str, ...]:
        """The paths that changed since `before`. `only` names all that the step itself wrote."""
        await self.pause(only)
        return self._report()

    async def pause(self, only: tuple[str, ...] | None = ()) -> None:
        """End a step, and leave its paths for the next `after` to report."""
        await self._stop_watching()
        watch = not self.counts_all_changes and self._has_background()
        await self._measure(
            None if self.counts_all_changes else only, go_on=self.counts_all_changes or watch
        )
        if watch and self._run.pending:
            self._watch = asyncio.create_task(self._see_out())

    async def end(self) -> tuple[str, ...]:
        """The changes that no finished step has reported, such as a cancelled command's."""
        self.counts_all_changes = False
        try:
            await self._stop_watching()
            await self._measure(None)
        finally:
            if self._mark:
                self._mark.close()
            self._mark = None
        if self._shadow and not self._run.empty:
            with contextlib.suppress(SobaError):
                async with self._shadow.lock():
                    await run_changes.prune_old(self._shadow)
        return self._report()

    def _report(self) -> tuple[str, ...]:
        paths, self._unreported = self._unreported, []
        return tuple(dict.fromkeys(paths))

    async def _see_out(self) -> None:
        """Measure as the last background command ends, since what changes later is the user's."""
        while self._has_background():
            await asyncio.sleep(_POLL_SECONDS)
        await self._measure(())

    async def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])
            await self._measure(())
            self._watch = None

    async def _measure(self, only: tuple[str, ...] | None, *, go_on: bool = False) -> None:
        """Record the step since the pending snapshot. A cancel leaves that still to do."""
        shadow, run = self._shadow, self._run
        if not shadow or not run.pending:
            if only:
                run.left.update(only)
                self._note_gap()
            return
        try:
            async with shadow.lock():
                step = await diff_since(shadow, run.pending)
                self._take(step, only)
                run.folders = {f for f in run.folders if os.path.isdir(shadow.workspace / f)}
                run.pending = step.after if go_on else None
                self._accompanied = go_on
                run_changes.save(shadow, run)
            if step.overflow:
                raise step.overflow
        except StorageError as error:
            self._unreported += [_UNKNOWN] * (only is None or self._accompanied)
            self._give_up(error)

    def _take(self, step: SnapshotDiff, only: tuple[str, ...] | None) -> None:
        if only is None:
            self._run.add(step)
        else:
            own = step.restricted_to(only)
            own.left = set(only) - own.changes.keys()
            self._run.add(own)
            if self._accompanied:  # the rest may be a background command's, or the user's
                rest = {path: pair for path, pair in step.changes.items() if path not in only}
                self._run.add(replace(step, changes=rest), shared=True)
            else:
                step = own
        self._seen.update(map(replace_surrogates, step.changes))
        self._unreported += map(
            replace_surrogates, [*step.changes, *sorted(step.left - step.ignored)]
        )

    def _note_gap(self) -> None:
        """Undo must not pass over a run as if it had changed nothing."""
        self._run.pending, self._run.partial = None, True
        if self._shadow:
            with contextlib.suppress(OSError):
                run_changes.save(self._shadow, self._run)

    def _give_up(self, error: StorageError) -> None:
        self._off = True
        self._note_gap()
        message = f"This workspace gets no snapshots, so nothing more can be undone. {error}"
        self._notify(Notice(code="no_snapshot", message=message, level="warning"))


def _undo_note(run: RunChanges) -> UserMessage:
    paths = [os.fsdecode(change.path) for change in run.changes] or sorted(run.folders)
    names = head_and_tail(replace_surrogates(", ".join(paths)), 2000)
    text = f"The user has undone an earlier run's changes to: {names}. {run.caveat}"
    return UserMessage(f"[{text.strip()}]", author="soba")
