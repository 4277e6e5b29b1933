"""Finding the programs on PATH that a sandboxed command could have put there."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress

from soba.sandbox.workspace import Workspace
from soba.system.programs import is_in_writable_folder


class UntrustedPathPrograms:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._accepted = self._listing()

    def among(self, names: Collection[str]) -> list[str]:
        """Those that `names` lead to, then any that changed in this session.

        The latter count because a program looks others up in turn, as git does ssh.
        """
        path = os.pathsep.join(self._folders())
        found = filter(None, (shutil.which(name, path=path) for name in names))
        named = sorted(
            file for file in found if is_in_writable_folder(file, self._workspace.folders)
        )
        changed = sorted(file for file, _ in self._listing().items() - self._accepted.items())
        return list(dict.fromkeys([*named, *changed]))

    def _listing(self) -> dict[str, tuple[int, int]]:
        """The programs in the writable folders of PATH, each with what tells its versions apart."""
        programs = {}
        for folder in self._folders():
            if is_in_writable_folder(folder, self._workspace.folders):
                with suppress(OSError):
                    for file in (os.path.join(folder, name) for name in os.listdir(folder)):
                        if os.path.isfile(file) and os.access(file, os.X_OK):
                            status = os.stat(file)
                            programs[file] = (status.st_ino, status.st_ctime_ns)
        return programs

    def accept(self) -> None:
        """The user has seen what changed."""
        self._accepted = self._listing()

    def _folders(self) -> list[str]:
        return [os.path.join(self._workspace.root, folder) for folder in os.get_exec_path()]
