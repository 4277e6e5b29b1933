"""Deleting old runs' changes, and the stored files that no run needs any more."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from soba.snapshots import records
from soba.snapshots.concurrent_runs import OpenSteps, live_runs
from soba.snapshots.repository import SnapshotRepository
from soba.snapshots.snapshot import Snapshot, lstat
from soba.system.files import newest_first
from soba.system.git import git_folder, repository_root

KEPT_RUNS = 50
MAX_KEPT_BYTES = 1 << 30
"""The most that the kept runs may take, apart from the latest run and the present files."""
MAX_UNUSED_BYTES = 32 << 20
"""How much may be stored between two prunes. A prune reads the whole store, so they are rare."""
_KEPT_DAYS = 30


def prune_if_due(repository: SnapshotRepository) -> None:
    """Prune if enough has been stored since the last time. Lock the repository first."""
    oldest = time.time() - _KEPT_DAYS * 86400
    for lock in repository.folder.parent.glob("*/lock"):
        if (status := lstat(lock)) and status.st_mtime < oldest:
            shutil.rmtree(lock.parent, ignore_errors=True)
    paths = newest_first(repository.folder / "runs", ".json")
    version_1_index = repository.git.folder / "index"
    if (
        len(paths) >= KEPT_RUNS * 3 // 2
        or repository.growth() + repository.objects.abandoned_bytes() >= MAX_UNUSED_BYTES
        or version_1_index.exists()
    ):
        # First, so that a prune that fails is not tried again after every run.
        repository.reset_growth()
        version_1_index.unlink(missing_ok=True)
        _prune(repository, paths)


def _prune(repository: SnapshotRepository, paths: list[Path]) -> None:
    keep = Snapshot(time=0, listings=repository.latest_listings() or {}).blobs()
    live, kept_bytes = live_runs(repository), 0
    for number, path in enumerate(paths):
        run_id = path.stem
        steps = OpenSteps(repository, run_id)
        # An undo that was killed is finished from its record, and the backups may be all there is.
        needed = not number or run_id in live or records.journal_path(repository, run_id).exists()
        backups = list(repository.folder.glob(f"undone/{run_id}*"))
        if needed or (number < KEPT_RUNS and kept_bytes <= MAX_KEPT_BYTES):
            blobs = (records.read(repository, path).blobs() | steps.reported_blobs()) - keep
            if number:
                kept_bytes += repository.objects.stored_bytes(blobs)
                kept_bytes += sum(map(_folder_bytes, backups))
            if needed or kept_bytes <= MAX_KEPT_BYTES:
                keep |= blobs
                continue
        path.unlink()
        steps.discard()
        for folder in backups:
            shutil.rmtree(folder, ignore_errors=True)
    if repository.objects.abandoned_bytes() and (top := repository_root(repository.workspace)):
        with suppress(OSError):  # after `git gc`, the same objects are in its new pack
            repository.objects.link_packs(git_folder(top, common=True) / "objects")
    repository.objects.prune(keep)


def _folder_bytes(folder: Path) -> int:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sum(status.st_size for status in map(lstat, paths) if status)
