"""Finding command files, and giving each command file, skill and MCP prompt its name."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.config.home import HomePaths
from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.sandbox.workspace import Workspace
from soba.session.prompt_sources import (
    COMMAND_ROOTS,
    PromptSource,
    Resolver,
    Scope,
    project_resolver,
    project_roots,
    read_source,
    show_path,
)
from soba.system.files import resolve_path

if TYPE_CHECKING:
    from soba.tools.mcp.prompts import McpPrompt

# The interface's own commands. They are reserved everywhere, so that a name has one meaning.
ABBREVIATED_BUILT_INS = (
    *("auto-compact", "capsule", "compact", "config", "context", "diff", "exit", "help", "init"),
    *("jobs", "lang", "mcp", "model", "new", "permissions", "reasoning", "resume", "runtime"),
    "theme",
)
FULL_NAME_BUILT_INS = ("publish", "undo", "unpublish")

_MAX_FILES = 500
_MAX_FOLDERS = 200
_MAX_SUMMARY_LENGTH = 200


class PromptCommand(Struct, frozen=True, kw_only=True):
    """A command that expands to a prompt. It has either a `source` or a `prompt`."""

    name: str
    """The name under which it is listed."""
    aliases: tuple[str, ...] = ()
    """Other names, each of which works unless another command has it too."""
    source: PromptSource | None = None
    prompt: "McpPrompt | None" = None
    shadowed: str = ""
    """If something else has its plain name: what does, and what to type."""

    @property
    def is_usable(self) -> bool:
        """Whether the user can run it."""
        return not self.source or bool(self.source.file and self.source.file.for_user)

    @property
    def summary(self) -> str:
        """Its description, as one short line that is safe to print."""
        file = self.source and self.source.file
        text = file.description if file else self.prompt.description if self.prompt else ""
        return one_line(text, _MAX_SUMMARY_LENGTH)

    @property
    def hint(self) -> str:
        """The arguments that it takes, as such a line."""
        file = self.source and self.source.file
        arguments = self.prompt.arguments if self.prompt else ()
        names = (f"<{one.name}>" if one.required else f"[{one.name}]" for one in arguments)
        return one_line(file.argument_hint if file else " ".join(names), _MAX_SUMMARY_LENGTH)


def built_in_for(name: str) -> str | None:
    """The built-in command that `name` is, or is the abbreviation of."""
    if name in (*ABBREVIATED_BUILT_INS, *FULL_NAME_BUILT_INS):
        return name
    matches = [one for one in ABBREVIATED_BUILT_INS if one.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def name_key(name: str) -> str:
    """Spell a name so that neither case nor the form of its accents matters."""
    return unicodedata.normalize("NFC", name).casefold()


def find_command_files(home: HomePaths, workspace: Workspace) -> list[PromptSource]:
    """Read the user's command files and then the project's, nearest first."""
    in_project = project_resolver(workspace)

    def in_home(path: Path) -> Path:
        # The user's links may lead anywhere, but one where the model can write may not be theirs.
        folder = resolve_path(path.parent)
        if workspace.contains(folder) and not workspace.is_hidden(folder):
            return workspace.readable(str(path))
        return workspace.refuse_private(resolve_path(path), path.name)

    roots: list[tuple[Scope, Path, Resolver]] = []
    if not workspace.confined:
        roots.append(("user", home.commands, in_home))
    for root in project_roots(workspace, *COMMAND_ROOTS):
        roots.append(("project", root, in_project))
    return [
        source
        for scope, root, resolve in roots
        for source in _read_folder(scope, root, workspace, resolve)
    ]


def name_commands(
    sources: Sequence[PromptSource], prompts: Sequence["McpPrompt"]
) -> list[PromptCommand]:
    """Name the commands. The user's files choose first, then MCP prompts, then the project's files.

    One that loses its name is listed as `user:name` or `project:name`, while that is free.
    """
    commands: list[PromptCommand] = []
    owners: dict[str, str] = {}

    def owner_of(name: str) -> str:
        if built_in := built_in_for(key := name_key(name)):
            return "a built-in command" if key == built_in else f"short for /{built_in}"
        return owners.get(key, "")

    def add(source: PromptSource) -> None:
        name = _typable(source.name)
        qualified, short, shadowed = f"{source.scope}:{name}", name.rpartition(":")[2], ""
        if owner := owner_of(name):
            outcome = "cannot be typed" if owner_of(qualified) else f"is /{qualified}"
            shadowed = f"/{name} is {owner}, so {source.shown} {outcome}."
            name = "" if owner_of(qualified) else qualified
        owners[name_key(name)] = source.shown
        aliases = (qualified, short) if name else ()
        commands.append(PromptCommand(name=name, aliases=aliases, source=source, shadowed=shadowed))

    for source in sources:
        if source.scope == "user":
            add(source)
    for prompt in prompts:
        server, short = _typable(prompt.server), _typable(prompt.name)
        name = f"mcp__{server}__{short}"
        if not owner_of(name):
            owners[name_key(name)] = f"a prompt of {server}"
            aliases = (f"{server}:{short}", short)
            commands.append(PromptCommand(name=name, aliases=aliases, prompt=prompt))
    for source in sources:
        if source.scope == "project":
            add(source)
    return commands


def _typable(name: str) -> str:
    return re.sub(r"[^\w:.+-]+", "-", unicodedata.normalize("NFC", name).strip()) or "-"


def _read_folder(
    scope: Scope, root: Path, workspace: Workspace, resolve: Resolver
) -> Iterator[PromptSource]:
    def left_out(path: Path, problem: str) -> PromptSource:
        name = ":".join(path.relative_to(root).parts) or root.name
        shown = show_path(path, scope, workspace)
        return PromptSource(
            kind="command", scope=scope, name=f"{name}:", path=path, shown=shown, problem=problem
        )

    seen, count = set[Path](), 0
    walk = os.walk(root, followlinks=True)
    for top, subfolders, names in islice(walk, _MAX_FOLDERS):
        folder, listed = Path(top), sorted(n for n in subfolders if not n.startswith("."))
        subfolders.clear()
        try:
            target = resolve(folder)
        except ToolError as error:
            yield left_out(folder, str(error))
            continue
        if target in seen:
            continue
        seen.add(target)
        subfolders += listed
        for name in sorted(names):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() != ".md" or name.startswith(".") or stem == "README":
                continue
            if (count := count + 1) > _MAX_FILES:
                yield left_out(folder / name, f"Soba reads {_MAX_FILES} files in {root}, no more.")
                return
            typed = ":".join([*folder.relative_to(root).parts, stem])
            yield read_source("command", scope, typed, folder / name, workspace, resolve)
    if rest := next(walk, None):
        yield left_out(Path(rest[0]), f"Soba reads {_MAX_FOLDERS} folders in {root}, no more.")
