"""A run's changes as a git patch."""

import os
from collections.abc import Mapping
from pathlib import Path

from soba.snapshots import records
from soba.snapshots.changes import SIZE_LIMIT, format_names
from soba.snapshots.private_git import PrivateGit
from soba.snapshots.repository import SnapshotRepository
from soba.snapshots.run_changes import UndoError
from soba.snapshots.snapshot import FileVersion, is_unstored


async def patch(
    repository: SnapshotRepository, run_id: str | None = None, *, binary: bool = True
) -> bytes:
    """Return a run's changes, byte for byte, in the form that `git apply` takes."""
    async with repository.lock():
        run = await records.load(repository, run_id)
        if reason := run.why_nothing_restorable():
            raise UndoError(reason)
        files = {path: c for path, c in run.restorable.items() if not is_unstored(c.after)}

        def format_patch() -> bytes:
            before = _write_tree(repository.git, {path: c.before for path, c in files.items()})
            after = _write_tree(repository.git, {path: c.after for path, c in files.items()})
            form = "--binary" if binary else "-p"
            return repository.git.run("diff-tree", "-r", form, "-M", before, after)

        text = await repository.in_thread(format_patch)
    # `git apply` passes over what precedes the first file.
    if unstored := sorted(run.restorable.keys() - files.keys()):
        names = format_names(ascii(path)[1:-1] if "\n" in path else path for path in unstored)
        return f"Not shown, as now over {SIZE_LIMIT} or unreadable: {names}\n".encode() + text
    return text


async def diff(repository: SnapshotRepository, run_id: str | None = None) -> str:
    """Return a run's changes as a text diff for reading, without binary content."""
    return (await patch(repository, run_id, binary=False)).decode(errors="replace")


def _write_tree(git: PrivateGit, versions: Mapping[str, FileVersion]) -> str:
    for stale in (git.index, Path(f"{git.index}.lock")):
        stale.unlink(missing_ok=True)
    lines = "".join(f"{version}\t{path}\0" for path, version in versions.items() if version)
    git.run("update-index", "-z", "--index-info", stdin=os.fsencode(lines))
    return git.run("write-tree").decode().strip()
