"""The error message for a file that does not exist, whose name a model has often guessed."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from soba.policy.permissions import Permissions
from soba.tools.files.content import display_text
from soba.tools.files.paths import list_visible, may_list_parent

_MAX_NAMES = 30


def explain_missing(path: str, target: Path, permissions: Permissions) -> str:
    """Say that `path` does not exist, and list its nearest folder if that is small and readable."""
    temp = permissions.workspace.temp
    if path.startswith("/tmp/") and target.is_relative_to(temp) and not path.startswith(f"{temp}/"):
        return (
            f"{path} does not exist. /tmp is the session's own temp folder, as in the sandbox. "
            "The user can add a folder of the real /tmp with --add-dir."
        )
    names = []
    with suppress(OSError):
        folder = next(up for up in target.parents if up.is_dir())
        if may_list_parent(folder, target, permissions):
            names = sorted(islice(list_visible(folder, permissions.workspace), _MAX_NAMES + 1))
    if not 0 < len(names) <= _MAX_NAMES:
        return f"{path} does not exist. Use search to find the right path."
    name = permissions.workspace.display(folder)
    where = "The workspace" if folder == permissions.workspace.root else name
    return f"{path} does not exist. {where} holds: {display_text(b', '.join(names))}"
