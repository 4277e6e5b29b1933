"""Opening another folder to the tools of a session that is under way."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from soba.config.loader import Config, StrPath, require_folder
from soba.config.runtime_registry import runtime_entries
from soba.core.errors import ConfigError, SessionError, ToolError
from soba.core.messages import UserMessage
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.engine.environment_facts import quote_path
from soba.engine.runner import Runner
from soba.sandbox.guarded_paths import guarded_workspace
from soba.sandbox.installation_protection import freeze_imports
from soba.sandbox.profile import profile_for
from soba.sandbox.ripgrep import ripgrep
from soba.sandbox.workspace import Workspace
from soba.session.session_log import SessionLog
from soba.session.session_tools import SessionTools
from soba.session.skills import with_repository_skills
from soba.system.programs import trusted_program

if TYPE_CHECKING:
    from soba.session.runtime_selector import RuntimeSelector

_UNSANDBOXED_PROGRAMS = ("bash", "git", "bwrap")
"""A session chooses each once, from outside its writable folders."""


class FolderControls:
    """The part of `LocalSession` for added folders."""

    config: Config
    secrets: Secrets
    _log: SessionLog
    _runner: Runner
    _selector: "RuntimeSelector"
    _session_tools: SessionTools

    @property
    def added_folders(self) -> tuple[Path, ...]:
        """The folders that tools may read and write besides the workspace."""
        return self._session_tools.workspace.added

    def add_folder(self, path: StrPath) -> Path:
        """Open a folder to tools from their next call on, and return its resolved path.

        A folder that is open already is not added again. Nothing is saved with the session. Raises
        ConfigError if it cannot be opened, and SessionError during a run of an agent runtime.
        """
        tools = self._session_tools
        workspace, folder = tools.workspace, require_folder(path, "The added folder")
        if workspace.confined:
            raise ConfigError("A run from a hub is confined to its folder.")
        if any(map(folder.is_relative_to, workspace.folders)) and not workspace.is_hidden(folder):
            return folder
        runtime = self._selector.runtime.id
        is_agent = runtime in runtime_entries(self.config.settings)
        if is_agent and self._runner.current:
            raise SessionError(
                f"{runtime} takes its folders as a run starts. Add it after this one."
            )
        added, skills = (*workspace.added, folder), tools.skill_folders.values()
        wider = with_repository_skills(
            guarded_workspace(
                self.config, workspace.temp, added, skills, confined=False, keep_temp=True
            )
        )
        _require_safe(workspace, wider, folder)
        freeze_imports(wider.folders)
        with suppress(ToolError):  # a search reports it
            ripgrep(wider.folders)
        workspace.adopt(wider)
        tools.permissions.folders_changed()
        # Soba's loop notes the change itself, and an agent's new thread starts with the folder.
        if is_agent and self._log.conversation.messages:
            name = quote_path(replace_surrogates(self.secrets.scrub(str(folder))))
            note = UserMessage(f"[Soba: Also open to you: {name}]", author="soba")
            self._log.conversation.add(note)
        return folder


def _require_safe(workspace: Workspace, wider: Workspace, folder: Path) -> None:
    """Raise ConfigError if `folder` would stay closed, or holds a program that Soba relies on."""
    if wider.is_hidden(folder):
        raise ConfigError(f"{folder} may hold credentials, so it stays closed to tools.")
    exposed = [
        name
        for name in _UNSANDBOXED_PROGRAMS
        if trusted_program(name, workspace.folders) != trusted_program(name, wider.folders)
    ]
    if profile_for(wider).exposes_python() and not profile_for(workspace).exposes_python():
        exposed.append("Python")
    if exposed:
        raise ConfigError(
            f"{folder} holds the {exposed[0]} that this session runs outside the sandbox. "
            "To open it, start Soba with --add-dir."
        )
