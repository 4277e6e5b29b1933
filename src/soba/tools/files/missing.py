"""What a model is told of a file that is not there. It has often guessed the name."""

from itertools import islice
from pathlib import Path

from soba.core.errors import ToolError
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.content import shown

_MOST_NAMES = 30


def explain_missing(path: str, target: Path, permissions: Permissions) -> str:
    """Lists the nearest folder that exists, if it is small and may be read."""
    try:
        folder = permissions.readable(str(next(up for up in target.parents if up.is_dir())))
        names = sorted(islice(disk.entries(folder), _MOST_NAMES + 1))
    except (ToolError, OSError):
        names = []
    if not 0 < len(names) <= _MOST_NAMES:
        return f"{path} does not exist. Use search to find the right path."
    name = permissions.workspace.display(folder)
    where = "The workspace" if folder == permissions.workspace.root else name
    return f"{path} does not exist. {where} holds: {shown(b', '.join(names))}"
