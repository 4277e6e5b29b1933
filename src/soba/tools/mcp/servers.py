"""The MCP servers of one session."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct

from soba.config.loader import Config
from soba.core.errors import SobaError, ToolError
from soba.core.events import Emit, Notice
from soba.core.protocols import ToolProtocol
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.tools.mcp.prompts import McpPrompt
from soba.tools.mcp.server import McpServer
from soba.tools.mcp.server_config import resolve_address, resolve_command
from soba.tools.mcp.tools import McpTool, McpToolNames
from soba.tools.shell import BashTool

_MAX_DIRECT_TOOLS = 30


class McpServerStatus(Struct, frozen=True):
    """The status of one MCP server, and the names of the tools that it offers."""

    name: str
    problem: str
    """Why the server is unavailable, or "" if it is running."""
    tools: tuple[str, ...]


class McpServers:
    """Starts a session's MCP servers, and provides their tools and instructions.

    Create it in a running event loop: the servers start at once, in the background.
    """

    def __init__(
        self,
        config: Config,
        permissions: Permissions,
        shell: BashTool,
        secrets: Secrets,
        notify: Emit,
    ) -> None:
        self._shell = shell
        self._config, self._permissions = config, permissions
        self._secrets, self._notify = secrets, notify
        names = McpToolNames()
        self._servers = [
            McpServer(name, entry, names, secrets, notify, permissions)
            for name, entry in config.settings.mcp_servers.items()
        ]
        self._search_tools: list[ToolProtocol] = []
        self._starting = asyncio.create_task(self._start_all())

    async def ready(self) -> None:
        """Wait until every server has started or failed. Cancelling the wait does not stop them."""
        await asyncio.wait([self._starting])

    def tools(self) -> list[McpTool]:
        """The running servers' tools, or in read-only mode only those that change nothing."""
        return [tool for server in self._servers for tool in self._tools_of(server)]

    def loop_tools(
        self, allows: Callable[[ToolProtocol], bool] | None = None
    ) -> Sequence[ToolProtocol]:
        """What Soba's loop offers: `tools`, or if they are many, two that find and call them.

        Once it is those two, it stays so, whatever the mode and the servers' lists become. A
        sub-agent gets only the tools that it `allows`.
        """
        if allows:
            return self._narrowed_loop_tools(allows)
        if self._search_tools or len(self._all_tools()) <= _MAX_DIRECT_TOOLS:
            return self._search_tools or self.tools()
        from soba.tools.mcp.tool_search import McpCallTool, McpSearchTool

        # In read-only mode, it is the policy that refuses a call and says why.
        pair: list[ToolProtocol] = [McpSearchTool(self.tools), McpCallTool(self._all_tools)]
        if self._starting.done():
            self._search_tools = pair
        return pair

    def _narrowed_loop_tools(
        self, allows: Callable[[ToolProtocol], bool]
    ) -> Sequence[ToolProtocol]:
        def tools() -> list[McpTool]:
            return list(filter(allows, self.tools()))

        if len(tools()) <= _MAX_DIRECT_TOOLS:
            return tools()
        from soba.tools.mcp.tool_search import McpCallTool, McpSearchTool

        return [McpSearchTool(tools), McpCallTool(tools)]

    def instructions(self) -> list[tuple[str, str]]:
        """Each running server's name, with its instructions and resources for the prompt.

        The text is from the server's first start, so that the prompt stays the same.
        """
        return [(server.name, text) for server in self._servers if (text := server.prompt_text())]

    def prompts(self) -> list[McpPrompt]:
        """The running servers' prompts, as they last listed them."""
        return [prompt for server in self._servers for prompt in server.prompts()]

    async def get_prompt(self, prompt: McpPrompt, arguments: dict[str, str]) -> str:
        """Fetch the text of one of `prompts`. Raises ToolError."""
        for server in self._servers:
            if server.name == prompt.server:
                return await server.get_prompt(prompt, arguments)
        raise ToolError(f"There is no MCP server {prompt.server}.")

    def states(self) -> list[McpServerStatus]:
        """The status of every configured server, including disabled and failed ones."""
        return [
            McpServerStatus(
                server.name, server.problem, tuple(t.spec.name for t in self._tools_of(server))
            )
            for server in self._servers
        ]

    async def aclose(self) -> None:
        """Cancel any start-up in progress, and close every connection."""
        self._starting.cancel()
        await asyncio.gather(
            self.ready(),
            *(server.connection.aclose() for server in self._servers if server.connection),
        )

    async def _start_all(self) -> None:
        await asyncio.gather(
            *(self._start(server) for server in self._servers if not server.entry.disabled)
        )

    async def _start(self, server: McpServer) -> None:
        config, entry = self._config, server.entry
        try:
            target = (
                resolve_command(
                    entry,
                    config,
                    self._permissions.workspace,
                    self._secrets,
                    self._shell,
                    server.name,
                )
                if entry.command
                else resolve_address(entry, config)
            )
            await server.connect(target, config.home)
        except Exception as error:
            server.problem = server.clean(
                str(error) if isinstance(error, SobaError) else f"{error!r}."
            )
            message = f"The MCP server {server.name} is left out. {server.problem}"
            self._notify(Notice(code="mcp", message=message, level="warning"))

    def _all_tools(self) -> list[McpTool]:
        return [tool for server in self._servers for tool in server.tools()]

    def _tools_of(self, server: McpServer) -> list[McpTool]:
        can_write = self._permissions.chosen_level.can_write
        return [tool for tool in server.tools() if tool.read_only or can_write]
