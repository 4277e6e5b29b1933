"""The tools of one session, and the folders that they work in."""

import asyncio
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from soba.config.credentials import SERVICES, key_variables, saved_keys
from soba.config.loader import Config, StrPath, existing_folder
from soba.config.providers import env_value
from soba.core.errors import ConfigError, StorageError
from soba.core.events import Emit
from soba.core.hub_protocol import Access
from soba.core.messages import ToolMessage
from soba.core.protocols import ToolProtocol, taken_name
from soba.core.secrets import Secrets
from soba.engine.recall import RecallTool
from soba.policy.permissions import Permissions
from soba.policy.read_only_commands import is_read_only
from soba.sandbox.workspace import Workspace, credential_paths
from soba.session.session_log import SessionLog
from soba.session.skills import own_skill_folders
from soba.snapshots.tracker import ChangeTracker, Tracked
from soba.system.files import resolve_path
from soba.tools.files import file_tools
from soba.tools.plan import PlanTool
from soba.tools.search import SearchTool
from soba.tools.shell import BashTool

if TYPE_CHECKING:
    from soba.tools.mcp import McpServers


class Toolbox:
    def __init__(
        self,
        config: Config,
        secrets: Secrets,
        added: Sequence[StrPath],
        app_tools: Sequence[ToolProtocol],
        transcript: SessionLog,
        notify: Emit,
        access: Access | None = None,
    ) -> None:
        """With `access`, it is for a routed run, which gets nothing of the owner's."""
        if name := taken_name(tool.spec.name for tool in app_tools):
            raise ConfigError(f"The name `{name}` is taken by another tool. Rename it.")
        settings, home = config.settings, config.home
        folders = tuple(existing_folder(folder, "The added folder") for folder in added)
        if resolve_path(config.session_folder) == config.workspace:
            raise ConfigError(
                "`sessionDir` is closed to tools, so it cannot be the workspace. Name a subfolder."
            )
        own = [home.config, home.state, home.credentials_file, config.session_folder]
        # Under Landlock nothing can be created beside a hidden file, so one with no secret is not.
        own += (
            config.files
            if config.given_keys or settings.mcp_servers or access
            else config.files[:1]
        )
        self.skills = {} if access else own_skill_folders(home)
        self.workspace = Workspace(
            root=config.workspace,
            temp=_private_temp(),
            added=folders,
            hidden=tuple(dict.fromkeys([*credential_paths(), *map(resolve_path, own)])),
            locked=config.files,
            confined=access is not None,
            shown=tuple(f for f in self.skills.values() if not config.workspace.is_relative_to(f)),
        )
        self.permissions = Permissions(self.workspace, settings.permissions)
        results = (m for m in transcript.conversation.messages if isinstance(m, ToolMessage))
        earlier = filter(None, (result.effect for result in results))
        read, write, edit = file_tools(self.permissions, settings.limits, secrets, earlier)
        self.shell = BashTool(
            self.permissions, settings, key_variables=key_variables(config), secrets=secrets
        )
        search = SearchTool(self.permissions, settings.limits)
        self.tracker = tracker = ChangeTracker(
            config, self.workspace, notify, lambda: self.shell.has_background
        )
        self._editors = [Tracked(tool, tracker, reports_changes=True) for tool in (write, edit)]
        shell = Tracked(self.shell, tracker, self._may_change)
        self._all: list[ToolProtocol] = [
            read,
            *self._editors,
            search,
            shell,
            PlanTool(),
            *app_tools,
        ]
        if access == "none":
            self._all = [*app_tools]
        if not access and (key := env_value(SERVICES["tavily"]) or saved_keys(home).get("tavily")):
            from soba.tools.web_search import WebSearchTool

            self._all.append(WebSearchTool(key))
        self.mcp: McpServers | None = None
        if settings.mcp_servers:
            from soba.tools import mcp

            self.mcp = mcp.McpServers(config, self.permissions, secrets, notify)
        self._app_tools = app_tools
        self._transcript = transcript
        self._recall = RecallTool(transcript.archive)

    def offered(self) -> list[ToolProtocol]:
        withheld = self._editors if self.permissions.mode == "read-only" else []
        tools = [tool for tool in self._all if tool not in withheld]
        if self.mcp:
            tools += [t if t.read_only else Tracked(t, self.tracker) for t in self.mcp.tools()]
        return [*tools, self._recall] if self._transcript.compacted else tools

    def lent(self) -> list[ToolProtocol]:
        """For an agent runtime, which has the rest of its own."""
        served = self.mcp.tools() if self.mcp else ()
        return [*self._app_tools, *served, *[self._recall] * self._transcript.compacted]

    def _may_change(self, arguments: dict[str, Any]) -> bool:
        command = str(arguments.get("command", ""))
        return self.permissions.mode != "read-only" and not is_read_only(command)

    async def aclose(self) -> None:
        try:
            await asyncio.gather(*(part.aclose() for part in (self.shell, self.mcp) if part))
        finally:
            shutil.rmtree(self.workspace.temp, ignore_errors=True)


def _private_temp() -> Path:
    try:
        return resolve_path(tempfile.mkdtemp(prefix="soba-"))
    except OSError as error:
        raise StorageError(f"Cannot create a temp folder: {error.strerror}.") from error
