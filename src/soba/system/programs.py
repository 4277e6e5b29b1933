"""Finding the programs that Soba runs outside the sandbox."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

_MAX_SYMLINKS = 40


def trusted_program(name: str, writable: Sequence[Path]) -> str | None:
    """Find a program on PATH, skipping the folders that a sandboxed command can write to.

    A command could have put its own program in such a folder, as in the project's `.venv/bin`.
    """
    for folder in (*os.get_exec_path(), "/usr/bin", "/bin"):
        found = os.path.isabs(folder) and shutil.which(name, path=folder)
        if found and not is_in_writable_folder(found, writable):
            return os.path.realpath(found)
    return None


def is_in_writable_folder(path: str, writable: Sequence[Path]) -> bool:
    """Whether an absolute path, or any link on the way to it, lies in a writable folder."""
    inside = tuple(os.path.join(folder, "") for folder in writable)
    here, names, links = "/", path.split("/")[::-1], 0
    while names and links < _MAX_SYMLINKS:
        step = os.path.normpath(os.path.join(here, names.pop()))
        if step.startswith(inside):
            return True
        if os.path.islink(step):
            target, links = os.readlink(step), links + 1
            names += target.split("/")[::-1]
            here = "/" if os.path.isabs(target) else here
        else:
            here = step
    return os.path.join(here, "") in inside
