"""The MCP servers of one session."""

import asyncio
import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.config.loader import Config
from soba.config.mcp_settings import McpServerSettings
from soba.core.errors import SobaError, ToolError
from soba.core.events import Emit, Notice
from soba.core.protocols import ToolProtocol
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail, strip_control_characters
from soba.policy.permissions import Permissions
from soba.tools.mcp.prompts import McpPrompt, McpPromptArgument
from soba.tools.mcp.server_config import (
    expanded_secrets,
    resolve_address,
    resolve_command,
    timeout_seconds,
)
from soba.tools.mcp.tools import McpTool, McpToolNames, adapt_tool, format_resources, resource_tool
from soba.tools.shell import BashTool

if TYPE_CHECKING:
    from soba.tools.mcp.connection import McpConnection

_MAX_INSTRUCTION_BYTES = 2000
_MAX_LISTING_BYTES = 1500
_MAX_LISTED_RESOURCES = 10


class McpServerStatus(Struct, frozen=True):
    """The status of one MCP server, and the names of the tools that it offers."""

    name: str
    problem: str
    """Why the server is unavailable, or "" if it is running."""
    tools: tuple[str, ...]


class _Server:
    """One configured server, with its connection and what it reported at start-up."""

    def __init__(self, name: str, entry: McpServerSettings) -> None:
        self.name, self.entry = name, entry
        self.secrets = expanded_secrets(entry)
        self.problem = "It is disabled." if entry.disabled else "It is starting."
        self.connection: McpConnection | None = None
        self.instructions = ""
        self.resources: list[tuple[str, str]] = []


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
        self._names = McpToolNames()
        self._servers = [_Server(*item) for item in config.settings.mcp_servers.items()]
        self._starting = asyncio.create_task(self._start_all())

    async def ready(self) -> None:
        """Wait until every server has started or failed. Cancelling the wait does not stop them."""
        await asyncio.wait([self._starting])

    def tools(self) -> list[ToolProtocol]:
        """The running servers' tools, or in read-only mode only those that change nothing."""
        return [tool for server in self._servers for tool in self._tools_of(server)]

    def instructions(self) -> list[tuple[str, str]]:
        """Each running server's name, with its instructions and resources for the prompt.

        The text is from the server's first start, so that the prompt stays the same.
        """
        return [
            (server.name, text) for server in self._servers if (text := self._prompt_text(server))
        ]

    def prompts(self) -> list[McpPrompt]:
        """The running servers' prompts."""
        return [
            McpPrompt(
                server.name,
                prompt.name,
                prompt.description or "",
                tuple(McpPromptArgument(a.name, bool(a.required)) for a in prompt.arguments or ()),
            )
            for server in self._servers
            if server.connection and not server.problem
            for prompt in server.connection.prompts
        ]

    async def get_prompt(self, prompt: McpPrompt, arguments: dict[str, str]) -> str:
        """Fetch the text of one of `prompts`. Raises ToolError."""
        server = next(one for one in self._servers if one.name == prompt.server)
        assert server.connection
        messages = (await server.connection.get_prompt(prompt.name, arguments)).messages
        return server.secrets.scrub("\n\n".join(getattr(m.content, "text", "") for m in messages))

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

    async def _start(self, server: _Server) -> None:
        try:
            await self._connect(server)
            server.problem = ""
        except Exception as error:
            cause = str(error) if isinstance(error, SobaError) else f"{error!r}."
            server.problem = self._secrets.scrub(
                server.secrets.scrub(strip_control_characters(cause))
            )
            message = f"The MCP server {server.name} is left out. {server.problem}"
            self._notify(Notice(code="mcp", message=message, level="warning"))

    async def _connect(self, server: _Server) -> None:
        config, entry = self._config, server.entry
        target = (
            resolve_command(
                entry, config, self._permissions.workspace, self._secrets, self._shell, server.name
            )
            if entry.command
            else resolve_address(entry, config.workspace)
        )
        # The SDK takes about a second to import, during which the interface must stay alive.
        await asyncio.to_thread(importlib.import_module, "soba.tools.mcp.connection")
        from soba.tools.mcp.connection import McpConnection

        deadline = asyncio.get_running_loop().time() + timeout_seconds(entry.startup_timeout)
        connection = server.connection = McpConnection(server.name, entry, target, config.home)
        await connection.open()
        server.instructions = connection.instructions
        if connection.has_resources:
            with suppress(ToolError, TimeoutError):  # its tools are of use all the same
                async with asyncio.timeout_at(deadline):
                    server.resources = await connection.resources()

    def _tools_of(self, server: _Server) -> list[ToolProtocol]:
        if server.problem or not (connection := server.connection):
            return []
        parts = [
            adapt_tool(self._names.name_for(server.name, t.name), t, connection)
            for t in connection.tools
        ]
        if connection.has_resources:
            parts.append(resource_tool(self._names.name_for(server.name, None), connection))
        tools = (McpTool(*part, server.secrets) for part in parts)
        return [tool for tool in tools if tool.read_only or self._permissions.level.can_write]

    def _prompt_text(self, server: _Server) -> str:
        if server.problem:
            return ""
        parts = [head_and_tail(server.instructions.strip(), _MAX_INSTRUCTION_BYTES)]
        if resources := server.resources:
            shown = format_resources(resources[:_MAX_LISTED_RESOURCES])
            parts.append(f"Resources, for {self._names.name_for(server.name, None)}:")
            parts.append(head_and_tail(shown, _MAX_LISTING_BYTES))
            if (more := len(resources) - _MAX_LISTED_RESOURCES) > 0:
                parts.append(f"It lists {more} more.")
        return server.secrets.scrub("\n".join(parts).strip())
