"""A session's instruction files, as parts of its system prompt and as notes that follow later."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from soba.config.loader import Config
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.messages import AssistantMessage, Message, UserMessage
from soba.core.protocols import ToolResult
from soba.core.setup_files import SetupFile
from soba.core.text import replace_surrogates
from soba.engine.environment_notes import instructions_note
from soba.engine.system_prompt import (
    app_section,
    later_files_section,
    project_section,
    user_section,
)
from soba.sandbox.workspace import Workspace
from soba.session.markdown_files import project_folders, read_text
from soba.session.options import SessionOptions
from soba.session.session_log import SessionLog
from soba.session.skills import Skills
from soba.store.log_entries import TouchedPaths
from soba.system.files import resolve_path

if TYPE_CHECKING:
    from soba.session.loaded_instructions import FittedFile, LoadedInstructions

MAX_BYTES = 32 << 10
_SKILLS_HEADING = "Skills. When a task fits one, first read its file, and follow that as guidance:"
# A folder with none of these has no instructions.
_ENTRY_NAMES = ("AGENTS.md", "CLAUDE.md", "AGENTS.override.md", "CLAUDE.local.md", ".claude")


def room_for(window: int) -> int:
    """The bytes of instructions that suit a window of this many tokens."""
    # A byte for every two tokens is about a seventh of the window.
    return min(MAX_BYTES, window // 2)


def list_instruction_files(
    config: Config, workspace: Workspace, window: int = 4 * MAX_BYTES
) -> list[SetupFile]:
    """The instruction files that a new session would find, by default with a large window."""
    loaded = _nothing_loaded(workspace, window)
    loaded.read_initial(_users_file(config, workspace), room_for(window))
    return loaded.files()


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
        options: SessionOptions,
    ) -> None:
        self._config = config
        self._workspace = workspace
        self._skills = skills
        self._log = log
        self._notify = notify
        self._app_section = app_section(options.instructions)
        self._has_files = options.has_files
        """Without file tools, the model gets nothing that was written for work on files."""
        self._window = 0
        self._user_skills = self._project_skills = ""
        self._loaded: LoadedInstructions | None = None
        """None until there is a file to read or a tool call to follow."""
        self._warned: set[str] = set()
        self._touches_told_to_agent = len(log.touched.paths)

    def fit(self, window: int) -> bool:
        """Load as much as suits a window of this many tokens. Return whether files were read."""
        if self._window and room_for(window) == room_for(self._window):
            return False
        self._window, self._loaded = window, None
        if not self._has_files:
            return True
        users_file = _users_file(self._config, self._workspace)
        folders = project_folders(self._workspace)
        entries = (f"{at}/{name}" for at in folders for name in _ENTRY_NAMES)
        if users_file or any(map(os.path.lexists, entries)):
            self._loaded = _nothing_loaded(self._workspace, window)
            self._loaded.read_initial(users_file, room_for(window))
        self._touch(self._log.touched.paths)
        self._user_skills, self._project_skills = (
            "\n".join([_SKILLS_HEADING, *map(str, skills)]) if skills else ""
            for skills in self._skills.for_prompt(room_for(window))
        )
        return True

    def reload(self) -> None:
        """Have `fit` read the files again, for the paths that a rewound log has touched."""
        self._window, self._touches_told_to_agent = 0, len(self._log.touched.paths)

    def sections(self) -> dict[str, str]:
        """The parts of the system prompt of Soba's loop, by their names in `SECTION_TITLES`."""
        loaded = self._loaded
        skills = [("skills", self._project_skills)] if self._project_skills else []
        return {
            "skills": self._user_skills,
            "project": project_section([*skills, *_texts(loaded.project if loaded else ())]),
            "user": self._user_section(),
            "app": self._app_section,
        }

    def files(self) -> list[SetupFile]:
        """Every instruction file that was found. A subfolder's is found when a tool touches it."""
        return self._loaded.files() if self._loaded else []

    def note(self, messages: Sequence[Message]) -> UserMessage | None:
        """A note with the files that calls have brought into force, and that `messages` lack.

        Call it before each request of Soba's loop, as it looks only at the latest turn's calls.
        """
        replies = (m for m in reversed(messages) if isinstance(m, AssistantMessage))
        if (reply := next(replies, None)) and reply.calls:
            from soba.session.touched_paths import paths_of_last_turn

            self._touch(paths_of_last_turn(messages, self._workspace))
        if not (paths := self._log.touched.paths):
            return None
        return instructions_note(self._later_texts(paths), messages)

    def note_for_agent(self, name: str, arguments: dict[str, Any], result: ToolResult) -> str:
        """The instructions that an agent runtime's call has brought into force, if any."""
        from soba.session.touched_paths import paths_of_call

        self._touch(paths_of_call(name, arguments, result.effect, self._workspace))
        return self._tell_agent(self._touches_told_to_agent)

    def note_after_compaction(self) -> str:
        """The notes again that an agent's own compaction may have dropped."""
        return self._tell_agent(self._log.touched.before_thread)

    def for_agent(self, runtime_id: str = "") -> str:
        """The part that is added to an agent runtime's own prompt.

        A new thread gets all that is in force. One that is resumed gets what it started with,
        since its history has the notes on the rest.
        """
        touched = self._log.touched
        if not self._log.conversation.thread:
            self._touches_told_to_agent = len(touched.paths)
            self._log.keep_touched(touched := TouchedPaths(touched.paths, len(touched.paths)))
        later = later_files_section(self._later_texts(touched.paths[: touched.before_thread]))
        known = _codex_instructions() if runtime_id == "codex" and self._loaded else ""
        parts = (
            self.sections()["project"],
            later,
            self._user_section(without=known),
            self._app_section,
        )
        return replace_surrogates("\n\n".join(filter(None, parts)))

    def _tell_agent(self, first_touch: int) -> str:
        paths = self._log.touched.paths
        self._touches_told_to_agent = len(paths)
        return replace_surrogates(later_files_section(self._later_texts(paths[first_touch:])))

    def _user_section(self, without: str = "") -> str:
        files = _texts(self._loaded.users if self._loaded else ())
        if without:
            rest = ((name, f"\n{text}\n".replace(f"\n{without}\n", "\n")) for name, text in files)
            files = [(name, text) for name, text in rest if text.strip()]
        return user_section(self._config.settings.extra_instructions, files)

    def _touch(self, paths: Sequence[str]) -> None:
        if paths and self._has_files and not self._loaded:
            self._loaded = _nothing_loaded(self._workspace, self._window)
        if not (loaded := self._loaded):
            return
        loaded.touch(paths)
        touched = self._log.touched
        if new := [path for path in loaded.later if path not in touched.paths]:
            self._log.keep_touched(TouchedPaths((*touched.paths, *new), touched.before_thread))
        for warning in loaded.take_warnings():
            if warning not in self._warned:
                self._warned.add(warning)
                self._notify(Notice(code="instructions", message=warning, level="warning"))

    def _later_texts(self, paths: Iterable[str]) -> list[tuple[str, str]]:
        later = self._loaded.later if self._loaded else {}
        return _texts(fitted for path in paths for fitted in later.get(path, ()))


def _users_file(config: Config, workspace: Workspace) -> Path | None:
    path = config.home.instructions_file
    return path if not workspace.confined and os.path.lexists(path) else None


def _nothing_loaded(workspace: Workspace, window: int) -> "LoadedInstructions":
    from soba.session.loaded_instructions import LoadedInstructions

    # Notes come back after each compaction, so in a small window they get less than the prompt.
    return LoadedInstructions(workspace, later_room=room_for(window // 2))


def _texts(files: Iterable["FittedFile"]) -> list[tuple[str, str]]:
    """The name and text of each file that says something. One with no room has no text."""
    return [(fitted.file.name, fitted.text) for fitted in files if fitted.file.text]


def _codex_instructions() -> str:
    """The user's instructions that Codex reads by itself, of which Soba's may have a copy."""
    home = os.environ.get("CODEX_HOME") or "~/.codex"
    for name in ("AGENTS.override.md", "AGENTS.md"):
        with suppress(ToolError):
            if text := read_text(resolve_path(f"{home}/{name}"), MAX_BYTES)[0].strip():
                return text
    return ""
