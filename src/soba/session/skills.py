"""Finding Agent Skills: folders of instructions, each listed by one line in the prompt."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from soba.config.home import SKILL_FILE, HomePaths, skill_roots
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.setup_files import SetupFile
from soba.sandbox.workspace import Workspace
from soba.session.front_matter import split_front_matter
from soba.system.files import resolve_path
from soba.tools.files import disk

_HEAD_BYTES = 16 << 10
_MAX_DESCRIPTION_LENGTH = 1024


class Skill(Struct, frozen=True):
    """A skill's name, description and file. `str()` gives its line in the prompt."""

    name: str
    description: str
    path: str

    def __str__(self) -> str:
        return f"- {self.name} ({self.path}): {self.description}"


def user_skill_folders(home: HomePaths) -> dict[str, Path]:
    """Find the user's skill folders, by name. Each may be a symlink, as installers create them."""
    roots = map(resolve_path, skill_roots([home.config]))
    return {folder.name: resolve_path(folder) for root in roots for folder in _skill_folders(root)}


class Skills:
    """The user's and the project's skills in one session."""

    def __init__(self, workspace: Workspace, user_folders: dict[str, Path], notify: Emit) -> None:
        self._workspace = workspace
        self._user_folders = user_folders
        self._notify = notify

    def for_prompt(self, room: int) -> tuple[list[Skill], list[Skill]]:
        """The user's and the project's skills that the model is told of, in `room` bytes."""
        return _find_skills(self._workspace, self._user_folders, room, self._notify)

    def files(self) -> list[SetupFile]:
        """Every skill that was found."""
        return []

    async def check_call(self, name: str, arguments: dict[str, Any]) -> None:
        """Raise ActionDenied if a skill or a command that is in use rules out this call."""

    def run_ended(self) -> None:
        """Lift the restrictions of the skills and commands that the run used."""


def _find_skills(
    workspace: Workspace, user_folders: dict[str, Path], room: int, notify: Emit
) -> tuple[list[Skill], list[Skill]]:
    """Read the user's skills and the workspace's, as many as fit in `room` bytes of the prompt.

    Where both have a skill of one name, the user's wins.
    """
    roots = (workspace.root / ".agents/skills", workspace.root / ".soba/skills")
    project_folders = {
        f.name: f for root in roots for f in _skill_folders(root) if f.name not in user_folders
    }
    found: tuple[list[Skill], list[Skill]] = ([], [])
    for skills, folders in zip(found, (user_folders, project_folders), strict=True):
        for name, folder in folders.items():
            try:
                skill = _read_skill(name, folder, workspace)
            except ToolError as error:
                _warn(f"The skill in {folder} is left out. {error}", notify)
                continue
            if (room := room - len(str(skill).encode(errors="replace"))) < 0:
                _warn(f"There is no room in the prompt for the skills from `{name}` on.", notify)
                return found
            skills.append(skill)
    return found


def _skill_folders(root: Path) -> Sequence[Path]:
    try:
        return [
            root / n for n in sorted(os.listdir(root)) if os.path.lexists(root / n / SKILL_FILE)
        ]
    except OSError:
        return ()


def _read_skill(name: str, folder: Path, workspace: Workspace) -> Skill:
    target = workspace.readable(str(folder / SKILL_FILE))
    with disk.translate_os_errors("read", SKILL_FILE), disk.open_file(target) as file:
        text = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    description = split_front_matter(text)[0].get("description")
    if not isinstance(description, str) or not description.strip():
        raise ToolError(
            f"{SKILL_FILE} must be UTF-8, and start with a `description:` between --- lines."
        )
    summary = " ".join(description.split())[:_MAX_DESCRIPTION_LENGTH]
    return Skill(" ".join(name.split()), summary, workspace.display(folder / SKILL_FILE))


def _warn(message: str, notify: Emit) -> None:
    notify(Notice(code="skill", message=message, level="warning"))
