"""The file access rules of Codex's sandbox, and the mount points that they need."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.policy.permissions import Permissions
from soba.sandbox.installation_protection import PACKAGE_FOLDER
from soba.sandbox.mount_pins import pinning_mounts
from soba.sandbox.placeholders import Placeholders
from soba.sandbox.profile import SandboxProfile, hide_private_files, profile_for
from soba.sandbox.workspace import Workspace

PROTECTED_NAMES = (".git", ".codex", ".agents", ".aws")
"""What Codex itself keeps read-only at the top of a writable folder."""


def filesystem_rules(permissions: Permissions, program: Path) -> dict[str, str]:
    """Map paths to `read`, `write` or `deny`. For any file, the nearest entry above it decides."""
    workspace, can_write = permissions.workspace, permissions.level.can_write
    folders = (workspace.root, *workspace.added)
    entries = dict.fromkeys(folders, "write" if can_write else "read")
    entries[workspace.temp] = "write"
    installed = (Path(path).resolve() for path in (sys.prefix, sys.base_prefix, PACKAGE_FOLDER))
    profile = _soba_profile(permissions)
    for path in (*(folder / ".soba" for folder in folders), *installed):
        is_pinned_link = str(path) in profile.pinned and path.is_symlink()
        if can_write and not is_pinned_link and _is_write_protected(permissions, path):
            entries[path] = "read"
    entries |= dict.fromkeys(filter(Path.exists, profile.read_only), "read")
    entries |= _pinning_rules(workspace, profile)
    for path in workspace.hidden:
        # An escalated command keeps these rules, and cannot start if one's folder is missing.
        is_outside = not any(folder in path.parents for folder in folders)
        if path.exists() or (is_outside and path.parent.exists()):
            entries |= _rules_for_hidden_path(path, folders, program)
    if workspace.private_files:
        entries = _with_private_files(entries, hide_private_files(profile, workspace))
    return {":root": "read"} | {str(path): access for path, access in entries.items()}


@contextlib.contextmanager
def temporary_mount_points(permissions: Permissions) -> Iterator[None]:
    """Provide placeholders during the block, and then delete the mount points that Codex made.

    Its sandbox mounts over protected paths that are missing, and leaves them behind if killed. It
    must not choose what stands in for a hidden path, as an empty folder can become Soba's home.
    """
    workspace, level = permissions.workspace, permissions.level
    folders = (workspace.root, *workspace.added) if level.can_write and level.restricted else ()
    placeholders, missing = Placeholders(), set()
    try:
        if folders:
            placeholders.hold((profile := _soba_profile(permissions)).pinned)
            rules = _pinning_rules(workspace, profile)
            folders += tuple(path for path, access in rules.items() if access == "write")
        paths = (folder / name for folder in folders for name in (*PROTECTED_NAMES, ".soba"))
        missing = {path for path in paths if not os.path.lexists(path)}
        yield
    finally:
        for path in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                if path.is_dir():
                    path.rmdir()
                elif not path.lstat().st_size:
                    path.unlink()
        placeholders.release()


def _soba_profile(permissions: Permissions) -> SandboxProfile:
    """What Soba's own sandbox would allow, less the git folders that Codex's does not open."""
    workspace = permissions.workspace
    profile = profile_for(workspace, read_only=not permissions.level.can_write)
    writable = tuple(folder for folder in profile.writable if folder in workspace.folders)
    return replace(profile, writable=writable)


def _pinning_rules(workspace: Workspace, profile: SandboxProfile) -> dict[Path, str]:
    """Return the rules that keep the way to hidden and read-only paths as it is."""
    # Nothing restores a link after one of Codex's commands, so those to credentials are pinned too.
    mounts = pinning_mounts([*profile.pinned, *workspace.credential_links], profile.access)
    rules: dict[Path, str] = {}
    for name, access in mounts.items():
        path = Path(name)
        # A writable file breaks the sandbox, and an entry must not open what Codex itself protects.
        can_open = path.is_dir() and path.name not in (*PROTECTED_NAMES, ".soba")
        rules[path] = access if can_open else "read"
    return rules


def _with_private_files(entries: dict[Path, str], profile: SandboxProfile) -> dict[Path, str]:
    """Deny the private paths, and make the folders above them mount points, which cannot move."""
    private = set(profile.private)
    rules = {path: access for path, access in entries.items() if private.isdisjoint(path.parents)}
    for folder in sorted({folder for path in private for folder in path.parents} - rules.keys()):
        nearest = next((rules[above] for above in folder.parents if above in rules), "read")
        if nearest == "write":
            rules[folder] = "read" if folder.name in PROTECTED_NAMES else "write"
    return rules | dict.fromkeys(private, "deny")


def _rules_for_hidden_path(
    hidden: Path, folders: tuple[Path, ...], program: Path
) -> dict[Path, str]:
    """Return the rules that block a hidden path without breaking the sandbox."""
    # Nothing can be read below a denied folder, but the sandbox must start Codex's own program,
    # which can be installed in its hidden home. In that case only the other children are denied.
    needed = (path for path in (program, *folders) if hidden in path.parents)
    if kept := {path.relative_to(hidden).parts[0] for path in needed}:
        rules = {child: "deny" for child in hidden.iterdir() if child.name not in kept}
        is_writable = any(folder in hidden.parents for folder in folders)
        return rules | {hidden: "read"} if is_writable else rules
    return {hidden: "deny"}


def _is_write_protected(permissions: Permissions, path: Path) -> bool:
    """Whether `path` is inside a workspace folder, and yet may not be written."""
    workspace = permissions.workspace
    try:
        permissions.writable(str(path))
    except ToolError:
        return any(folder in path.parents for folder in (workspace.root, *workspace.added))
    return False
