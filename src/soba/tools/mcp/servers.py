"""The MCP servers of one session."""

import asyncio
import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.config.loader import Config
from soba.config.settings import McpServer
from soba.core.errors import SobaError, ToolError
from soba.core.events import Emit, Notice
from soba.core.protocols import ToolProtocol
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail, strip_control_characters
from soba.policy.permissions import Permissions
from soba.tools.mcp.server_config import (
    expanded_secrets,
    resolve_address,
    resolve_command,
    timeout_seconds,
)
from soba.tools.mcp.tools import McpTool, McpToolNames, caller, listing, reader

if TYPE_CHECKING:
    from soba.tools.mcp.connection import McpConnection

_MAX_INSTRUCTION_BYTES = 2000
_MAX_LISTING_BYTES = 1500
_LISTED_RESOURCES = 10


class ServerState(Struct, frozen=True):
    name: str
    problem: str
    """Empty if the server is running."""
    tools: tuple[str, ...]


class _Server:
    def __init__(self, name: str, entry: McpServer) -> None:
        self.name, self.entry = name, entry
        self.secrets = expanded_secrets(entry)
        self.problem = "It is disabled." if entry.disabled else "It is starting."
        self.connection: McpConnection | None = None
        self.instructions = ""
        self.resources: list[tuple[str, str]] = []


class McpServers:
    """Make this in a running event loop: the servers start at once, in the background."""

    def __init__(
        self, config: Config, permissions: Permissions, secrets: Secrets, notify: Emit
    ) -> None:
        self._config, self._permissions = config, permissions
        self._secrets, self._notify = secrets, notify
        self._names = McpToolNames()
        self._servers = [_Server(*item) for item in config.settings.mcp_servers.items()]
        self._starting = asyncio.create_task(self._start_all())

    async def ready(self) -> None:
        """Wait until each has started or failed. Cancelling this does not stop them."""
        await asyncio.wait([self._starting])

    def tools(self) -> list[ToolProtocol]:
        return [tool for server in self._servers for tool in self._offered(server)]

    def instructions(self) -> list[tuple[str, str]]:
        """What each server said when it first started, so that the prompt stays the same."""
        return [(one.name, text) for one in self._servers if (text := self._context(one))]

    def states(self) -> list[ServerState]:
        return [
            ServerState(one.name, one.problem, tuple(t.spec.name for t in self._offered(one)))
            for one in self._servers
        ]

    async def aclose(self) -> None:
        self._starting.cancel()
        await asyncio.gather(
            self.ready(), *(one.connection.aclose() for one in self._servers if one.connection)
        )

    async def _start_all(self) -> None:
        await asyncio.gather(*(self._start(one) for one in self._servers if not one.entry.disabled))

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
            resolve_command(entry, config, self._permissions.workspace, self._secrets)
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

    def _offered(self, server: _Server) -> list[ToolProtocol]:
        if server.problem or not (link := server.connection):
            return []
        parts = [caller(self._names.of(server.name, t.name), t, link) for t in link.tools]
        if link.has_resources:
            parts.append(reader(self._names.of(server.name, None), link))
        tools = (McpTool(*part, server.secrets) for part in parts)
        return [tool for tool in tools if tool.read_only or self._permissions.level.can_write]

    def _context(self, server: _Server) -> str:
        if server.problem:
            return ""
        parts = [head_and_tail(server.instructions.strip(), _MAX_INSTRUCTION_BYTES)]
        if resources := server.resources:
            shown = listing(resources[:_LISTED_RESOURCES])
            parts.append(f"Resources, for {self._names.of(server.name, None)}:")
            parts.append(head_and_tail(shown, _MAX_LISTING_BYTES))
            if (more := len(resources) - _LISTED_RESOURCES) > 0:
                parts.append(f"It lists {more} more.")
        return server.secrets.scrub("\n".join(parts).strip())
