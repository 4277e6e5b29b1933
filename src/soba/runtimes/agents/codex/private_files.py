"""What a Codex run needs, besides its sandbox's rules, to keep private files private."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from soba.core.errors import ModelError, ToolError
from soba.core.events import Notice
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.rpc import Json
from soba.sandbox.profile import hide_private_files, profile_for
from soba.sandbox.workspace import Workspace

_MAX_SKILL_DEPTH = 7


@contextlib.contextmanager
def git_skipping_private_files(bridge: AgentBridge) -> Iterator[dict[str, str]]:
    """Yield the commands' environment, and have git pass over private files during the block.

    Raises ModelError if the private files cannot be hidden.
    """
    workspace = bridge.workspace
    if not (workspace.private_files and bridge.permissions.level.restricted):
        yield bridge.command_environment
        return
    from soba.sandbox.private_files_git import PrivateFilesInGit

    git, warnings = PrivateFilesInGit(workspace), list[str]()
    try:
        profile = hide_private_files(profile_for(workspace), workspace)
        with git.skipping_tracked(profile, warnings):
            yield git.ignoring(profile, bridge.command_environment)
    except ToolError as error:
        raise ModelError("runtime", str(error)) from error
    finally:
        for message in warnings:
            bridge.emit(Notice(code="private_files", message=message, level="warning"))


def private_file_settings(workspace: Workspace, *, has_sandbox: bool) -> Json:
    """Build the settings that turn off Codex's own reading of files, where that is not checked."""
    settings: Json = {}
    if not workspace.private_files:
        return settings
    if not has_sandbox:
        settings["features.view_image"] = False
    if any(_is_private(workspace, path) for path in _skill_files(workspace)):
        settings["skills.include_instructions"] = False
    return settings


def _skill_files(workspace: Workspace) -> Iterator[Path]:
    """Yield the skill files that Codex would list in its prompt."""
    folders = (workspace.root, *workspace.root.parents, Path.home())
    for root in {folder / name / "skills" for folder in folders for name in (".agents", ".codex")}:
        for depth in range(_MAX_SKILL_DEPTH):
            yield from root.glob(f"{'*/' * depth}SKILL.md")


def _is_private(workspace: Workspace, path: Path) -> bool:
    return workspace.is_private(os.path.realpath(path))
