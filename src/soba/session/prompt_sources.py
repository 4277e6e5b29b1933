"""A skill's or a command's file as it was found: its content, or why it is left out."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from soba.config.home import HomePaths
from soba.core.errors import ToolError
from soba.core.setup_files import SetupFile
from soba.core.text import escape_control_characters, replace_surrogates
from soba.sandbox.workspace import Workspace
from soba.session.markdown_files import NOT_UTF8, Resolver, project_roots, read_text

if TYPE_CHECKING:
    from soba.session.prompt_file import PromptFile

COMMAND_ROOTS = (".soba/commands", ".claude/commands")
MAX_FILE_BYTES = 256 << 10

Kind = Literal["skill", "command"]
Scope = Literal["user", "project"]


class PromptSource(Struct, frozen=True):
    """A skill or a command that has been found, and its content or why it is left out."""

    kind: Kind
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
        text = _printable("; ".join(filter(None, notes)))
        return SetupFile(self.kind, self.shown, self.size, text, is_loaded and file is not None)


def has_command_folders(home: HomePaths, workspace: Workspace) -> bool:
    """Whether there may be command files, which is cheaper to ask than what they are."""
    return os.path.isdir(home.commands) or any(project_roots(workspace, *COMMAND_ROOTS))


def read_source(
    kind: Kind, scope: Scope, name: str, path: Path, workspace: Workspace, resolve: Resolver
) -> PromptSource:
    """Read and parse one file. Whatever is wrong with it becomes the result's `problem`."""
    from soba.session.prompt_file import parse_prompt_file

    settings, size = path.parent / "agents/openai.yaml", 0
    has_settings = kind == "skill" and os.path.lexists(settings)
    try:
        text, size = read_text(resolve(path), MAX_FILE_BYTES)
        file = parse_prompt_file(text, _read_settings(settings, resolve) if has_settings else "")
    except ToolError as error:
        return replace(left_out(kind, scope, name, path, workspace, str(error)), size=size)
    problem = f"It is {NOT_UTF8}. Save it as UTF-8." if "\ufffd" in text else ""
    shown = show_path(path, scope, workspace)
    return PromptSource(kind, scope, name, path, shown, size, file, problem)


def left_out(
    kind: Kind, scope: Scope, name: str, path: Path, workspace: Workspace, reason: str
) -> PromptSource:
    """The entry for a file or a folder that cannot be used. `reason` is a clause or a sentence."""
    problem = _printable(f"{re.sub('^it', 'It', reason).removesuffix('.')}.")
    return PromptSource(kind, scope, name, path, show_path(path, scope, workspace), problem=problem)


def _read_settings(path: Path, resolve: Resolver) -> str:
    try:
        return read_text(resolve(path), MAX_FILE_BYTES)[0]
    except ToolError as error:
        raise ToolError(f"Its agents/openai.yaml cannot be read: {error}.") from None


def show_path(path: Path, scope: Scope, workspace: Workspace) -> str:
    """Format a path. The project's are relative, even above the workspace."""
    is_relative = scope == "project"
    return _printable(
        os.path.relpath(path, workspace.root) if is_relative else workspace.display(path)
    )


def _printable(text: str) -> str:
    return replace_surrogates(escape_control_characters(text)).replace("\n", r"\n")
