"""Resolving a model's path to the file that it means, whatever its Unicode normalisation.

`é` can be one code point or two. The forms look the same, and a model usually sends the first,
but most file systems take them for different names.
"""

import os
from collections.abc import Callable
from pathlib import Path

from soba.core.errors import ToolError
from soba.sandbox.workspace import Workspace

_MAX_RESPELLINGS = 40


def resolve_tool_path(path: str, workspace: Workspace, check: Callable[[str], Path]) -> Path:
    """Resolve a tool's `path`, taking an existing name in place of a missing one that equals it.

    `check` is the permission check. It gets the path that will be used, and may raise ToolError.
    """
    path = workspace.expand_tmpdir(path)
    if path.isascii():
        return check(path)
    target = workspace.locate(path)
    respelled = 0
    # The name that is found may be a link, even one that leads back to the missing name.
    while found := _respell_first_missing(target):
        if len(found) > 1:
            check(path)
            raise ToolError(
                f"{path} matches {len(found)} names that differ only in Unicode normalisation, "
                "and none exactly. Use bash to rename one."
            )
        if respelled == _MAX_RESPELLINGS:
            check(path)
            raise ToolError(f"{path} is a loop of symbolic links.")
        respelled += 1
        target = workspace.locate(str(found[0]))
    try:
        return check(str(target) if respelled else path)
    except ToolError as error:
        # Where a closed path leads is not for the model to know.
        raise ToolError(str(error).replace(str(target), path, 1) if respelled else error) from None


def _respell_first_missing(target: Path) -> list[Path]:
    """Return `target` with its first missing name replaced by each existing equivalent."""
    missing = None
    for step in (target, *target.parents):
        if os.path.lexists(step):
            break
        missing = step
    if missing is None or missing.name.isascii():
        return []
    from unicodedata import normalize

    wanted = normalize("NFC", missing.name)
    try:
        names = {name for name in os.listdir(missing.parent) if normalize("NFC", name) == wanted}
    except OSError:  # a folder may be open to enter but not to list
        forms = (wanted, normalize("NFD", wanted))
        names = {name for name in forms if os.path.lexists(missing.parent / name)}
    return [missing.parent / name / target.relative_to(missing) for name in names]
