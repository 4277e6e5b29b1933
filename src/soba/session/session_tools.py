"""The tools of one session, and the folders that they work in."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from soba.config.credentials import SERVICES, key_variables, saved_keys
from soba.config.loader import Config, StrPath, require_folder
from soba.config.providers import env_value
from soba.core.builtin_tools import ToolSelection
from soba.core.errors import ConfigError, StorageError
from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message
from soba.core.models import EditToolName, is_small_window
from soba.core.offers import Access
from soba.core.protocols import ToolProtocol, find_conflicting_tool_name
from soba.core.questions import ASK_USER, AskUser
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.sandbox.guarded_paths import guarded_workspace, remove_leftover_placeholders
from soba.sandbox.placeholders import remove_unused_placeholders
from soba.session.skills import user_skill_folders, with_repository_skills
from soba.snapshots.git_index import GitIndexReader
from soba.snapshots.tracker import ChangeTracker
from soba.system.files import resolve_path
from soba.tools.built_in import BuiltInTool, OfferedTool
from soba.tools.diagnostics import Diagnostics
from soba.tools.files.edit import EditTool
from soba.tools.files.read import ReadTool
from soba.tools.files.seen import SeenFiles
from soba.tools.files.write import WriteTool
from soba.tools.files.writer import FileWriter
from soba.tools.jobs import JobsTool
from soba.tools.plan import PlanTool
from soba.tools.search import SearchTool
from soba.tools.shell import BashTool
from soba.tools.web_fetch import WebFetchTool

if TYPE_CHECKING:
    from soba.tools.ask_user import AskUserTool
    from soba.tools.mcp import McpServers


class SessionTools:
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
        self.selection = selection = ToolSelection(builtin_tools)
        # An app's tool replaces a built-in of its name, so that a new built-in breaks no program.
        replaced = {tool.spec.name for tool in app_tools}

        def is_offered(name: str) -> bool:
            return name in selection and name not in replaced

        has_shell = is_offered("bash")
        self.permissions = Permissions(self.workspace, settings, has_shell=has_shell, home=home)
        self.shell = BashTool(
            self.permissions,
            settings,
            key_variables=key_variables(config),
            secrets=secrets,
            notify=notify,
        )
        self.jobs = self.shell.jobs
        self.jobs.has_tool = is_offered("jobs")
        self._diagnostics = Diagnostics(self.permissions, settings, self.shell, notify)
        self.seen = seen = SeenFiles(self.workspace, history)
        self._writer = FileWriter(self.permissions, seen, self._diagnostics)
        self._secrets = secrets
        self._history = history
        read = ReadTool(self.permissions, settings.limits, seen)
        write, edit = WriteTool(self._writer, secrets), EditTool(self._writer, secrets)
        search = SearchTool(
            self.permissions, settings.limits, GitIndexReader(self.workspace.root).filter_tracked
        )
        self.tracker = ChangeTracker(
            config, self.workspace, notify, lambda: self.shell.has_background
        )
        self.offers_editing = False
        """Whether the latest list of tools had the editing ones."""
        self._offered: dict[tuple[bool, EditToolName, bool, bool], list[ToolProtocol]] = {}
        built_in: list[BuiltInTool] = []
        if access != "none":
            built_in += [read, write, edit, search, self.shell, PlanTool()]
        if access != "none" and has_shell:
            restore = self.shell.restore_protected_paths
            jobs = JobsTool(self.jobs, self.permissions, settings, restore)
            built_in.insert(built_in.index(self.shell) + 1, jobs)
        if not access:
            built_in.append(WebFetchTool(self.permissions, settings.limits, secrets))
        if not access and (key := env_value(SERVICES["tavily"]) or saved_keys(home).get("tavily")):
            from soba.tools.web_search import WebSearchTool

            built_in.append(WebSearchTool(key, self.permissions))
        self._may_ask = is_offered(ASK_USER)
        self.ask_user: AskUserTool | None = None
        if ask_user and not access and self._may_ask:
            from soba.tools import ask_user as questions

            self.ask_user = questions.AskUserTool(ask_user, secrets)
        self.prompt_has_ask_user: Callable[[], bool | None] = lambda: None
        """Whether the requests so far have listed `ask_user`, or None if the list may change."""
        self._built_in = [tool for tool in built_in if is_offered(tool.spec.name)]
        self._app_tools = app_tools
        self.mcp: McpServers | None = None
        if settings.mcp_servers:
            from soba.tools import mcp

            self.mcp = mcp.McpServers(config, self.permissions, self.shell, secrets, notify)

    def loop_tools(self, window: int, edit_tool: EditToolName) -> list[ToolProtocol]:
        """The tools of Soba's own loop, for a model with this window and this editing tool.

        Read-only mode has no editing tools and no `web_fetch`. Once offered they stay, and the
        policy denies their calls, as a changed list would discard the provider's cache. Likewise,
        a resumed session has `ask_user` if it had it before, whoever is there now.
        """
        self.offers_editing = self.permissions.chosen_level.can_write or (
            self.offers_editing and any(isinstance(m, AssistantMessage) for m in self._history)
        )
        if (can_ask := self.prompt_has_ask_user()) is None:
            can_ask = bool(self.ask_user)
        key = is_small_window(window), edit_tool, self.offers_editing, can_ask
        if key not in self._offered:  # it is asked for several times a turn
            self._offered[key] = self._offer(*key)
        return [*self._offered[key], *self._app_tools, *(self.mcp.loop_tools() if self.mcp else ())]

    def _offer(
        self, short: bool, edit_tool: EditToolName, can_edit: bool, can_ask: bool
    ) -> list[ToolProtocol]:
        offered: list[ToolProtocol] = []
        for tool in self._built_in:
            if isinstance(tool, WriteTool | EditTool | WebFetchTool) and not can_edit:
                continue
            if isinstance(tool, EditTool) and edit_tool == "apply_patch":
                from soba.tools.files.apply_patch import ApplyPatchTool

                if any(app_tool.spec.name == edit_tool for app_tool in self._app_tools):
                    continue
                tool = ApplyPatchTool(self._writer, self._secrets)
            offered.append(OfferedTool(tool, short=short))
        if can_ask and self._may_ask:
            from soba.tools.ask_user import AskUserTool

            asking = self.ask_user or AskUserTool(None, self._secrets)
            offered.append(OfferedTool(asking, short=short))
        return offered

    def added_tools(self, runtime_id: str = "") -> list[ToolProtocol]:
        """`ask_user`, the app's tools and every one of the MCP servers', for an agent runtime.

        Codex reads and searches through its shell, so without that it gets Soba's tools for both.
        """
        own: list[BuiltInTool] = [self.ask_user] if self.ask_user else []
        if runtime_id == "codex" and "bash" not in self.selection:
            own += [tool for tool in self._built_in if isinstance(tool, ReadTool | SearchTool)]
        offered = [OfferedTool(tool, short=False) for tool in own]
        return [*offered, *self._app_tools, *(self.mcp.tools() if self.mcp else ())]

    async def aclose(self) -> None:
        """Stop the shell's commands and the MCP servers, and delete what the sandbox needed."""
        try:
            await asyncio.gather(
                *(part.aclose() for part in (self.shell, self._diagnostics, self.mcp) if part)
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
