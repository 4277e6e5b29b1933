"""Agent Skills: folders of instructions, of which the prompt holds only a line each."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from soba.config.home import HomePaths
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.sandbox.workspace import Workspace
from soba.system.files import resolve_path
from soba.tools.files import disk

_FILE = "SKILL.md"
_HEAD_BYTES = 16 << 10
_LONGEST_DESCRIPTION = 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)


class Skill(Struct, frozen=True):
    name: str
    description: str
    path: str

    def __str__(self) -> str:
        return f"- {self.name} ({self.path}): {self.description}"


def own_skill_folders(home: HomePaths) -> dict[str, Path]:
    """The user's skills by name. Each may be a link, as installers make them."""
    roots = (resolve_path("~/.agents/skills"), home.config / "skills")
    return {folder.name: resolve_path(folder) for root in roots for folder in _folders(root)}


def find_skills(
    workspace: Workspace, own: dict[str, Path], room: int, notify: Emit
) -> tuple[list[Skill], list[Skill]]:
    """The user's skills and the workspace's, in `room` bytes. The user's keep their names."""
    roots = (workspace.root / ".agents/skills", workspace.root / ".soba/skills")
    local = {f.name: f for root in roots for f in _folders(root) if f.name not in own}
    found: tuple[list[Skill], list[Skill]] = ([], [])
    for skills, folders in zip(found, (own, local), strict=True):
        for name, folder in folders.items():
            try:
                skill = _read(name, folder, workspace)
            except ToolError as error:
                _warn(f"The skill in {folder} is left out. {error}", notify)
                continue
            if (room := room - len(str(skill).encode(errors="replace"))) < 0:
                _warn(f"There is no room in the prompt for the skills from `{name}` on.", notify)
                return found
            skills.append(skill)
    return found


def _folders(root: Path) -> Sequence[Path]:
    try:
        return [root / n for n in sorted(os.listdir(root)) if os.path.lexists(root / n / _FILE)]
    except OSError:
        return ()


def _read(name: str, folder: Path, workspace: Workspace) -> Skill:
    import yaml

    target = workspace.readable(str(folder / _FILE))
    with disk.translate_os_errors("read", _FILE), disk.open_file(target) as file:
        text = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    front = found[1] if (found := _FRONT_MATTER.match(text)) else ""
    try:
        fields = yaml.load(front, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        # People write a colon in a description with no quotes, and other agents accept it.
        fields = dict(re.findall(r"^(\w+):[ \t]*(.+)$", front, re.MULTILINE))
    description = fields.get("description") if isinstance(fields, dict) else None
    if not isinstance(description, str) or not description.strip():
        raise ToolError(
            f"{_FILE} must be UTF-8, and start with a `description:` between --- lines."
        )
    summary = " ".join(description.split())[:_LONGEST_DESCRIPTION]
    return Skill(" ".join(name.split()), summary, workspace.display(folder / _FILE))


def _warn(message: str, notify: Emit) -> None:
    notify(Notice(code="skill", message=message, level="warning"))
