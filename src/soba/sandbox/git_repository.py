"""Finding where git keeps a folder's history, without running git.

A command can write any `.git` file or link in the workspace, so one that points outside counts
only if the git folder at the other end points back.
"""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from soba.sandbox.workspace import GIT_CONTROLS


class Repository(Struct, frozen=True):
    top: Path
    store: Path | None
    """The git folder that a commit writes to, if it is known to belong to this work tree."""
    controls: tuple[Path, ...]
    """Whatever tells git which programs to run. They need not exist."""


def repository_of(folder: Path) -> Repository | None:
    for top in itertools.chain([folder], folder.parents):
        # A repository of dotfiles is not the project of each folder below it.
        if top != folder and Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(top):
            break
        entry = top / ".git"
        if os.path.isdir(entry) and not os.path.islink(entry):
            return Repository(top, entry, tuple(_controls(entry)))
        if os.path.lexists(entry):
            return _follow(entry)
    return None


def _follow(pointer: Path) -> Repository:
    """The repository of a linked work tree or a submodule, whose `.git` only points to it."""
    target = _named(pointer, r"gitdir: (.+)") or Path(os.path.realpath(pointer))
    store = None
    if target.parent.name == "worktrees" and _named(target / "gitdir", r"(.+)") == pointer:
        store = target.parent.parent
    elif _named(target / "config", r"^\s*worktree = (.+)") == pointer.parent:
        store = target
    # The other end proves nothing if a command could have written that too.
    if store and (target.is_relative_to(pointer.parent) or not os.path.isfile(store / "HEAD")):
        store = None
    return Repository(pointer.parent, store, (pointer, *_controls(store or target)))


def _named(file: Path, pattern: str) -> Path | None:
    """The path that `pattern` finds in `file`, resolved from that file's folder."""
    if not os.path.isfile(file):
        return None
    try:
        with file.open(errors="surrogateescape") as opened:
            found = re.search(pattern, opened.read(65536), re.MULTILINE)
        return Path(os.path.realpath(file.parent / found[1])) if found else None
    except (OSError, ValueError):
        return None


def _controls(store: Path) -> Iterator[Path]:
    yield from (store / name for name in GIT_CONTROLS)
    for worktree in _folders(store / "worktrees"):
        yield from (worktree / name for name in ("commondir", "config.worktree", "gitdir"))
    waiting = _folders(store / "modules")
    while waiting:  # a submodule's name may have slashes in it
        module = waiting.pop()
        if os.path.exists(module / "HEAD"):
            yield from _controls(module)
        else:
            waiting += _folders(module)


def _folders(parent: Path) -> list[Path]:
    if os.path.islink(parent):
        return []
    try:
        with os.scandir(parent) as entries:
            return [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
