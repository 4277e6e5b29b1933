"""The error message for a file that does not exist, whose name a model has often guessed."""

from itertools import islice
from pathlib import Path

from soba.core.errors import ToolError
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.content import display_text

_MAX_NAMES = 30


def explain_missing(path: str, target: Path, permissions: Permissions) -> str:
    """Say that `path` does not exist, and list its nearest folder if that is small and readable."""
    try:
        folder = permissions.readable(str(next(up for up in target.parents if up.is_dir())))
        names = sorted(islice(disk.list_folder(folder), _MAX_NAMES + 1))
    except (ToolError, OSError):
        names = []
    if not 0 < len(names) <= _MAX_NAMES:
        return f"{path} does not exist. Use search to find the right path."
    name = permissions.workspace.display(folder)
    where = "The workspace" if folder == permissions.workspace.root else name
    return f"{path} does not exist. {where} holds: {display_text(b', '.join(names))}"
