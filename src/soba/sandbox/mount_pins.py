"""Keeping paths as they are with mounts, which is how bubblewrap and Codex's sandbox work.

A mount point cannot be renamed, removed or replaced. A link or a missing path cannot be a mount
point, so the folder around it is made read-only, and its other entries are mounted writable.
"""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice

from soba.sandbox.case_folding import fold_case
from soba.sandbox.profile import Access

_MAX_REOPENED = 300
"""How many entries of one read-only folder stay writable.

Bubblewrap's start takes time with the square of its mounts, and fails near 3,000.
"""


def pinning_mounts(pinned: Collection[str], access: Callable[[str], Access]) -> dict[str, Access]:
    """List the paths to mount onto themselves so that none of `pinned` can change, and how."""
    mounts: dict[str, Access] = {}
    closed_folders = set()
    for path in pinned:
        folder = os.path.dirname(path)
        if access(folder) != "write" or not _is_real_folder(folder):
            continue  # then a folder further up is what stays as it is
        if os.path.islink(path) or not os.path.exists(path):
            closed_folders.add(folder)
        elif access(path) == "write":
            mounts[path] = "write"
    # Where the file system ignores case, a pinned path may be listed under another spelling.
    spellings = set(map(fold_case, pinned))
    for folder in closed_folders:
        free = (
            path
            for path in _folders_then_files(folder)
            if fold_case(path) not in spellings and access(path) == "write"
        )
        mounts |= dict.fromkeys(islice(free, _MAX_REOPENED), "write")
    for folder in closed_folders:
        mounts[folder] = "read"
    return mounts


def _folders_then_files(folder: str) -> list[str]:
    """List a folder's subfolders and then its regular files, each sorted, and no links."""
    folders, files = [], []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            elif entry.is_file(follow_symlinks=False):
                files.append(entry.path)
    return [*sorted(folders), *sorted(files)]


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == path
