"""One call of the search tool, with its arguments checked and resolved."""

import json
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from soba.sandbox.case_folding import fold_case
from soba.sandbox.command_view import CommandView
from soba.sandbox.workspace import Workspace
from soba.tools.search.globs import Globs

# What would break a result's line, or pass for its line number, and bytes that are not UTF-8.
_NEEDS_QUOTES = re.compile(r"[\0-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]|:\d+(:|$)|^\s|\s$")


class Query(Struct, frozen=True, dict=True):
    """What to search for, and where. In this package a "name" is a path relative to `folder`."""

    workspace: Workspace
    folder: Path
    """Where ripgrep runs."""
    file: str
    """The one file to search, or nothing for all of the folder."""
    excluded: tuple[str, ...]
    """The files and folders that are never opened, and never named in a result or a note."""
    may_follow: Callable[[Path], bool]
    """Whether this resolved path, which a link or a walk has led to, may be opened."""
    sandbox: CommandView | None
    """Confines ripgrep outside the workspace, so that it reads only what a command could."""
    filter_tracked: Callable[[Iterable[str]], set[str]]
    """Returns the absolute paths that git tracks, or that hold a tracked file."""
    globs: Globs
    pattern: str
    """The pattern as it was given, or nothing to list files."""
    pattern_options: tuple[str, ...]
    context: int
    files_only: bool
    max_results: int

    @cached_property
    def _excluded_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{fold_case(name)}/" for name in self.excluded)

    @cached_property
    def _display_prefix(self) -> str:
        if self.folder == self.workspace.root:
            return ""
        return os.path.join(self.workspace.display(self.folder), "")

    def is_excluded(self, name: str) -> bool:
        """Whether `name` is, or is inside, one of `excluded`, in any case, or is private."""
        if self.workspace.private_files and self.workspace.is_private(self.folder / name):
            return True
        return f"{fold_case(name)}/".startswith(self._excluded_prefixes)

    def display(self, name: str) -> str:
        """The path that the other tools take for `name`, as a JSON string if it is ambiguous."""
        path = self._display_prefix + name
        return json.dumps(path) if _NEEDS_QUOTES.search(path) else path
