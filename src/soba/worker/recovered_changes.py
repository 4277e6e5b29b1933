"""Finds the files that a run changed before its worker was killed, from the run's snapshots."""

import asyncio
import contextlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from soba.config.loader import Config
from soba.config.worktree_records import find_worktree
from soba.core.errors import SobaError
from soba.core.events import RunStarted
from soba.core.text import replace_surrogates
from soba.sandbox.guarded_paths import private_files_for
from soba.sandbox.workspace import Workspace
from soba.snapshots import records
from soba.snapshots.repository import snapshot_repository
from soba.worker.grant_policy import load_owner_config
from soba.worker.workspace_restrictions import entries_for, restrict

_TIMEOUT_SECONDS = 30


async def find_changes(run_started: bytes) -> list[str]:
    """List the changes of the run whose first event this is, or none if they cannot be found.

    For a step that was under way, they include any later edit of the owner's, as in an undo.
    """
    with contextlib.suppress(SobaError, OSError, ValueError):  # a TimeoutError is an OSError
        started = msgspec.json.decode(run_started, type=RunStarted)
        config = _config_for(root := Path(started.workspace))
        # The snapshot itself says which other paths were hidden from the run.
        workspace = Workspace(root, root, private_files=private_files_for(config))
        repository = snapshot_repository(config, workspace)
        if records.record_path(repository, started.run_id).exists():
            async with asyncio.timeout(_TIMEOUT_SECONDS), repository.lock():
                run = await records.find(repository, started.run_id)
            files = run.files if run else {}
            return [replace_surrogates(path) for path, one in files.items() if one.is_reported]
    return []


def _config_for(root: Path) -> Config:
    """The owner's configuration, with the `denyPaths` that apply to a run in this folder."""
    config = load_owner_config()
    folders = [root.parent, root]  # a shared grant's runs work one level down
    if worktree := find_worktree(config.home, root):
        folders += [one for origin in worktree.origins(root) for one in (origin.parent, origin)]
    settings = restrict(config.settings, entries_for(config.settings, folders))
    return replace(config, workspace=root, settings=settings)
