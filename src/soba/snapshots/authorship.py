"""Telling a run's own changes from other people's, for a run whose files are kept."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from soba.core.text import replace_surrogates
from soba.snapshots.changes import ChangeSet
from soba.snapshots.snapshot import Snapshot, blob_of, identity_stamp, lstat


class Authorship:
    """What is known of who last wrote each changed file, beyond what undo needs."""

    def __init__(self, workspace: Path) -> None:
        self.foreign: set[str] = set()
        """The paths that last changed while none of the run's calls was under way."""
        self.has_unmeasured_call = False
        """Whether a call was cut short, so that its changes are found only when the run ends."""
        self._workspace = workspace
        self._stamps: dict[str, int] = {}
        self._commands: list[tuple[Snapshot, float]] = []

    def note_changes(self, step: ChangeSet) -> None:
        """Count a step's changes as the run's, and note the state of files that have no hash."""
        self.foreign.difference_update(map(replace_surrogates, step.files))
        for path, change in step.files.items():
            if not blob_of(change.after) and (status := lstat(self._workspace / path)):
                self._stamps[path] = identity_stamp(self._workspace / path, status)

    def note_command(self, before: Snapshot) -> None:
        """Note that a step which may have written anywhere began at `before`, and has ended."""
        self._commands.append((Snapshot(time=before.time), time.time()))

    def note_idle(self, paths: Iterable[str]) -> None:
        """Take back the latest step, as the run was doing nothing while these paths changed."""
        self.foreign.update(paths)
        del self._commands[-1:]

    def is_as_left(self, path: str, status: os.stat_result) -> bool:
        """Whether a file or folder that has no hash is as the run's last step left it."""
        return self._stamps.get(path) == identity_stamp(self._workspace / path, status)

    def changed_during_command(self, status: os.stat_result) -> bool:
        """Whether a file that no snapshot lists last changed during one of the run's commands."""
        changed = status.st_ctime
        return any(before.precedes(changed) and changed <= end for before, end in self._commands)
