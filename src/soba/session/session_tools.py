"""The tools of one session, and the folders that they work in."""

import asyncio
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from soba.config.loader import Config, StrPath, require_folder
from soba.core.builtin_tools import ToolSelection
from soba.core.errors import ConfigError, StorageError
from soba.core.events import Emit
from soba.core.messages import Message
from soba.core.offers import Access
from soba.core.protocols import ToolProtocol, find_conflicting_tool_name
from soba.core.questions import AskUser
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.sandbox.guarded_paths import guarded_workspace, remove_leftover_placeholders
from soba.sandbox.placeholders import remove_unused_placeholders
from soba.session.conversation_tools import ConversationTools, create_shell
from soba.session.skills import user_skill_folders, with_repository_skills
from soba.snapshots.tracker import ChangeTracker
from soba.system.files import resolve_path
from soba.tools.diagnostics import Diagnostics


class SessionTools(ConversationTools):
    """A session's workspace, permissions and change tracker, and the tools that use them."""

    def __init__(
        self,
        config: Config,
        secrets: Secrets,
        added: Sequence[StrPath],
        app_tools: Sequence[ToolProtocol],
        history: Sequence[Message],
        notify: Emit,
        access: Access | None = None,
        ask_user: AskUser | None = None,
        builtin_tools: Sequence[str] | None = None,
    ) -> None:
        """`access` is given for a run from a hub, which is confined to the workspace."""
        if name := find_conflicting_tool_name(tool.spec.name for tool in app_tools):
            raise ConfigError(f"The name `{name}` is taken by another tool. Rename it.")
        settings, home = config.settings, config.home
        folders = tuple(require_folder(folder, "The added folder") for folder in added)
        if resolve_path(config.session_folder) == config.workspace:
            raise ConfigError(
                "`sessionDir` is closed to tools, so it cannot be the workspace. Name a subfolder."
            )
        self.skill_folders = {} if access else user_skill_folders(home)
        workspace = guarded_workspace(
            config,
            _create_temp_folder(),
            folders,
            self.skill_folders.values(),
            confined=access is not None,
        )
        self.workspace = with_repository_skills(workspace)
        selection = ToolSelection(builtin_tools)
        has_shell = "bash" in selection and all(tool.spec.name != "bash" for tool in app_tools)
        permissions = Permissions(self.workspace, settings, has_shell=has_shell, home=home)
        shell = create_shell(config, permissions, secrets, notify)
        self.diagnostics = Diagnostics(permissions, settings, shell, notify)
        super().__init__(
            config,
            secrets,
            permissions=permissions,
            shell=shell,
            diagnostics=self.diagnostics,
            selection=selection,
            app_tools=app_tools,
            history=history,
            access=access,
            ask_user=ask_user,
        )
        self.jobs = shell.jobs
        self.jobs.has_tool = self.is_offered("jobs")
        self.tracker = ChangeTracker(config, self.workspace, notify, lambda: shell.has_background)
        if settings.mcp_servers:
            from soba.tools import mcp

            self.mcp = mcp.McpServers(config, self.permissions, self.shell, secrets, notify)

    async def aclose(self) -> None:
        """Stop the shell's commands and the MCP servers, and delete what the sandbox needed."""
        try:
            await asyncio.gather(
                *(part.aclose() for part in (self.shell, self.diagnostics, self.mcp) if part)
            )
        finally:
            shutil.rmtree(self.workspace.temp, ignore_errors=True)
            remove_leftover_placeholders(self.workspace)
            remove_unused_placeholders(f"{folder}/.soba" for folder in self.workspace.folders)


def _create_temp_folder() -> Path:
    try:
        return resolve_path(tempfile.mkdtemp(prefix="soba-"))
    except OSError as error:
        raise StorageError(f"Cannot create a temp folder: {error.strerror}.") from error
