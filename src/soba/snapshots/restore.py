"""Restoring stored versions of files into a workspace, either all of them or none."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from soba.snapshots.exclusions import STAGING_PREFIX
from soba.snapshots.repository import SnapshotRepository, StoredVersion
from soba.system.files import make_private_dir


async def restore_files(
    repository: SnapshotRepository,
    changes: Mapping[str, tuple[StoredVersion, StoredVersion]],
    backup_folder: Path,
    commit: Callable[[], None],
) -> None:
    """Give each path the first of its two versions, and back up what it held.

    The files are written to a staging folder in the workspace, and then only renamed. Any error,
    also in `commit`, renames them back. `backup_folder` must not exist yet.
    """
    root = repository.workspace
    wanted = {name: before for name, (before, _) in changes.items() if before}
    present = {
        name: (root / name).lstat()
        for name in sorted(changes)
        if not blocking_ancestor(root, name) and os.path.lexists(root / name)
    }
    # A file that the run renamed has its mode and its owner under the new name.
    renamed = {changes[name][1]: status for name, status in present.items() if name not in wanted}
    staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=root))
    old, new = staging / "old", staging / "new"
    rollback: list[Callable[[], object]] = []
    try:
        await repository.export(wanted, new)
        for name, version in wanted.items():
            _copy_owner_and_mode(new / name, present.get(name) or renamed.get(version))
        make_private_dir(old)
        for name in present:
            if os.path.lexists(root / name):  # or it went with its folder
                make_private_dir((old / name).parent)
                shutil.move(root / name, old / name)
                rollback.append(partial(shutil.move, old / name, root / name))
        for name in wanted:
            for folder in reversed(Path(name).parents[:-1]):
                if not (root / folder).is_dir():
                    (root / folder).mkdir()
                    rollback.append((root / folder).rmdir)
            rollback.append(partial((root / name).unlink, missing_ok=True))
            shutil.move(new / name, root / name)
        make_private_dir(backup_folder.parent)
        rollback.append(partial(shutil.rmtree, backup_folder, ignore_errors=True))
        shutil.copytree(old, backup_folder, symlinks=True, copy_function=_link_or_copy)
        commit()
    except BaseException:
        for action in reversed(rollback):  # if one fails, keep the staging folder's only copies
            action()
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)


def blocking_ancestor(workspace: Path, name: str) -> str | None:
    """Return the file or link that stands where one of the path's folders should be, if any."""
    for parent in reversed(Path(name).parents[:-1]):
        place = workspace / parent
        if place.is_symlink() or (place.exists() and not place.is_dir()):
            return str(parent)
    return None


def _copy_owner_and_mode(target: Path, status: os.stat_result | None) -> None:
    """Give a restored file the owner and mode of the file that it replaces.

    A snapshot records only whether a file is executable, and a private file must stay private.
    """
    if status is None:
        return
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):  # only root can give a file away
            os.lchown(target, owner, group)
    if stat.S_ISREG(status.st_mode) and not target.is_symlink():
        mode = stat.S_IMODE(status.st_mode)
        executable = (mode & 0o444) >> 2 if target.stat().st_mode & 0o100 else 0
        target.chmod(mode if bool(mode & 0o100) == bool(executable) else mode & ~0o111 | executable)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
