"""Hiding private files from the commands of the `bash` tool, and explaining the failures."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.policy.command_rules import program_names
from soba.policy.private_file_gaps import BACKEND_GAPS
from soba.sandbox.backend import Sandbox
from soba.sandbox.private_files_git import PrivateFilesInGit
from soba.sandbox.profile import SandboxProfile, hide_private_files, require_mountable
from soba.sandbox.workspace import PRIVATE_FILE_ADVICE, Workspace
from soba.tools.shell.sandbox_errors import CommandOutcome

_MAX_NAMED = 5
_FILE_ERROR = re.compile(
    r"(?i)permission denied|not permitted|resource busy|read-only file system|no such file"
    r"|not found|unsupported file type|only add regular files|cannot hash|unable to (index|unlink)"
    r"|not uptodate|sparse-checkout|\b(EACCES|EBUSY|EPERM|EROFS|ENOENT)\b|^\t"
)
_BUSY = re.compile(r"(?i)resource busy|\bEBUSY\b")
_ERROR_CODE_ONLY = re.compile(r"\s*code: '(EACCES|EBUSY)',?")  # Node's second line about one error
# Most libraries that load .env pass over one that they cannot read, so the error comes later.
_MISSING_VARIABLE = re.compile(
    r"(?i:environment variable|env var|dotenv|os\.environ|process\.env)"
    r"|(?i:KeyError|missing|required|not set|undefined)\W.{0,40}?\b[A-Z]{2,}_[A-Z_]+\b"
    r"|\b[A-Z]{2,}_[A-Z_]{1,60}\b.{0,40}?(?i:missing|required|not set|not found|undefined|unbound)"
)


class PrivateFileGuard:
    """Prepares each of a session's sandboxed commands for the private files that exist then."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._git = PrivateFilesInGit(workspace)
        self._has_warned = False

    async def hide(self, sandbox: Sandbox, emit: Emit) -> Sandbox:
        """Return `sandbox` with the private files hidden. Raises ToolError if they cannot be."""
        profile = await asyncio.to_thread(self._hide, sandbox.profile)
        gap = BACKEND_GAPS.get(sandbox.backend.name)
        if gap and profile.private and not self._has_warned:
            self._has_warned = True
            emit(Notice(code="private_files", message=gap, level="warning"))
        return replace(sandbox, profile=profile)

    async def environment(self, sandbox: Sandbox, variables: dict[str, str]) -> dict[str, str]:
        """Return `variables` with those that make git ignore the untracked private files."""
        return await asyncio.to_thread(self._git.ignoring, sandbox.profile, variables)

    @asynccontextmanager
    async def skipping_tracked(self, sandbox: Sandbox, emit: Emit) -> AsyncIterator[None]:
        """Have git pass over the tracked private files during the block.

        That holds for the user's own git too, so a job gets it only if it runs git.
        """
        warnings: list[str] = []
        stack, skipping = ExitStack(), self._git.skipping_tracked(sandbox.profile, warnings)
        entering = asyncio.ensure_future(asyncio.to_thread(stack.enter_context, skipping))

        async def leave() -> None:
            await asyncio.wait([entering])
            await asyncio.to_thread(stack.close)
            for message in warnings:
                emit(Notice(code="private_files", message=message, level="warning"))

        try:
            await asyncio.shield(entering)
            yield
        finally:
            await asyncio.shield(leave())

    async def find_exposed(self, sandbox: Sandbox) -> list[str]:
        """Name the private files that are too new for `sandbox` to hide. Raises ToolError."""
        assert self._workspace.private_files
        found = await asyncio.to_thread(self._workspace.private_files.find)
        exposed = (path for path in found.paths if sandbox.profile.access(path) != "none")
        return [self._workspace.display(Path(path)) for path in exposed]

    def explain(self, outcome: CommandOutcome, sandbox: Sandbox) -> tuple[str, CommandOutcome]:
        """Return a note if private files caused a failure, and the outcome less those errors.

        What is left may still deserve the general note on the sandbox, which suggests `escalate`.
        """
        if not (paths := sandbox.profile.private):
            return "", outcome
        names = "|".join({re.escape(path.name) for path in paths})
        mention = re.compile(rf"(?<![\w.-])(?:{names})(?![\w-]|\.\w)")
        named, rest = set(), []
        for line in outcome.output.splitlines():
            if _FILE_ERROR.search(line) and (found := mention.findall(line)):
                if outcome.code or not line.startswith("\t"):  # git lists files with a tab
                    named.update(found)
            elif _BUSY.search(line) and (inside := self._inside_folders_named(line, paths)):
                named.update(path.name for path in inside)
            elif not _ERROR_CODE_ONLY.fullmatch(line):
                rest.append(line)
        if not named and outcome.code and _MISSING_VARIABLE.search(outcome.output):
            named = {path.name for path in paths if ".env" in path.name and os.path.isfile(path)}
        if not named:
            return "", outcome
        shown = [self._workspace.display(path) for path in paths if path.name in named]
        shown.sort(key=lambda path: path.count("/"))
        note = (
            f"The user's denyPaths keeps {', '.join(shown[:_MAX_NAMED])} private, so no command "
            f"can read, load, change or move that. {PRIVATE_FILE_ADVICE}"
        )
        return note, replace(outcome, output="\n".join(rest))

    def _inside_folders_named(self, line: str, paths: tuple[Path, ...]) -> list[Path]:
        """Select the `paths` below a folder that `line` quotes, as an error of `mv` does."""
        quoted = {Path(name).name for name in re.findall(r"['‘]([^'’]+)['’]", line)}
        return [p for p in paths if quoted.intersection(Path(self._workspace.display(p)).parts)]

    def _hide(self, profile: SandboxProfile) -> SandboxProfile:
        profile = hide_private_files(profile, self._workspace)
        paths = set(map(str, profile.private))
        inside = [path for path in self._git.tracked(profile) if path not in paths]
        inside = [path for path in inside if profile.access(os.path.dirname(path)) == "none"]
        profile = replace(profile, tracked_in_private=tuple(inside))
        if not profile.locks_private_folders():
            require_mountable(sorted(paths), len(inside))
        return profile


