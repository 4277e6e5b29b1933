"""Keeping private files out of the results of Claude Code's Grep and Glob.

Those leave out what a `Read` deny rule names. The rules are fixed when Claude Code starts.
"""

import re
from contextlib import suppress
from pathlib import Path

from soba.core.errors import ToolError, ToolRefused
from soba.sandbox.workspace import Workspace

# Other characters mean something in a rule, or in the glob that Claude Code makes of it.
_PLAIN_PATH = re.compile(r"[\w./@+=~ -]*[\w@+=~-]")
_MAX_RULE_BYTES = 60_000
"""All of the settings are one argument, which Linux limits to 128 KiB."""


class PrivateFileRules:
    """The deny rules for the private files that exist when a run starts. Its methods block."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._denied: set[str] = set()
        room = _MAX_RULE_BYTES
        with suppress(ToolError):  # each search reports it
            for path in filter(_PLAIN_PATH.fullmatch, self._find()):
                if (room := room - 2 * len(path.encode()) - 25) > 0:
                    self._denied.add(path)

    def rules(self) -> list[str]:
        """The value of `permissions.deny`."""
        return [f"Read(/{path}{end})" for path in sorted(self._denied) for end in ("", "/**")]

    def require_searchable(self, folder: Path) -> None:
        """Raise ToolError if `folder` holds a private file that has no rule."""
        for path in map(Path, self._find()):
            if str(path) not in self._denied and folder in path.parents:
                raise ToolRefused(
                    f"{self._workspace.display(path)} is private, and this search would include "
                    "it. Search a folder that does not hold it."
                )

    def _find(self) -> list[str]:
        private_files = self._workspace.private_files
        return private_files.find().paths if private_files else []
