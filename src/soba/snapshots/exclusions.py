"""What a snapshot leaves out, besides what the workspace's own `.gitignore` files name."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from soba.system.git import folders_up_to_root, git_folder

# Rebuilt by their tools, and so numerous that a folder with no ignore file would drown in them.
_CACHES = (
    *("__pycache__/", ".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".hypothesis/"),
    *(".venv/", ".tox/", "node_modules/", ".coverage", ".DS_Store"),
)
_MAX_BYTES = 1 << 20

STAGE = ".soba-undo-"
"""How the name starts of the folder in which an undo prepares its files."""


def is_cache(path: str) -> bool:
    return any(part in _CACHES or f"{part}/" in _CACHES for part in path.split("/"))


def exclusions(workspace: Path) -> str:
    """Patterns in git's form, with those of the repository that the workspace is in."""
    folders = folders_up_to_root(workspace)
    sources = [(folders[-1], git_folder(folders[-1], common=True) / "info/exclude")]
    sources += [(folder, folder / ".gitignore") for folder in reversed(folders[1:])]
    lines = [*_CACHES, f"/{STAGE}*/"]
    for folder, path in sources:
        down = workspace.relative_to(folder).parts
        lines += (_rebased(line, down) if down else line for line in _lines(path))
    return "\n".join(lines) + "\n"


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return file.read(_MAX_BYTES).splitlines()
    return []


def _rebased(line: str, down: Sequence[str]) -> str:
    """A pattern from a folder above as it reads in the workspace, or nothing.

    One that takes in the whole workspace is a whitelist's, and would leave nothing to undo.
    """
    pattern = line.removeprefix("!")
    if "/" not in pattern.rstrip("/"):
        return "" if line == "*" else line
    parts = pattern.lstrip("/").split("/")
    for name in down:
        if parts[0] != "**" and not (fnmatchcase(name, parts.pop(0)) and any(parts)):
            return ""
    return "" if parts in (["*"], ["**"]) else f"{'!' * (line != pattern)}/{'/'.join(parts)}"