class JobPrivateFileGuard:
    """Does the work of `PrivateFileGuard` for one job. Call `aclose` when the job has ended."""

    def __init__(self, guard: PrivateFileGuard, sandbox: Sandbox, emit: Emit) -> None:
        self._guard, self._sandbox, self._emit = guard, sandbox, emit
        self._marks = AsyncExitStack()
        self._runs_git = self._is_closed = False

    async def prepare(self, command: str) -> None:
        """If `command` runs git, have that pass over tracked private files until the job ends."""
        if not self._runs_git and "git" in program_names(command):
            skipping = self._guard.skipping_tracked(self._sandbox, self._emit)
            await self._marks.enter_async_context(skipping)
            self._runs_git = True
            if self._is_closed:
                await self._marks.aclose()

    async def prepare_input(self, text: str) -> None:
        """Treat `text` as a command. Raises ToolError if the job can read a private file."""
        if exposed := await self._guard.find_exposed(self._sandbox):
            raise ToolError(
                f"Not sent: {exposed[0]} is private, and the job started before it could be "
                "hidden. Stop the job, and start it again."
            )
        try:
            await self.prepare(text)
        except OSError as error:
            raise ToolError(f"Not sent: {error}.") from None

    def explain(self, outcome: CommandOutcome) -> tuple[str, CommandOutcome]:
        """See `PrivateFileGuard.explain`."""
        return self._guard.explain(outcome, self._sandbox)

    async def aclose(self) -> None:
        """Give up the job's share in the marks in git's index."""
        self._is_closed = True
        await self._marks.aclose()
