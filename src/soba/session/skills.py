"""Finding Agent Skills: folders of instructions, each listed by one line in the prompt."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from soba.config.home import SKILL_FILE, HomePaths, scratch_home_of, skill_roots
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.formatting import one_line
from soba.core.setup_files import SetupFile
from soba.core.text import replace_surrogates
from soba.sandbox.workspace import Workspace
from soba.session.markdown_files import MAX_FILES, PathRules, first_warnings, project_roots
from soba.session.prompt_sources import Kind, PromptSource, left_out, read_source
from soba.system.files import resolve_path

if TYPE_CHECKING:
    from soba.session.skill_restrictions import SkillRestrictions

_PROJECT_ROOTS = (".soba/skills", ".agents/skills", ".claude/skills")


class Skill(Struct, frozen=True):
    """A skill's name, description and file. `str()` gives its line in the prompt."""

    name: str
    description: str
    path: str

    def __str__(self) -> str:
        return f"- {self.name} ({self.path}): {self.description}"


def user_skill_folders(home: HomePaths) -> dict[str, Path]:
    """Find the user's skill folders, by name. Each may be a symlink, as installers create them."""
    if scratch_home_of(home.config):
        return {}
    roots = map(resolve_path, skill_roots([home.config]))
    return {folder.name: resolve_path(folder) for root in roots for folder in _skill_folders(root)}


def with_repository_skills(workspace: Workspace) -> Workspace:
    """Let tools and commands read the skills that are in the repository, above the workspace."""
    folders: list[Path] = []
    for root in project_roots(workspace, *_PROJECT_ROOTS):
        resolve = PathRules(workspace).resolve
        # A link is followed only to a skill, as it could lead to any part of the repository.
        skills = _skill_folders(root)[:MAX_FILES]
        for folder in [root, *skills] if resolve_path(root) == root else skills:
            try:
                target = resolve(folder)
            except ToolError:
                continue
            is_open = workspace.contains(target) or any(map(target.is_relative_to, folders))
            # What is readable in this way is also read-only.
            if not is_open and not any(one.is_relative_to(target) for one in workspace.folders):
                folders.append(target)
    if not folders:
        return workspace
    return replace(workspace, extra_readable=(*workspace.extra_readable, *folders))


