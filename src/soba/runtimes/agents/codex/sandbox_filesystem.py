"""The file access rules of Codex's sandbox, and cleaning up the mount points that it leaves."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from soba.core.errors import ToolError
from soba.policy.permissions import Permissions
from soba.sandbox.installation_protection import PACKAGE_FOLDER

PROTECTED_NAMES = (".git", ".codex", ".agents", ".aws")
"""What Codex itself keeps read-only at the top of a writable folder."""


def filesystem_rules(permissions: Permissions, program: Path) -> dict[str, str]:
    """Map paths to `read`, `write` or `deny`. For any file, the nearest entry above it decides."""
    workspace, can_write = permissions.workspace, permissions.level.can_write
    folders = (workspace.root, *workspace.added)
    entries = dict.fromkeys(folders, "write" if can_write else "read")
    entries[workspace.temp] = "write"
    installed = (Path(path).resolve() for path in (sys.prefix, sys.base_prefix, PACKAGE_FOLDER))
    for path in (*(folder / ".soba" for folder in folders), *installed):
        if can_write and _is_write_protected(permissions, path):
            entries[path] = "read"
    for path in workspace.read_only_files:
        hidden = any(map(path.is_relative_to, workspace.hidden))  # an entry would open it
        if can_write and path.exists() and not hidden and _is_write_protected(permissions, path):
            entries[path] = "read"
    for path in workspace.hidden:
        above = [other for other in (*workspace.hidden, *folders) if other in path.parents]
        if max(above, key=lambda other: len(other.parts), default=None) not in workspace.hidden:
            entries |= _rules_for_hidden_path(path, folders, program)
    return {":root": "read"} | {str(path): access for path, access in entries.items()}


@contextlib.contextmanager
def remove_leftover_mount_points(permissions: Permissions) -> Iterator[None]:
    """On leaving the block, delete the empty files and folders that Codex's sandbox made.

    The sandbox mounts over protected paths that are missing, and leaves them behind if killed.
    """
    workspace, level = permissions.workspace, permissions.level
    folders = (workspace.root, *workspace.added) if level.can_write and level.restricted else ()
    paths = [folder / name for folder in folders for name in (*PROTECTED_NAMES, ".soba")]
    paths += (path for path in workspace.hidden if any(f in path.parents for f in folders))
    missing = {p for path in paths for p in (path, *path.parents) if not os.path.lexists(p)}
    try:
        yield
    finally:
        for path in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                if path.is_dir():
                    path.rmdir()
                elif not path.lstat().st_size:
                    path.unlink()


def _rules_for_hidden_path(
    hidden: Path, folders: tuple[Path, ...], program: Path
) -> dict[Path, str]:
    """Return the rules that block a hidden path without breaking the sandbox."""
    missing = [path for path in (hidden, *hidden.parents) if not path.exists()]
    if missing and any(folder in hidden.parents for folder in folders):
        return {missing[-1]: "read"}  # keeps it from being made; denying it breaks the sandbox
    # Nothing can be read below a denied folder, but the sandbox must start Codex's own program,
    # which can be installed in its hidden home. In that case only the other children are denied.
    needed = (path for path in (program, *folders) if hidden in path.parents)
    if kept := {path.relative_to(hidden).parts[0] for path in needed}:
        return {child: "deny" for child in hidden.iterdir() if child.name not in kept}
    return {hidden: "deny"}


def _is_write_protected(permissions: Permissions, path: Path) -> bool:
    """Whether `path` is inside a workspace folder, and yet may not be written."""
    workspace = permissions.workspace
    try:
        permissions.writable(str(path))
    except ToolError:
        return any(folder in path.parents for folder in (workspace.root, *workspace.added))
    return False
