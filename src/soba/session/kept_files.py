"""Keeping the files that a local run changed, for its result's `read_file`."""

import asyncio
import itertools
from contextlib import suppress
from pathlib import Path

from soba.core.kept_files import KeptFileList
from soba.core.results import Result, set_file_reader
from soba.engine.run import Run
from soba.snapshots.tracker import ChangeTracker
from soba.store import kept_files
from soba.system.files import make_private_dir


async def keep_files(state_folder: Path, tracker: ChangeTracker, run: Run, result: Result) -> None:
    """Copy an ended run's changed files, and let `result` read them. It never fails the run."""
    folder = state_folder / "kept-files" / run.id

    def copy() -> KeptFileList:
        kept_files.delete_expired(folder.parent)
        if not result.changed:
            return KeptFileList()
        with suppress(OSError):  # each file then has its own error
            make_private_dir(folder)
        copies = (kept_files.copy_path(folder, number) for number in itertools.count())
        listed = tracker.copy_changes(run.secrets, copies, result.changed)
        with suppress(OSError):
            kept_files.save_list(folder, listed)
        return listed

    await run.wait_uncancellable(copying := asyncio.create_task(asyncio.to_thread(copy)))
    set_file_reader(result, kept_files.KeptFolder(folder, copying.result(), result.changed))
