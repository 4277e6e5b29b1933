"""Finding the files that another program keeps writing, such as a log or a database."""

import asyncio
import time
from pathlib import Path

from soba.snapshots.changes import ChangeSet
from soba.snapshots.command_words import may_write_file, names_path
from soba.snapshots.scanner import RECENT_SECONDS
from soba.snapshots.snapshot import Snapshot, identity_stamp, lstat

_POLL_SECONDS = 0.02


class BusyFileDetector:
    """Watches the files that changed during a run's commands, to see which go on changing.

    One that is written after the run's last command has ended is not being written by the run.
    A file that the run edited by name is never counted, so that the edit is not lost from view.
    """

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._stamps: dict[str, int | None] = {}
        self._suspects: set[str] = set()

    def note_command(self, before: Snapshot, step: ChangeSet, run: ChangeSet, command: str) -> None:
        """Note what changed during a command. `run` holds the changes before it."""
        if not step.files:
            return
        is_named, may_write = names_path(command), may_write_file(command)
        for path, change in step.files.items():
            if not change.after or (path in run.files and path not in self._stamps):
                continue
            if may_write(path):
                self._stamps.pop(path, None)
                continue
            was_busy = path in before.recently_written
            if earlier := run.files.get(path):
                was_busy = earlier.after != change.before
            if change.omitted == "changing" or (was_busy and not is_named(path)):
                self._suspects.add(path)
            self._stamps[path] = self._stamp(path)

    def note_file_tool(self, step: ChangeSet) -> None:
        """Note what a file tool wrote, which is the run's for certain."""
        for path in step.files:
            self._stamps.pop(path, None)

    async def find(self) -> set[str]:
        """Return the files that are still being written. It waits only if it suspects some."""
        watched = {}
        for path, stamp in self._stamps.items():
            status = lstat(self._workspace / path)
            is_recent = status and status.st_mtime > time.time() - RECENT_SECONDS
            if is_recent and ((now := self._stamp(path)) != stamp or path in self._suspects):
                watched[path] = now
        busy: set[str] = set()
        deadline = time.monotonic() + RECENT_SECONDS
        while len(busy) < len(watched) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            busy.update(path for path, stamp in watched.items() if self._stamp(path) != stamp)
        return busy

    def _stamp(self, path: str) -> int | None:
        status = lstat(self._workspace / path)
        return identity_stamp(self._workspace / path, status) if status else None
