"""The project's instruction files, and the parts of the system prompt that hold them."""

import os
from typing import Any

from msgspec.structs import replace

from soba.config.loader import Config
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.protocols import ToolResult
from soba.core.setup_files import SetupFile
from soba.core.text import replace_surrogates
from soba.engine.system_prompt import project_section, user_section
from soba.sandbox.workspace import Workspace
from soba.session.session_log import SessionLog
from soba.session.skills import Skills
from soba.system.git import folders_up_to_root
from soba.tools.files import disk

MAX_BYTES = 32 << 10
_SKILLS_HEADING = "Skills. When a task fits one, first read its file, and follow that as guidance:"
_FILE_NAMES = ("AGENTS.md", "CLAUDE.md")


def room_for(window: int) -> int:
    """The bytes of instructions that suit a window of this many tokens."""
    # A byte for every two tokens is about a seventh of the window.
    return min(MAX_BYTES, window // 2)


class Instructions:
    """The project's and the user's instructions and skills, fitted to the model's window.

    The files are read again only if a new window changes the room for them. That keeps
    the prompt the same, so that the provider can cache it.
    """

    def __init__(
        self,
        config: Config,
        workspace: Workspace,
        skills: Skills,
        log: SessionLog,
        notify: Emit,
    ) -> None:
        self._workspace = workspace
        self._skills = skills
        self._log = log
        self._user_instructions = config.settings.extra_instructions
        self._notify = notify
        self._room: int | None = None
        self._user_skills = ""
        self._project: list[tuple[str, str]] = []

    def fit(self, window: int) -> bool:
        """Load as much as suits a window of this many tokens. Return whether files were read."""
        if (room := room_for(window)) == self._room:
            return False
        self._room, workspace = room, self._workspace
        self._project = _read_project_files(workspace, room, self._notify)
        user_skills, project_skills = self._skills.for_prompt(room)
        self._user_skills = (
            "\n".join([_SKILLS_HEADING, *map(str, user_skills)]) if user_skills else ""
        )
        if project_skills:
            self._project.insert(
                0, ("skills", "\n".join([_SKILLS_HEADING, *map(str, project_skills)]))
            )
        return True

    def sections(self) -> dict[str, str]:
        """The parts of the system prompt of Soba's loop, by their names in `SECTION_TITLES`."""
        return {
            "skills": self._user_skills,
            "project": project_section(self._project),
            "user": user_section(self._user_instructions),
        }

    def files(self) -> list[SetupFile]:
        """Every instruction file that was found."""
        return []

    def note_for_agent(self, name: str, arguments: dict[str, Any], result: ToolResult) -> str:
        """The instructions that an agent runtime's call has brought into force, if any."""
        return ""

    def for_agent(self) -> str:
        """The part that is added to an agent runtime's own prompt."""
        parts = project_section(self._project), user_section(self._user_instructions)
        return replace_surrogates("\n\n".join(filter(None, parts)))


def _read_project_files(workspace: Workspace, room: int, notify: Emit) -> list[tuple[str, str]]:
    """Read the instruction files, outermost first, as names and texts in `room` bytes in all."""
    folders = [workspace.root] if workspace.confined else folders_up_to_root(workspace.root)
    repository = replace(workspace, root=folders[-1])
    found: list[tuple[str, str]] = []
    # The nearest file matters most, so it is the last to be cut.
    for folder in folders:
        path = next((folder / name for name in _FILE_NAMES if os.path.lexists(folder / name)), None)
        if not path:
            continue
        name = os.path.relpath(path, workspace.root)
        try:
            with (
                disk.translate_os_errors("read", name),
                disk.open_file(repository.readable(str(path))) as f,
            ):
                data = f.read(room + 1)
        except ToolError as error:
            notify(_warning(f"The instructions in {name} are left out. {error}"))
            continue
        text = data[:room].decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        if "\0" in text:
            notify(_warning(f"The instructions in {name} are left out. Save the file as UTF-8."))
            continue
        if len(data) > room:
            notify(_warning(f"{name} is too long, so the model gets its first {room} bytes."))
            text += "\n[The rest is cut. Read the file for it.]"
        room -= min(room, len(data))
        if text.strip():
            found.insert(0, (name, text))
    return found


def _warning(message: str) -> Notice:
    return Notice(code="instructions", message=message, level="warning")
