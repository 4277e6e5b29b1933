"""Showing and checking the paths in an agent's own calls."""

import os
from pathlib import Path

from soba.core.errors import ToolError, ToolRefused
from soba.policy.permissions import Permissions
from soba.sandbox.workspace import Workspace


def display_path(workspace: Workspace, path: str | Path) -> str:
    """Format a path from an agent for display: relative if it is in the workspace."""
    try:
        return workspace.display(Path(os.path.normpath(workspace.absolute(str(path)))))
    except ToolError:  # the call is refused later
        return str(path)


def searchable_folder(permissions: Permissions, path: str) -> Path:
    """Resolve a folder to search. Raises ToolError if it is or holds an unreadable path."""
    folder = permissions.readable(path)
    for name in permissions.workspace.hidden_below(folder):
        if os.path.exists(hidden := folder / name):
            try:
                permissions.readable(str(hidden))
            except ToolError as error:
                raise ToolRefused(f"{error} Search a folder that does not hold it.") from None
    return folder
