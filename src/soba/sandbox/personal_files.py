"""Listing the files that the user's own instructions and commands reach outside Soba's home.

They have the user's authority wherever they are, so no session's tools may change them.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress

from soba.core.markdown_imports import MAX_IMPORT_DEPTH, file_names, find_imports, is_clearly_a_path
from soba.system.files import resolve_path

_MAX_IMPORTS = 200
_MAX_CHARACTERS = 64 << 10


def may_import_for_user(mention: str) -> bool:
    """Whether the user's instructions can import by this name.

    A missing import is guarded too, which is not possible for every word like `@alice`.
    """
    return is_clearly_a_path(mention) or mention.startswith("/")


def imported_paths(instructions: str) -> list[str]:
    """List what the user's `instructions` file imports at any depth, whether or not it exists."""
    found: dict[str, None] = {}
    level = [instructions]
    for _ in range(MAX_IMPORT_DEPTH):
        new = (path for file in level for path in _direct_imports(file) if path not in found)
        level = list(dict.fromkeys(itertools.islice(new, _MAX_IMPORTS - len(found))))
        found |= dict.fromkeys(level)
    return list(found)


def links_below(folder: str) -> Iterator[str]:
    """Yield the symbolic links in a folder at any depth, including those in linked folders."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (resolved := resolve_path(parent)) in visited:
            folders.clear()
            continue
        visited.add(resolved)
        yield from filter(os.path.islink, (f"{parent}/{name}" for name in (*folders, *files)))


def _direct_imports(file: str) -> list[str]:
    target, text = resolve_path(file), ""
    if os.path.isfile(target):
        with suppress(OSError), target.open(encoding="utf-8-sig", errors="replace") as opened:
            text = opened.read(_MAX_CHARACTERS)
    names = (name for one in find_imports(text, may_import_for_user) for name in file_names(one))
    paths = (os.path.join(target.parent, os.path.expanduser(name)) for name in names)
    return [path for path in paths if not os.path.isdir(path)]
