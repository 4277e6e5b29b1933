"""The tools that one conversation's model is offered: a session's, or a sub-agent's."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from soba.config.credentials import SERVICES, key_variables, saved_keys
from soba.config.loader import Config
from soba.config.providers import env_value
from soba.core.builtin_tools import ToolSelection
from soba.core.events import Emit
from soba.core.messages import AssistantMessage, Message
from soba.core.models import EditToolName, is_small_window
from soba.core.offers import Access
from soba.core.protocols import ToolProtocol
from soba.core.questions import ASK_USER, AskUser
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.snapshots.git_index import GitIndexReader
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


def create_shell(
    config: Config, permissions: Permissions, secrets: Secrets, notify: Emit
) -> BashTool:
    """Build a `bash` tool with a sandbox and jobs of its own. Its owner must close it."""
    keys = key_variables(config)
    return BashTool(
        permissions, config.settings, key_variables=keys, secrets=secrets, notify=notify
    )


class ConversationTools:
    """Builds and lists a conversation's tools. It knows which files that conversation has seen."""

    def __init__(
        self,
        config: Config,
        secrets: Secrets,
        *,
        permissions: Permissions,
        shell: BashTool,
        diagnostics: Diagnostics,
        selection: ToolSelection,
        app_tools: Sequence[ToolProtocol],
        history: Sequence[Message],
        access: Access | None,
        ask_user: AskUser | None,
    ) -> None:
        """`access` is given for a run from a hub."""
        settings, workspace = config.settings, permissions.workspace
        self.permissions = permissions
        self.shell = shell
        self.selection = selection
        self.app_tools = app_tools
        self.task: ToolProtocol | None = None
        self.task_is_wanted = selection.is_narrowed
        """Whether the user has asked for `task`, so that even a small model is offered it."""
        self.mcp: McpServers | None = None
        self.allows_mcp_tool: Callable[[ToolProtocol], bool] | None = None
        self.seen = seen = SeenFiles(workspace, history)
        self._writer = FileWriter(permissions, seen, diagnostics)
        self._secrets = secrets
        self._history = history
        read = ReadTool(permissions, settings.limits, seen)
        write, edit = WriteTool(self._writer, secrets), EditTool(self._writer, secrets)
        search = SearchTool(
            permissions, settings.limits, GitIndexReader(workspace.root).filter_tracked
        )
        self.offers_editing = False
        """Whether the latest list of tools had the editing ones."""
        self.offers_web_fetch = False
        """Whether `web_fetch` is listed even without them."""
        self._offered: dict[tuple[bool, EditToolName, bool, bool], list[ToolProtocol]] = {}
        built_in: list[BuiltInTool] = []
        if access != "none":
            built_in += [read, write, edit, search, shell, PlanTool()]
        if access != "none" and self.is_offered("bash"):
            jobs = JobsTool(shell.jobs, permissions, settings, shell.restore_protected_paths)
            built_in.insert(built_in.index(shell) + 1, jobs)
        if not access:
            built_in.append(WebFetchTool(permissions, settings.limits, secrets))
            if key := env_value(SERVICES["tavily"]) or saved_keys(config.home).get("tavily"):
                from soba.tools.web_search import WebSearchTool

                built_in.append(WebSearchTool(key, permissions))
        self._may_ask = self.is_offered(ASK_USER)
        self.ask_user: AskUserTool | None = None
        if ask_user and not access and self._may_ask:
            from soba.tools import ask_user as questions

            self.ask_user = questions.AskUserTool(ask_user, secrets)
        self.prompt_has_ask_user: Callable[[], bool | None] = lambda: None
        """Whether the requests so far have listed `ask_user`, or None if the list may change."""
        self._built_in = [tool for tool in built_in if self.is_offered(tool.spec.name)]

    def is_offered(self, name: str) -> bool:
        """Whether a built-in tool is selected, and no app's tool has replaced it.

        An app's tool wins, so that a new built-in breaks no program.
        """
        return name in self.selection and all(tool.spec.name != name for tool in self.app_tools)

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
        servers = self.mcp.loop_tools(self.allows_mcp_tool) if self.mcp else ()
        return [*self._offered[key], *self._task_tools(key[0]), *self.app_tools, *servers]

    def _task_tools(self, short: bool) -> list[ToolProtocol]:
        return [self.task] if self.task and (self.task_is_wanted or not short) else []

    def _offer(
        self, short: bool, edit_tool: EditToolName, can_edit: bool, can_ask: bool
    ) -> list[ToolProtocol]:
        offered: list[ToolProtocol] = []
        for tool in self._built_in:
            if isinstance(tool, WriteTool | EditTool) and not can_edit:
                continue
            if isinstance(tool, WebFetchTool) and not (can_edit or self.offers_web_fetch):
                continue
            if isinstance(tool, EditTool) and edit_tool == "apply_patch":
                from soba.tools.files.apply_patch import ApplyPatchTool

                if any(app_tool.spec.name == edit_tool for app_tool in self.app_tools):
                    continue
                tool = ApplyPatchTool(self._writer, self._secrets)
            offered.append(OfferedTool(tool, short=short))
        if can_ask and self._may_ask:
            from soba.tools.ask_user import AskUserTool

            asking = self.ask_user or AskUserTool(None, self._secrets)
            offered.append(OfferedTool(asking, short=short))
        return offered

    def added_tools(self, runtime_id: str = "") -> list[ToolProtocol]:
        """`ask_user`, `task`, the app's tools and all of the MCP servers', for an agent runtime.

        Codex reads and searches through its shell, so without that it gets Soba's tools for both.
        """
        own: list[BuiltInTool] = [self.ask_user] if self.ask_user else []
        if runtime_id == "codex" and "bash" not in self.selection:
            own += [tool for tool in self._built_in if isinstance(tool, ReadTool | SearchTool)]
        offered = [OfferedTool(tool, short=False) for tool in own]
        servers = filter(self.allows_mcp_tool, self.mcp.tools()) if self.mcp else ()
        return [*offered, *self._task_tools(False), *self.app_tools, *servers]
