"""Soba's mode as one thread's settings. They last for the process, and are written nowhere."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import soba
from soba.core.errors import ToolError
from soba.policy.modes import PermissionLevel
from soba.policy.permissions import Permissions
from soba.runtimes.agents.codex.rpc import Json

KEY_VARIABLES = frozenset({"OPENAI_API_KEY", "CODEX_API_KEY", "CODEX_ACCESS_TOKEN"})
PROTECTED = (".git", ".codex", ".agents", ".aws")
"""What Codex itself keeps read-only at the top of a writable folder."""

# Goals start turns, and sub-agents threads, that no run follows. A snapshot of the shell would
# hold the keys. Apps are MCP servers.
_FEATURES_OFF = ("apps", "goals", "multi_agent", "shell_snapshot")


def thread_settings(
    permissions: Permissions, environment: dict[str, str], owners: Json, program: Path
) -> Json:
    """`owners` is Codex's own configuration."""
    workspace = permissions.workspace
    folders = (workspace.root, *workspace.root.parents)
    keys = _key_variables(owners)
    variables = {name: value for name, value in environment.items() if name not in keys}
    config: Json = {
        # Else Codex records the workspace as trusted, and starts the programs that it names.
        "projects": {str(folder): {"trust_level": "untrusted"} for folder in folders},
        "shell_environment_policy.inherit": "none",
        "shell_environment_policy.set": variables,
        "shell_environment_policy.include_only": list(variables),  # the owner's `set` is merged in
        "allow_login_shell": False,  # a profile would export secrets, and replace PATH
        # They run outside the sandbox, and Codex does not ask about every tool that writes.
        "mcp_servers": {name: {"enabled": False} for name in owners.get("mcp_servers") or {}},
        "tools.update_plan.enabled": True,
        "agents.enabled": False,
        **{f"features.{name}": False for name in _FEATURES_OFF},
    }
    settings = {
        "cwd": str(workspace.root),
        "approvalPolicy": _approval_policy(permissions.level),
        "approvalsReviewer": "user",
        "config": config,
    }
    if not permissions.level.restricted:
        return settings | {"sandbox": "danger-full-access"}
    # A profile of the owner's with the same name would be merged into this one.
    name = config["default_permissions"] = f"soba-{os.urandom(4).hex()}"
    profile = {"filesystem": _filesystem(permissions, program), "network": {"enabled": False}}
    config["permissions"] = {name: profile}
    return settings | {"permissions": name}


@contextlib.contextmanager
def tidied(permissions: Permissions) -> Iterator[None]:
    """The sandbox mounts over protected paths that are missing. A killed one leaves them, empty."""
    workspace, level = permissions.workspace, permissions.level
    folders = (workspace.root, *workspace.added) if level.can_write and level.restricted else ()
    paths = [folder / name for folder in folders for name in (*PROTECTED, ".soba")]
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


def _approval_policy(level: PermissionLevel) -> str:
    """Codex's name for when it asks.

    `untrusted` asks about everything, but does not say whether a command would leave the sandbox,
    so it cannot serve a mode in which some commands are accepted unasked.
    """
    if level.asks_first:
        return "untrusted"
    return "on-request" if level.can_write and level.restricted else "never"


def _key_variables(owners: Json) -> set[str]:
    names = set(KEY_VARIABLES)
    for provider in (owners.get("model_providers") or {}).values():
        names |= {provider.get("env_key"), *(provider.get("env_http_headers") or {}).values()}
    for server in (owners.get("mcp_servers") or {}).values():
        names.add(server.get("bearer_token_env_var"))
    return set(filter(None, names))


def _filesystem(permissions: Permissions, program: Path) -> dict[str, str]:
    """The nearest entry decides."""
    workspace, can_write = permissions.workspace, permissions.level.can_write
    folders = (workspace.root, *workspace.added)
    entries = dict.fromkeys(folders, "write" if can_write else "read")
    entries[workspace.temp] = "write"
    installed = (Path(path).resolve() for path in (sys.prefix, sys.base_prefix, *soba.__path__))
    for path in (*(folder / ".soba" for folder in folders), *installed):
        if can_write and _protected(permissions, path):
            entries[path] = "read"
    for path in workspace.read_only_files:
        hidden = any(map(path.is_relative_to, workspace.hidden))  # an entry would open it
        if can_write and path.exists() and not hidden and _protected(permissions, path):
            entries[path] = "read"
    for path in workspace.hidden:
        above = [other for other in (*workspace.hidden, *folders) if other in path.parents]
        if max(above, key=lambda other: len(other.parts), default=None) not in workspace.hidden:
            entries |= _closed(path, folders, program)
    return {":root": "read"} | {str(path): access for path, access in entries.items()}


def _closed(hidden: Path, folders: tuple[Path, ...], program: Path) -> dict[Path, str]:
    missing = [path for path in (hidden, *hidden.parents) if not path.exists()]
    if missing and any(folder in hidden.parents for folder in folders):
        return {missing[-1]: "read"}  # keeps it from being made; denying it breaks the sandbox
    # Nothing can be read below a denied folder, and the sandbox starts Codex's own program
    # again, which can be installed in its hidden home. So there, the rest is denied.
    needed = (path for path in (program, *folders) if hidden in path.parents)
    if kept := {path.relative_to(hidden).parts[0] for path in needed}:
        return {child: "deny" for child in hidden.iterdir() if child.name not in kept}
    return {hidden: "deny"}


def _protected(permissions: Permissions, path: Path) -> bool:
    workspace = permissions.workspace
    try:
        permissions.writable(str(path))
    except ToolError:
        return any(folder in path.parents for folder in (workspace.root, *workspace.added))
    return False
