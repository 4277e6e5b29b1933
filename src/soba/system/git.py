"""Where a folder's repository is, for reading its files. The sandbox trusts less than this."""

import os
from contextlib import suppress
from pathlib import Path


def repository_root(folder: Path) -> Path | None:
    return next((up for up in (folder, *folder.parents) if os.path.exists(up / ".git")), None)


def folders_up_to_root(folder: Path) -> list[Path]:
    """The folder, and those above it in its repository, nearest first."""
    folders = [folder, *folder.parents]
    return folders[: folders.index(repository_root(folder) or folder) + 1]


def git_folder(top: Path, *, common: bool = False) -> Path:
    """In a linked work tree or a submodule `.git` only points to it.

    `common` gives the one that all the work trees share.
    """
    own = _named_by(top / ".git") or top / ".git"
    return (_named_by(own / "commondir") or own) if common else own


def _named_by(pointer: Path) -> Path | None:
    if os.path.isfile(pointer):
        with suppress(OSError), pointer.open("rb") as file:
            named = os.fsdecode(file.read(4096).removeprefix(b"gitdir:").strip())
            return pointer.parent / named.replace("\0", "")
    return None
