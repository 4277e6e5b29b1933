"""Keeping paths as they are with mounts, which is how bubblewrap and Codex's sandbox work.

A mount point cannot be renamed, removed or replaced. A link or a missing path cannot be a mount
point, so the folder around it is made read-only, and its other entries are mounted writable.
"""

import os
from collections.abc import Callable, Collection
from contextlib import suppress

from soba.sandbox.profile import Access
from soba.sandbox.workspace import fold_case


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
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                ordinary = entry.is_dir(follow_symlinks=False) or entry.is_file(
                    follow_symlinks=False
                )
                is_free = fold_case(entry.path) not in spellings and access(entry.path) == "write"
                if ordinary and is_free:
                    mounts[entry.path] = "write"
    for folder in closed_folders:
        mounts[folder] = "read"
    return mounts


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and os.path.realpath(path) == path
