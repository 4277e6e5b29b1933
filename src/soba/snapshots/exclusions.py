"""What a snapshot leaves out, besides what the workspace's own `.gitignore` files name."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from soba.system.git import folders_up_to_root, git_folder

# Tools rebuild these, and in a folder with no ignore file they would make up most of a snapshot.
_CACHES = (
    *("__pycache__/", ".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".hypothesis/"),
    *(".venv/", ".tox/", "node_modules/", ".coverage", ".DS_Store"),
)
_MAX_IGNORE_FILE_BYTES = 1 << 20

STAGING_PREFIX = ".soba-undo-"
"""The start of the name of the folder or file in which an undo prepares its work."""


def is_cache(path: str) -> bool:
    """Whether a relative path is, or is inside, a well-known cache such as `node_modules`."""
    return any(part in _CACHES or f"{part}/" in _CACHES for part in path.split("/"))


def exclude_patterns(workspace: Path) -> str:
    """Build the text of `info/exclude`: caches, and what the enclosing repository ignores."""
    folders = folders_up_to_root(workspace)
    sources = [(folders[-1], git_folder(folders[-1], common=True) / "info/exclude")]
    sources += [(folder, folder / ".gitignore") for folder in reversed(folders[1:])]
    lines = [*_CACHES, f"{STAGING_PREFIX}*"]
    for folder, path in sources:
        subfolders = workspace.relative_to(folder).parts
        lines += (
            _rebase_pattern(line, subfolders) if subfolders else line for line in _read_lines(path)
        )
    return "\n".join(lines) + "\n"


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return file.read(_MAX_IGNORE_FILE_BYTES).splitlines()
    return []


def _rebase_pattern(line: str, subfolders: Sequence[str]) -> str:
    """Rewrite a parent folder's ignore pattern for the workspace, or return "" to drop it.

    A pattern that matches the whole workspace is dropped too. It comes from an ignore file that
    excludes everything and then lists exceptions, and it would leave nothing to undo.
    """
    pattern = line.removeprefix("!")
    if "/" not in pattern.rstrip("/"):
        return "" if line == "*" else line
    parts = pattern.lstrip("/").split("/")
    for name in subfolders:
        if parts[0] != "**" and not (fnmatchcase(name, parts.pop(0)) and any(parts)):
            return ""
    if parts in (["*"], ["**"]):
        return ""
    negation = "!" if line.startswith("!") else ""
    return f"{negation}/{'/'.join(parts)}"
