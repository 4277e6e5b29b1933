"""Finding and reading the files of instructions, skills and commands, under one set of path rules.

Each ToolError here has a clause that says why a file is left out, such as "it does not exist".
"""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.sandbox.workspace import Workspace
from soba.system.files import resolve_path
from soba.system.git import folders_up_to_root
from soba.tools.files import disk

MAX_FILES = 500
"""The most that are read of a session's instructions, or in one folder of skills or commands."""
NOT_UTF8 = "not UTF-8, so some characters are lost"
"""What is wrong with a text that has U+FFFD."""

_MAX_FOLDERS = 200
_MAX_WARNINGS = 5

Resolver = Callable[[Path], Path]
"""Follows a path's links, and raises ToolError if it may not be read from where it leads."""


def project_folders(workspace: Workspace) -> list[Path]:
    """The folders whose files are the project's from the start, nearest first."""
    return [workspace.root] if workspace.confined else folders_up_to_root(workspace.root)


def is_project_subfolder(folder: Path, workspace: Workspace) -> bool:
    """Whether a folder such as `.claude/rules` exists, and is not the user's own.

    In the home folder, `.claude` and `.soba` are the user's.
    """
    if not os.path.isdir(folder):
        return False
    target = resolve_path(folder)
    return workspace.is_private(target) or not workspace.is_hidden(target)


def project_roots(workspace: Workspace, *names: str) -> Iterator[Path]:
    """Yield the project's subfolders that have these names, nearest first."""
    roots = (folder / name for folder in project_folders(workspace) for name in names)
    return (root for root in roots if is_project_subfolder(root, workspace))


class PathRules:
    """Where a link or an import may lead."""

    def __init__(self, workspace: Workspace) -> None:
        top = project_folders(workspace)[-1]
        self.repository = replace(workspace, root=top, added=(workspace.root, *workspace.added))
        """The workspace, widened to the repository around it."""

    def resolve(self, path: Path) -> Path:
        """The `Resolver` for a project's file, which must be in its repository."""
        repository = self.repository
        if not repository.contains(target := resolve_path(path)):
            is_repository = os.path.lexists(repository.root / ".git")
            raise ToolError(f"it is outside the {'repository' if is_repository else 'workspace'}")
        return self._require_open(target, may_be_hidden=False)

    def resolve_for_user(self, path: Path) -> Path:
        """The `Resolver` for a file of the user's, which may be anywhere."""
        from soba.core.markdown_imports import is_document

        # Soba's home and other agents' are hidden as a whole, and the user's documents are there.
        target = resolve_path(path)
        may_be_hidden = is_document(target.name) or os.path.isdir(target)
        return self._require_open(target, may_be_hidden=may_be_hidden)

    def _require_open(self, target: Path, *, may_be_hidden: bool) -> Path:
        if self.repository.is_private(target):
            raise ToolError("denyPaths makes it private")
        if not may_be_hidden and self.repository.is_hidden(target):
            raise ToolError("it may hold credentials")
        return target


def read_text(target: Path, max_characters: int) -> tuple[str, int]:
    """Return the start of the UTF-8 file at a resolved path, with `\\n` line ends, and its size."""
    try:
        with io.TextIOWrapper(disk.open_file(target), "utf-8-sig", "replace") as file:
            text, size = file.read(max_characters), os.fstat(file.fileno()).st_size
    except (FileNotFoundError, NotADirectoryError):
        raise ToolError("it does not exist") from None
    except OSError as error:
        raise ToolError(error.strerror or "it cannot be read") from None
    if "\0" in text:
        raise ToolError("it is not text, or is in UTF-16. Save the file as UTF-8")
    return text, size


def markdown_files(root: Path, resolve: Resolver) -> Iterator[tuple[Path, str]]:
    """Yield the Markdown files below `root` by name, following links and skipping dot files.

    Each comes with an empty string. A folder that is not listed comes with the reason.
    """
    waiting, visited = [root], set[Path]()
    for _ in range(_MAX_FOLDERS):
        if not waiting:
            return
        try:
            target = resolve(folder := waiting.pop())
        except ToolError as error:
            yield folder, str(error)
            continue
        if target in visited:
            continue
        visited.add(target)
        _, folders, files = next(os.walk(target), ("", [], []))
        for name in sorted(files):
            if name.lower().endswith(".md") and not name.startswith("."):
                yield folder / name, ""
        waiting += (folder / n for n in sorted(folders, reverse=True) if not n.startswith("."))
    if waiting:
        yield waiting[-1], f"Soba reads only {_MAX_FOLDERS} folders in `{root.name}`"


def first_warnings(warnings: Sequence[str], files: str) -> list[str]:
    """The first few of `warnings`, and a count of the rest. `files` is a plural noun for them."""
    if (more := len(warnings) - _MAX_WARNINGS) <= 1:
        return list(warnings)
    rest = f"{more} more {files} have a warning. `soba doctor` lists them."
    return [*warnings[:_MAX_WARNINGS], rest]