class Skills:
    """The user's and the project's skills in one session."""

    def __init__(self, workspace: Workspace, user_folders: dict[str, Path], notify: Emit) -> None:
        self._workspace = workspace
        self._user_folders = user_folders
        self._notify = notify
        self._warned: set[str] = set()
        self._without_room: set[Path] = set()
        self._seen: set[Path] | None = None
        """The skills that there were when the model's list was made."""
        self._has_restrictions = False

    def for_prompt(self, room: int) -> tuple[list[Skill], list[Skill]]:
        """The user's and the project's skills that the model is told of, in `room` bytes."""
        listed: dict[str, list[Skill]] = {"user": [], "project": []}
        self._without_room, sources = set(), _first_of_each_name(self.find())
        self._seen = {source.path for source in sources}
        self.warn_of_first([source.warning for source in sources if source.warning], "skill")
        for source in sources:
            if not (file := source.file) or not file.for_model:
                continue
            globs = one_line(", ".join(file.paths), 1024)
            scope = f" (Only after you open a file that matches: {globs})"
            name = one_line(replace_surrogates(source.name), 255)
            skill = Skill(name, file.description + (scope if file.paths else ""), source.shown)
            if (room := room - len(str(skill).encode(errors="replace"))) >= 0:
                listed[source.scope].append(skill)
                continue
            if not self._without_room:
                self.warn_once(f"There is no room in the prompt for the skills from `{name}` on.")
            self._without_room.add(source.path)
        if self._has_restrictions or any(map(_is_restricted, sources)):
            self.restrictions.watch(list(filter(_is_restricted, sources)))
        return listed["user"], listed["project"]

    def find(self, user_folders: dict[str, Path] | None = None) -> list[PromptSource]:
        """Read every skill as it is now, in order of precedence. Any thread may call this.

        `user_folders` stands in for those that the session started with. A copy of a skill, or a
        link to it, is skipped if it has the same name.
        """
        folders = self._user_folders if user_folders is None else user_folders
        workspace, found = self._workspace, list[PromptSource]()
        widened = replace(workspace, extra_readable=tuple(folders.values()))

        def resolve(path: Path) -> Path:
            if not widened.contains(resolve_path(path)):  # where the model could not read it
                raise ToolError("it links out of its folder. Link the whole folder instead")
            return PathRules(widened).resolve(path)

        for name, folder in folders.items():
            path = folder / SKILL_FILE
            found.append(read_source("skill", "user", name, path, workspace, resolve))
        for root in project_roots(workspace, *_PROJECT_ROOTS):
            for new in _read_project_skills(root, workspace):
                if not any(_is_same_skill(new, old) for old in found):
                    found.append(new)
        return found

    def files(self) -> list[SetupFile]:
        """Every skill that was found."""
        winners: dict[str, PromptSource] = {}
        files = []
        for source in self.find():
            if (winner := winners.setdefault(source.name, source)) is not source:
                files.append(source.setup_file(f"hidden by {winner.shown}", is_loaded=False))
            elif source.path in self._without_room:
                files.append(source.setup_file("no room in the prompt, so only as a command"))
            elif self._seen is not None and source.path not in self._seen:
                files.append(source.setup_file("new, so the model is not told of it yet"))
            else:
                files.append(source.setup_file())
        return files

    def warn_once(self, message: str, code: str = "skill") -> None:
        """Warn the user, unless `message` is empty or the session has already said it."""
        if message and message not in self._warned:
            self._warned.add(message)
            self._notify(Notice(code=code, message=message, level="warning"))

    def warn_of_first(self, warnings: Sequence[str], kind: Kind) -> None:
        """Like `warn_once` for the first few of `warnings`. The rest are only counted."""
        for warning in first_warnings(warnings, f"{kind}s"):
            self.warn_once(warning, kind)

    @cached_property
    def restrictions(self) -> "SkillRestrictions":
        """What the skills and the commands that are in use rule out."""
        from soba.session.skill_restrictions import SkillRestrictions

        self._has_restrictions = True
        return SkillRestrictions(self._workspace)

    async def check_call(self, name: str, arguments: dict[str, Any]) -> None:
        """Raise ActionDenied if a skill or a command that is in use rules out this call."""
        if self._has_restrictions:
            self.restrictions.check_call(name, arguments)

    def run_ended(self) -> None:
        """Lift the restrictions of the skills and commands that the run used."""
        if self._has_restrictions:
            self.restrictions.run_ended()


def _read_project_skills(root: Path, workspace: Workspace) -> Iterator[PromptSource]:
    resolve = PathRules(workspace).resolve
    try:
        resolve(root)
    except ToolError as error:
        yield left_out("skill", "project", f"{root.name}:", root, workspace, str(error))
        return
    folders = _skill_folders(root)
    for folder in folders[:MAX_FILES]:
        yield read_source("skill", "project", folder.name, folder / SKILL_FILE, workspace, resolve)
    for folder in folders[MAX_FILES : MAX_FILES + 1]:
        reason = f"Soba reads only {MAX_FILES} skills in one folder"
        yield left_out("skill", "project", folder.name, folder, workspace, reason)


def _skill_folders(root: Path) -> Sequence[Path]:
    try:
        return [
            root / n for n in sorted(os.listdir(root)) if os.path.lexists(root / n / SKILL_FILE)
        ]
    except OSError:
        return ()


def _first_of_each_name(sources: Sequence[PromptSource]) -> list[PromptSource]:
    first: dict[str, PromptSource] = {}
    return [source for source in sources if first.setdefault(source.name, source) is source]


def _is_same_skill(one: PromptSource, other: PromptSource) -> bool:
    if one.name != other.name:
        return False
    is_copy = one.file is not None and one.file == other.file
    return is_copy or resolve_path(one.path) == resolve_path(other.path)


def _is_restricted(source: PromptSource) -> bool:
    file = source.file
    return bool(file and (file.rules or file.paths or not file.for_model))
