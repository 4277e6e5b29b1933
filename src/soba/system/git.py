"""Locating a folder's git repository without running git, in order to read its files.

These functions believe whatever `.git` says. The sandbox uses stricter checks of its own.
"""

import os
from contextlib import suppress
from pathlib import Path


def repository_root(folder: Path) -> Path | None:
    """Return the nearest folder at or above `folder` that has a `.git`, if there is one."""
    return next((up for up in (folder, *folder.parents) if os.path.exists(up / ".git")), None)


def folders_up_to_root(folder: Path) -> list[Path]:
    """List the folder and those above it in its repository, nearest first."""
    folders = [folder, *folder.parents]
    return folders[: folders.index(repository_root(folder) or folder) + 1]


def git_folder(work_tree: Path, *, common: bool = False) -> Path:
    """Return a work tree's git folder, following the `.git` file of a linked tree or submodule.

    With `common`, return the folder that all of the repository's work trees share.
    """
    own = _read_pointer(work_tree / ".git") or work_tree / ".git"
    return (_read_pointer(own / "commondir") or own) if common else own


def _read_pointer(pointer: Path) -> Path | None:
    if os.path.isfile(pointer):
        with suppress(OSError), pointer.open("rb") as file:
            named = os.fsdecode(file.read(4096).removeprefix(b"gitdir:").strip())
            return pointer.parent / named.replace("\0", "")
    return None
