"""Resolving a model's path to the file that it means, and getting permission to use that file.

Names are matched whatever their Unicode normalisation. `é` can be one code point or two. The forms
look the same, and a model usually sends the first, but most file systems take them for different
names.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from soba.core.actions import OutsideReadAction
from soba.core.errors import ToolError
from soba.core.protocols import ToolContext
from soba.policy.permissions import Permissions
from soba.policy.verdicts import Allow
from soba.sandbox.workspace import Workspace
from soba.tools.files import disk

_MAX_RESPELLINGS = 40


async def resolve_for_reading(
    tool: str, path: str, permissions: Permissions, context: ToolContext
) -> Path:
    """Resolve a path that `tool` is to read, asking the user if the policy says so.

    Raises ToolError if it may not be read. A tool that walks the result must follow no link, and
    must leave out `closed_below`.
    """
    workspace, view = permissions.workspace, permissions.command_view
    path = workspace.expand_tmpdir(path)
    if workspace.private_files:
        await asyncio.to_thread(workspace.private_files.refresh)
    if permissions.level.restricted and not (
        view.is_probed or workspace.contains(workspace.locate(path))
    ):
        await view.find_backend()  # or what follows would block on it
    target, problem = _locate(path, permissions)
    if permissions.level.restricted:
        if workspace.contains(target):
            workspace.require_readable(target, path)
        else:
            await context.authorize(_outside_read(tool, path, target, permissions))
            if view.backend() and not view.modes_allow_reading(target):
                raise ToolError(f"Cannot read {path}: Permission denied.")
    if problem:
        raise ToolError(problem)
    return target


def resolve_for_writing(path: str, permissions: Permissions) -> Path:
    """Resolve a path that a tool is to change. Raises ToolError if it may not be changed."""
    path = permissions.workspace.expand_tmpdir(path)
    if private_files := permissions.workspace.private_files:
        private_files.refresh()
    target, problem = _locate(path, permissions)
    permissions.require_writable(target, path)
    if problem:
        raise ToolError(problem)
    return target


def is_link(path: str, permissions: Permissions) -> bool:
    """Whether the last name in a tool's `path` is a symbolic link."""
    folder, name = os.path.split(permissions.workspace.expand_tmpdir(path))
    entry = _locate(folder or ".", permissions)[0] / name
    return any(map(os.path.islink, _respell_first_missing(entry) or [entry]))


def closed_below(folder: Path, permissions: Permissions) -> list[Path]:
    """List the paths that a walk of a resolved `folder` must leave out, relative to it."""
    return permissions.tool_paths.closed_below(folder, permissions.level)


def list_visible(folder: Path, workspace: Workspace) -> Iterator[bytes]:
    """Yield the names in a resolved folder as `disk.list_folder` does, less the private ones."""
    for name in disk.list_folder(folder):
        if not (workspace.private_files and workspace.is_private(folder / os.fsdecode(name))):
            yield name


def may_open_in_walk(target: Path, top: Path, permissions: Permissions) -> bool:
    """Whether a walk of `top`, which has been authorized, may open a resolved `target` unasked."""
    workspace, level = permissions.workspace, permissions.level
    try:
        # This fails in a system folder, and differs in a /tmp that commands cannot see.
        if permissions.tool_paths.locate(str(target), level, "") != target:
            return False
    except ToolError:
        return False
    if not level.restricted:
        return True
    if workspace.is_hidden(target):
        return False
    return workspace.contains(target) or (
        target.is_relative_to(top) and permissions.command_view.modes_allow_reading(target)
    )


def may_list_parent(folder: Path, target: Path, permissions: Permissions) -> bool:
    """Whether a folder above `target`, which has been authorized, may be listed without asking."""
    workspace = permissions.workspace
    if not permissions.level.restricted:
        return True
    if workspace.contains(folder):
        return not workspace.is_hidden(folder)
    if workspace.contains(target):
        return False
    action = _outside_read("read", str(folder), folder, permissions, has_shell=True)
    is_allowed = isinstance(permissions.decide(action), Allow)
    return is_allowed and permissions.command_view.modes_allow_reading(folder)


def _outside_read(
    tool: str, path: str, target: Path, permissions: Permissions, *, has_shell: bool = False
) -> OutsideReadAction:
    return OutsideReadAction(
        tool,
        path,
        str(target),
        hidden=permissions.workspace.is_hidden(target),
        has_sandbox=permissions.command_view.backend() is not None,
        has_shell=has_shell,
    )


def _locate(path: str, permissions: Permissions) -> tuple[Path, str]:
    return _respell(path, lambda name: permissions.tool_paths.locate(name, permissions.level, path))


def _respell(path: str, locate: Callable[[str], Path]) -> tuple[Path, str]:
    """Resolve `path`, taking an existing name in place of a missing one that equals it.

    The text is why that failed, if it did. It tells of a folder's names, so check access first.
    """
    target, respelled = locate(path), 0
    # The name that is found may be a link, even one that leads back to the missing name.
    while not path.isascii() and (found := _respell_first_missing(target)):
        if len(found) > 1:
            return target, (
                f"{path} matches {len(found)} names that differ only in Unicode normalisation, "
                "and none exactly. Use bash to rename one."
            )
        if (respelled := respelled + 1) > _MAX_RESPELLINGS:
            return target, f"{path} is a loop of symbolic links."
        target = locate(str(found[0]))
    return target, ""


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
