"""Finding out, in the background, what the system prompt says of the workspace and the sandbox."""

import asyncio
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from soba.core.secrets import Secrets
from soba.engine.environment_facts import quote
from soba.sandbox.backend import SandboxBackend
from soba.sandbox.case_folding import fold_case
from soba.sandbox.command_view import CommandView
from soba.sandbox.workspace import Workspace
from soba.session import git_status
from soba.store.prompt_state import Excerpt, WorkspaceOverview

_T = TypeVar("_T")

_MAX_ENTRIES = 100
_MAX_SCANNED = 5000
_FRESH_SECONDS = 2


class WorkspaceSurvey:
    """Lists a workspace, reads its git status and tries the sandbox, while Soba starts up."""

    def __init__(self, workspace: Workspace, view: CommandView, secrets: Secrets) -> None:
        self._view = view
        self._workspace = workspace
        self._secrets = secrets
        self._hidden = tuple(f"{fold_case(p)}/" for p in workspace.hidden_below(workspace.root))
        self._repository: git_status.Repository | None = None
        self._overview: asyncio.Future[tuple[WorkspaceOverview, float]] | None = None
        self._probe: asyncio.Future[SandboxBackend | None] | None = None

    def start_overview(self) -> "asyncio.Future[tuple[WorkspaceOverview, float]]":
        """Begin the listing and `git status`, unless they are under way or have only just ended."""
        last = self._overview
        if not last or (last.done() and time.monotonic() - last.result()[1] > _FRESH_SECONDS):
            self.locate_repository()
            last = self._overview = _in_thread(lambda: (self._read_overview(), time.monotonic()))
        return last

    async def overview(self) -> WorkspaceOverview:
        """The workspace's top level and its git status."""
        return (await asyncio.shield(self.start_overview()))[0]

    def start_probe(self) -> "asyncio.Future[SandboxBackend | None]":
        """Begin to find out whether a sandbox works here, unless that has begun already."""
        self._probe = self._probe or _in_thread(self._view.backend)
        return self._probe

    @property
    def sandboxed(self) -> bool | None:
        """Whether a sandbox works here, or None if that is not known yet."""
        return self._view.backend() is not None if self._view.is_probed else None

    def locate_repository(self) -> None:
        """Look for the repository again, as one can be created or removed."""
        self._repository = git_status.find_repository(self._workspace)

    def describe_head(self) -> str:
        """Say what git has checked out now."""
        if not self._repository and os.path.lexists(f"{self._workspace.root}/.git"):
            self.locate_repository()
        if not (repository := self._repository):
            return "no repository in the workspace" if self._workspace.confined else "no repository"
        head = git_status.read_head(repository)
        if head.branch:
            text = f"branch {quote(self._secrets.scrub(head.branch), always=True)}"
        else:
            text = f"detached HEAD at {head.commit[:10]}" if head.commit else "branch unknown"
        if repository.own != repository.common:
            text += ", in a linked worktree"
        if repository.work_tree != self._workspace.root:
            depth = len(self._workspace.root.parts) - len(repository.work_tree.parts)
            text += f" (the repository's root is {'../' * depth})"
        return text

    async def aclose(self) -> None:
        """Wait for the work in the background, which has a time limit and uses the temp folder."""
        if waiting := [work for work in (self._overview, self._probe) if work and not work.done()]:
            await asyncio.wait(waiting)

    def _read_overview(self) -> WorkspaceOverview:
        workspace, files = self._workspace, self._list_top_level()
        if not (repository := self._repository):
            return WorkspaceOverview(files=files)
        status = None
        if not git_status.needs_sandbox(workspace, repository):
            status = git_status.read_status(workspace, repository, None)
        elif sandbox := self._view.backend():
            status = git_status.read_status(workspace, repository, sandbox)
        return WorkspaceOverview(
            files=files,
            in_repository=True,
            changes=self._excerpt(status.changes, repository.work_tree) if status else None,
            unborn=bool(status and status.unborn),
        )

    def _excerpt(self, lines: list[str], work_tree: Path) -> Excerpt:
        prefix = "".join(f"{part}/" for part in self._workspace.root.relative_to(work_tree).parts)
        changes = [(line[:2], line[3 + len(prefix) :] or "./") for line in lines]
        changes = [(code, path) for code, path in changes if not self._is_hidden(path)]
        shown = (f"{code} {self._quote(path)}" for code, path in changes[:_MAX_ENTRIES])
        return Excerpt(tuple(shown), len(changes))

    def _list_top_level(self) -> Excerpt | None:
        with suppress(OSError), os.scandir(self._workspace.root) as entries:
            scanned = list(itertools.islice(entries, _MAX_SCANNED))
            names = [
                f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name
                for entry in scanned
                if entry.name != ".git" and not self._is_hidden(entry.name)
            ]
            # If the list is cut, folders say the most about a project, and dotfiles the least.
            names.sort(key=lambda name: (name.startswith("."), not name.endswith("/"), name))
            total = len(names) if len(scanned) < _MAX_SCANNED else None
            return Excerpt(tuple(map(self._quote, names[:_MAX_ENTRIES])), total)
        return None

    def _is_hidden(self, path: str) -> bool:
        if self._workspace.private_files and self._workspace.is_private(
            self._workspace.root / path
        ):
            return True
        return bool(self._hidden) and f"{fold_case(path)}/".startswith(self._hidden)

    def _quote(self, name: str) -> str:
        return quote(self._secrets.scrub(name))


def _in_thread(work: Callable[[], _T]) -> "asyncio.Future[_T]":
    """Start `work` at once. `asyncio.to_thread` would wait for the loop, and import a pool."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run).start()
    return asyncio.wrap_future(future)
