"""Which instruction files are in force in a session, and how much of each the model gets."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from soba.core.setup_files import SetupFile
from soba.engine.environment_facts import quote, quote_path
from soba.sandbox.workspace import Workspace
from soba.session.instruction_reader import (
    MAX_TOTAL_CHARACTERS,
    InstructionFile,
    InstructionReader,
)
from soba.session.markdown_files import MAX_FILES, first_warnings, project_folders

_TAG_BYTES = len('<project_file path="">\n\n</project_file>\n\n')
_MIN_EXCERPT_BYTES = 100
# What a dependency ships is not the project's word.
_FOREIGN_FOLDERS = frozenset({".git", "node_modules", "site-packages"})


class FittedFile(Struct, frozen=True):
    """An instruction file, with as much of it as there is room for."""

    file: InstructionFile
    text: str
    note: str = ""
    warning: str = ""

    @property
    def lacks_room(self) -> bool:
        """Whether it has something to say, and none of that fits."""
        return bool(self.file.text) and not self.text


class LoadedInstructions:
    """The files that hold from a session's start, and those that tools have brought into force."""

    def __init__(self, workspace: Workspace, later_room: int) -> None:
        """The files that `touch` brings into force share `later_room` bytes."""
        self.users: list[FittedFile] = []
        self.project: list[FittedFile] = []
        self.later: dict[str, list[FittedFile]] = {}
        """Each path whose touch has found files, with those files, in the order of the touches."""
        self._workspace = workspace
        self._folders = folders = project_folders(workspace)[::-1]
        self._inside = os.path.join(folders[0], "")
        self._visited = {str(folder) for folder in folders}
        self._later_room = later_room
        self._reader = InstructionReader(workspace)
        self._unreported: list[FittedFile] = []

    def read_initial(self, users_file: Path | None, room: int) -> None:
        """Read the user's file and those that hold from the start, into `room` bytes."""
        users = self._reader.read_users(users_file) if users_file else []
        project = self._reader.read_folders(self._folders)
        # The user's outrank the project's, but must not crowd them out of a small window.
        users_room = max(room // 2, room - sum(_cost(file, file.text) for file in project))
        self.users, left = _fit(users, users_room)
        self.project, _ = _fit(project, room - users_room + left)
        self._unreported += [*self.users, *self.project]

    def touch(self, paths: Iterable[str]) -> None:
        """Bring into force the files of the folders down to each path, and the rules for it."""
        reader = self._reader
        for path in dict.fromkeys(paths):
            if not path.startswith(self._inside) or path in self.later:
                continue
            is_folder = os.path.isdir(path)
            folders = self._new_folders(path if is_folder else os.path.dirname(path))
            if not (folders or reader.waiting_rules) or self._is_closed(path):
                continue
            self._visited.update(folders)
            files = reader.read_folders([*map(Path, folders)])
            for rule in () if is_folder else reader.waiting_rules:
                if rule in reader.waiting_rules and rule.paths and rule.paths.matches(path):
                    rule.text = f"(For the files that match {rule.paths})\n{rule.text}"
                    files += reader.with_imports([rule])
            if files:
                self.later[path], self._later_room = _fit(files, self._later_room)
                self._unreported += self.later[path]

    def take_warnings(self) -> list[str]:
        """What the user should know of the files that were read since the last call."""
        found = [fitted.warning for fitted in self._unreported if fitted.warning]
        warnings, self._unreported = first_warnings(found, "instruction files"), []
        if self._reader.is_over_limit:
            warnings.append(
                f"Soba reads at most {MAX_FILES} instruction files, with "
                f"{MAX_TOTAL_CHARACTERS:,} characters in all. The rest are left out."
            )
        return warnings

    def files(self) -> list[SetupFile]:
        """Every file that has been found, with what became of it."""
        later = (fitted for files in self.later.values() for fitted in files)
        listed = [
            _listed(one.file, one.note, is_loaded=not (one.file.is_left_out or one.lacks_room))
            for one in (*self.users, *self.project, *later)
        ]
        for rule in self._reader.waiting_rules:
            note = f"waits for a tool to touch {quote(str(rule.paths), always=True)}"
            listed.append(replace(_listed(rule, note, is_loaded=False), is_waiting=True))
        return listed

    def _new_folders(self, folder: str) -> list[str]:
        """`folder` and those above it that have not been looked in, outermost first."""
        folders: list[str] = []
        while folder not in self._visited:
            folders.insert(0, folder)
            folder = os.path.dirname(folder)
        return folders

    def _is_closed(self, path: str) -> bool:
        names = os.path.relpath(path, self._workspace.root).split("/")
        return not _FOREIGN_FOLDERS.isdisjoint(names) or self._workspace.is_hidden(Path(path))


def _fit(files: Sequence[InstructionFile], room: int) -> tuple[list[FittedFile], int]:
    """Give `room` bytes to `files`, and return them in the same order, and the bytes left.

    The nearest folder is the last to be cut. In one folder, rules go first and then imports.
    """
    fitted = {}
    for file in sorted(files, key=lambda file: (-file.order[0], file.is_rule, file.import_depth)):
        data, name = file.text.encode(), quote_path(file.name)
        if len(data) <= room:
            fitted[file] = FittedFile(file, file.text, file.note, file.warning)
        elif room < _MIN_EXCERPT_BYTES:
            warning = (
                f"The instructions in {name} are left out: other files fill the room for them."
            )
            fitted[file] = FittedFile(file, "", "left out: no room", warning)
        else:
            text = (
                f"{data[:room].decode(errors='ignore')}\n[The rest is cut. Read the file for it.]"
            )
            warning = f"{name} is too long, so the model gets its first {room} bytes."
            fitted[file] = FittedFile(file, text, f"cut to {room:,} bytes", warning)
        room = max(0, room - _cost(file, fitted[file].text))
    return [fitted[file] for file in files], room


def _cost(file: InstructionFile, text: str) -> int:
    """The bytes that a file takes in a prompt. Its tag counts, as there can be many short ones."""
    return len(f"{text}{quote(file.name)}".encode()) + _TAG_BYTES if text else 0


def _listed(file: InstructionFile, note: str, *, is_loaded: bool) -> SetupFile:
    return SetupFile("instructions", quote_path(file.name), file.size, note, is_loaded)
