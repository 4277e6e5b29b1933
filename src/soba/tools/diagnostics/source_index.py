"""The source files that a language server works on: which have changed, and which import which.

Some servers watch no files themselves, and would never learn of what a command changed.
"""

import os
import re
import stat
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from soba.core.errors import ToolError
from soba.sandbox.workspace import Workspace
from soba.tools.diagnostics.protocol import FILE_CHANGED, FILE_CREATED, FILE_DELETED

MAX_SOURCE_BYTES = 1 << 20
MAX_SCANNED_ENTRIES = 50_000

_PROJECT_FILES = (".toml", ".json", ".ini", ".cfg", ".mod", ".work")
# Of these only the entries are watched, which is enough to notice that a package was installed.
_PACKAGE_FOLDERS = ("node_modules", "site-packages")
_FOLDER_MODULES = ("__init__", "index", "mod")
_IMPORT_LINE = re.compile(r"(?m)^[ \t]*(?:import|from|export|use|\} from|.*\brequire\()\b.*")

_MODULE_NAME = re.compile(r"[\w-]+")

_Stamp = tuple[int, ...]
_UNKNOWN: _Stamp = ()


def decode_source(data: bytes) -> str:
    """A file's text as a server is shown it."""
    return data.decode("utf-8-sig", errors="replace")


def identifiers(text: str) -> set[str]:
    """The words in source text."""
    return set(re.findall(r"\w+", text))


class SourceIndex:
    """The state on disk of the workspace's files with some extensions. Its methods block."""

    def __init__(self, workspace: Workspace, extensions: tuple[str, ...]) -> None:
        self._workspace = workspace
        self._extensions = extensions
        self._stamps: dict[str, _Stamp] = {}
        self._imported_names: dict[str, tuple[_Stamp, frozenset[str]]] = {}

    def scan(self) -> dict[Path, int]:
        """Return the protocol's event for each file that differs from the last scan."""
        old, new = self._stamps, dict(self._walk())
        # A file that is changed through a tool counts even where the walk does not go.
        for path in old.keys() - new.keys():
            with suppress(OSError):
                new[path] = _stamp(os.lstat(path))
        self._stamps = new
        events = {Path(path): FILE_DELETED for path in old.keys() - new.keys()}
        for path, stamp in new.items():
            if old.get(path) != stamp:
                events[Path(path)] = FILE_CHANGED if old.get(path) else FILE_CREATED
        return events

    def expect_change(self, path: Path, *, stays: bool) -> None:
        """Have the next scan report a file, even if a command has undone the change by then."""
        if not stays or str(path) not in self._stamps:
            self._stamps[str(path)] = _UNKNOWN

    def read(self, path: Path) -> str | None:
        """Return a file's text, or None if it is gone, too large, a link or closed to tools."""
        with suppress(OSError, ToolError):
            if self._workspace.readable(str(path)) == path:
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                    status = os.fstat(file.fileno())
                    if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_SOURCE_BYTES:
                        return decode_source(file.read(MAX_SOURCE_BYTES))
        return None

    def importers(
        self, paths: Collection[Path], touched: set[str], deadline: float
    ) -> tuple[list[Path], bool]:
        """The files that seem to import one of `paths`, and whether all files were looked at.

        Those that use the rarest of the `touched` names come first, and then the nearest. Files
        that have not been read by `deadline` are left for the next call.
        """
        modules = {name for path in paths for name in _MODULE_NAME.findall(_module_name(path))[-1:]}
        around = [os.path.join(folder, "") for folder in min(paths).parents]
        sources = [path for path in self._stamps if path.lower().endswith(self._extensions)]
        sources.sort(key=lambda path: (-sum(map(path.startswith, around)), path))
        used: dict[Path, set[str]] = {}
        complete = True
        for source in sources:
            stamp, imported = self._imported_names.get(source, (None, frozenset()))
            if stamp != self._stamps[source]:
                if time.monotonic() < deadline:
                    lines = _IMPORT_LINE.findall(self.read(Path(source)) or "")
                    imported = frozenset(_MODULE_NAME.findall(" ".join(lines)))
                    self._imported_names[source] = self._stamps[source], imported
                else:
                    complete = False
            if not modules.isdisjoint(imported) and (path := Path(source)) not in paths:
                text = self.read(path) if time.monotonic() < deadline else None
                used[path] = touched & (identifiers(text) if text else imported)
        users = Counter(name for names in used.values() for name in names)
        return sorted(used, key=lambda path: -sum(1 / users[name] for name in used[path])), complete

    def _walk(self) -> Iterator[tuple[str, _Stamp]]:
        """Yield the watched entries, breadth first, so that the limit cuts off the deepest."""
        folders = deque(map(str, (self._workspace.root, *self._workspace.added)))
        hidden, watched = set(map(str, self._workspace.hidden)), self._extensions + _PROJECT_FILES
        left = MAX_SCANNED_ENTRIES
        while folders:
            holds_packages = os.path.basename(folder := folders.popleft()) in _PACKAGE_FOLDERS
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if (left := left - 1) < 0:
                        return
                    if entry.path in hidden or entry.name == "__pycache__":
                        continue
                    if entry.is_dir(follow_symlinks=False) and not holds_packages:
                        if not entry.name.startswith(".") or entry.name == ".venv":
                            folders.append(entry.path)
                    elif holds_packages or entry.name.lower().endswith(watched):
                        with suppress(OSError):
                            yield entry.path, _stamp(entry.stat(follow_symlinks=False))


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def _module_name(path: Path) -> str:
    stem = path.stem.removesuffix(".d")
    return path.parent.name if stem in _FOLDER_MODULES else stem
