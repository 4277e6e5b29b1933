"""Finding the programs on PATH that a sandboxed command could have put there."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from soba.sandbox.workspace import Workspace
from soba.system.programs import is_in_writable_folder


def untrusted_folders(folders: Iterable[Path]) -> list[Path]:
    """Return `folders` without the home folder and its parents.

    Programs install themselves under the home folder, which is often the workspace too.
    """
    return [folder for folder in folders if not Path.home().resolve().is_relative_to(folder)]


def trusted_path(environment: Mapping[str, str], folders: Iterable[Path]) -> str:
    """The PATH of `environment`, with no relative entry and none inside `folders`."""
    untrusted = untrusted_folders(folders)
    kept = (
        folder
        for folder in os.get_exec_path(environment)
        if os.path.isabs(folder) and not is_in_writable_folder(folder, untrusted)
    )
    return os.pathsep.join(kept) or os.defpath


class UntrustedPathPrograms:
    """Tracks the programs in the folders of PATH that a sandboxed command can write to."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._accepted = self._scan()

    def among(self, names: Collection[str]) -> list[str]:
        """List the untrusted programs that `names` resolve to, then any changed since `accept`.

        Changed programs count even if unnamed, because one program may run another, as git runs
        ssh.
        """
        path = os.pathsep.join(self._path_folders())
        found = filter(None, (shutil.which(name, path=path) for name in names))
        named = sorted(
            file for file in found if is_in_writable_folder(file, self._workspace.folders)
        )
        changed = sorted(file for file, _ in self._scan().items() - self._accepted.items())
        return list(dict.fromkeys([*named, *changed]))

    def _scan(self) -> dict[str, tuple[int, int]]:
        """Map each program in the writable folders of PATH to its inode and change time."""
        programs = {}
        for folder in self._path_folders():
            if is_in_writable_folder(folder, self._workspace.folders):
                with suppress(OSError):
                    for file in (os.path.join(folder, name) for name in os.listdir(folder)):
                        if os.path.isfile(file) and os.access(file, os.X_OK):
                            status = os.stat(file)
                            programs[file] = (status.st_ino, status.st_ctime_ns)
        return programs

    def accept(self) -> None:
        """Take the current programs as the baseline, once the user has seen what changed."""
        self._accepted = self._scan()

    def _path_folders(self) -> list[str]:
        return [os.path.join(self._workspace.root, folder) for folder in os.get_exec_path()]
