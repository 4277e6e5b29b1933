"""Reading the files of skills and commands, under the rules for where each may lead."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from soba.config.home import SKILL_FILE, HomePaths
from soba.core.errors import ToolError
from soba.core.setup_files import SetupFile
from soba.core.text import escape_control_characters, replace_surrogates
from soba.sandbox.workspace import Workspace
from soba.system.files import resolve_path
from soba.system.git import folders_up_to_root
from soba.tools.files import disk

if TYPE_CHECKING:
    from soba.session.prompt_file import PromptFile

COMMAND_ROOTS = (".soba/commands", ".claude/commands")
MAX_FILE_BYTES = 256 << 10

Scope = Literal["user", "project"]
Resolver = Callable[[Path], Path]
"""Follows a path's links, and raises ToolError if it may not be read from where it leads."""


class PromptSource(Struct, frozen=True, kw_only=True):
    """A skill or a command that has been found, and its content or why it is left out."""

    kind: Literal["skill", "command"]
    scope: Scope
    name: str
    path: Path
    """Its Markdown file, with links unresolved."""
    shown: str
    """`path` as the user and the model are shown it."""
    size: int = 0
    file: "PromptFile | None" = None
    problem: str = ""
    """Why there is no `file`, or else what is wrong with the one that there is."""

    @property
    def warning(self) -> str:
        """What the user should be told of it, if anything."""
        verdict = "has a fault" if self.file else "is left out"
        return self.problem and f"The {self.kind} in {self.shown} {verdict}. {self.problem}"

    def setup_file(self, note: str = "", *, is_loaded: bool = True) -> SetupFile:
        """Its entry in the list of what is in force, with `note` before its own notes."""
        notes = [note, self.problem if self.file else f"left out. {self.problem}"]
        if file := self.file:
            if self.kind == "skill" and not file.for_model:
                notes.append("only as a command")
            if not file.for_user:
                notes.append("not a command")
            if self.kind == "skill" and file.paths:
                notes.append(f"only for {', '.join(file.paths)}")
            if file.ignored:
                notes.append(f"ignores {', '.join(file.ignored)}")
        text = "; ".join(filter(None, notes))
        return SetupFile(self.kind, self.shown, self.size, text, is_loaded and file is not None)


def project_folders(workspace: Workspace) -> list[Path]:
    """The folders whose skills and commands are the project's, nearest first."""
    return [workspace.root] if workspace.confined else folders_up_to_root(workspace.root)


def project_roots(workspace: Workspace, *names: str) -> Iterator[Path]:
    """Yield the subfolders with these names that exist in `project_folders`, nearest first.

    If the repository is the home folder, `.claude` and `.soba` are the user's, and are skipped.
    """
    for folder in project_folders(workspace):
        for root in (folder / name for name in names):
            if os.path.isdir(root) and not workspace.is_hidden(root):
                yield root


def has_command_folders(home: HomePaths, workspace: Workspace) -> bool:
    """Whether there may be command files, which is cheaper to ask than what they are."""
    return os.path.isdir(home.commands) or any(project_roots(workspace, *COMMAND_ROOTS))


def project_resolver(workspace: Workspace) -> Resolver:
    """Make the `Resolver` for a repository's files, which may not lead out of it."""
    top = project_folders(workspace)[-1]
    repository = replace(workspace, root=top, added=(workspace.root,))

    def resolve(path: Path) -> Path:
        if not (target := resolve_path(path)).is_relative_to(top):
            raise ToolError("It links to a file outside the workspace and its repository.")
        return repository.require_readable(target, show_path(path, "project", workspace))

    return resolve


def show_path(path: Path, scope: Scope, workspace: Workspace) -> str:
    """Format a path on one line. The project's are relative, even above the workspace."""
    text = os.path.relpath(path, workspace.root) if scope == "project" else workspace.display(path)
    return replace_surrogates(escape_control_characters(text)).replace("\n", r"\n")


def read_source(
    kind: Literal["skill", "command"],
    scope: Scope,
    name: str,
    path: Path,
    workspace: Workspace,
    resolve: Resolver,
) -> PromptSource:
    """Read and parse one file. Whatever is wrong with it becomes the result's `problem`."""
    from soba.session.prompt_file import parse_prompt_file

    shown = show_path(path, scope, workspace)
    source = PromptSource(kind=kind, scope=scope, name=name, path=path, shown=shown)
    try:
        text, size = _read_text(path, resolve)
        source = replace(source, size=size)
        settings = path.parent / "agents/openai.yaml"
        has_settings = kind == "skill" and path.name == SKILL_FILE and os.path.lexists(settings)
        file = parse_prompt_file(text, _read_text(settings, resolve)[0] if has_settings else "")
    except ToolError as error:
        return replace(source, problem=replace_surrogates(escape_control_characters(str(error))))
    problem = "Some of its characters are lost. Save it as UTF-8." if "\ufffd" in text else ""
    return replace(source, file=file, problem=problem)


def _read_text(path: Path, resolve: Resolver) -> tuple[str, int]:
    """Return a file's text, which stops at `MAX_FILE_BYTES`, and its size."""
    with disk.translate_os_errors("read", path.name), disk.open_file(resolve(path)) as file:
        size, data = os.fstat(file.fileno()).st_size, file.read(MAX_FILE_BYTES)
    if b"\0" in data:
        raise ToolError(f"Save {path.name} as UTF-8.")
    return "\n".join(data.decode("utf-8-sig", errors="replace").splitlines()) + "\n", size
