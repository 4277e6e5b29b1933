"""Finding the symbolic links that ripgrep passes over without a word.

ripgrep's own --follow is of no use here: it would enter whatever a link leads to.
"""

import os
import time
from collections.abc import Container, Iterator
from pathlib import Path

from msgspec import Struct

from soba.tools.search.query import Query

_WALK_SECONDS = 3
_MAX_FILES = 100


class Links(Struct):
    """The links in a folder that lead to something that its search does not cover anyway."""

    files: list[str] = []
    """Links to files that may be read."""
    not_followed: list[str] = []
    complete: bool = True


def find_links(query: Query, ignored: Container[str]) -> Links:
    """Walk the folder, except for `ignored`, and sort its links. This blocks."""
    links = Links()
    try:
        for name in _walk(query, ignored):
            _add(links, query, name, ignored)
    except TimeoutError:
        links.complete = False
    return links


def is_within(name: str, names: Container[str]) -> bool:
    """Whether `name`, or a folder above it, is one of `names`."""
    while name and name not in names:
        name = name.rpartition("/")[0]
    return bool(name)


def _add(links: Links, query: Query, name: str, ignored: Container[str]) -> None:
    globs = query.globs
    target = Path(os.path.realpath(query.folder / name))
    real_name = str(target.relative_to(query.folder)) if target.is_relative_to(query.folder) else ""
    is_covered = bool(real_name) and not is_within(real_name, ignored)
    if real_name == name:  # a loop
        return
    if not query.may_follow(target):  # not even whether the target exists may show
        if globs.selects(name) or globs.may_select_below(name):
            links.not_followed.append(name)
    elif os.path.isdir(target):
        if globs.may_select_below(name) and not (is_covered and globs.may_select_below(real_name)):
            links.not_followed.append(name)
    elif os.path.isfile(target):
        is_duplicate = query.pattern and is_covered and globs.selects(real_name)
        if globs.selects(name) and not is_duplicate:
            has_room = len(links.files) < _MAX_FILES
            (links.files if has_room else links.not_followed).append(name)


def _walk(query: Query, ignored: Container[str]) -> Iterator[str]:
    deadline = time.monotonic() + _WALK_SECONDS
    folders = [""]
    while folders:
        prefix = folders.pop()
        try:
            with os.scandir(query.folder / prefix) as entries:
                wanted = [e for e in entries if e.is_symlink() or e.is_dir(follow_symlinks=False)]
        except OSError:  # ripgrep reports it
            continue
        for entry in wanted:
            if time.monotonic() > deadline:
                raise TimeoutError
            name = prefix + entry.name
            if entry.name == ".git" or name in ignored or query.is_excluded(name):
                continue
            if entry.is_symlink():
                yield name
            elif query.globs.may_select_below(name) and (
                not query.sandbox or query.may_follow(query.folder / name)
            ):
                folders.append(f"{name}/")
