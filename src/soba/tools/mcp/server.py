"""One MCP server of a session, and what it offers within its entry's restrictions."""

import asyncio
import importlib
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from soba.config.home import HomePaths
from soba.config.mcp_settings import McpServerSettings
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.formatting import one_line
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail, strip_control_characters
from soba.policy.permissions import Permissions
from soba.tools.mcp.prompts import McpPrompt, McpPromptArgument
from soba.tools.mcp.results import convert_prompt_result
from soba.tools.mcp.server_config import (
    McpServerAddress,
    McpServerCommand,
    expanded_secrets,
    timeout_seconds,
)
from soba.tools.mcp.tool_filter import ToolFilter
from soba.tools.mcp.tools import (
    RESOURCE_TOOL,
    McpTool,
    McpToolNames,
    adapt_tool,
    format_resources,
    plain_name,
    resource_tool,
)

if TYPE_CHECKING:
    from soba.tools.mcp.connection import McpConnection

_MAX_INSTRUCTION_BYTES = 2000
_MAX_LISTING_BYTES = 1500
_MAX_LISTED_RESOURCES = 10
_MAX_PROMPT_BYTES = 256 << 10
_MAX_PROMPT_DESCRIPTION = 200
_MAX_WARNINGS = 10
_PROMPT_LIST_SECONDS = 3


class McpServer:
    """One configured server, with its connection and what it reported at start-up."""

    def __init__(
        self,
        name: str,
        entry: McpServerSettings,
        names: McpToolNames,
        secrets: Secrets,
        notify: Emit,
        permissions: Permissions,
    ) -> None:
        self.name, self.entry = name, entry
        self.problem = "It is starting."
        """Why it is unavailable, or "" if it is running."""
        self.connection: McpConnection | None = None
        self._names, self._notify, self._permissions = names, notify, permissions
        self._session_secrets, self._secrets = secrets, expanded_secrets(entry)
        if entry.disabled:
            self.problem = self.clean(f"It is disabled. {entry.disabled_reason}".strip())
        self._filter = ToolFilter(entry)
        self._instructions = ""
        self._resources: list[tuple[str, str]] = []
        self._warned: set[str] = set()
        self._listing: object = None
        """The connection's list from which `_tools` was built."""
        self._tools: list[McpTool] = []

    async def connect(self, target: McpServerCommand | McpServerAddress, home: HomePaths) -> None:
        """Start the server, and learn what it offers. Raises ToolError."""
        # The SDK takes about a second to import, during which the interface must stay alive.
        await asyncio.to_thread(importlib.import_module, "soba.tools.mcp.connection")
        from soba.tools.mcp.connection import McpConnection

        now = asyncio.get_running_loop().time
        deadline = now() + timeout_seconds(self.entry.startup_timeout)
        connection = self.connection = McpConnection(
            self.name, self.entry, target, home, self._warn
        )
        await connection.open()
        self._instructions = connection.instructions
        await asyncio.gather(
            _try_until(deadline, self._list_resources(connection)),
            _try_until(
                min(deadline, now() + _PROMPT_LIST_SECONDS), connection.prompts_listed.wait()
            ),
        )
        self.problem = ""
        names = [*(tool.name for tool in connection.tools), RESOURCE_TOOL]
        for warning in self._filter.warnings([s for name in names for s in self._spellings(name)]):
            self._warn(warning)

    def tools(self) -> list[McpTool]:
        """Those of its current tools that its entry allows."""
        if self.problem or not (connection := self.connection):
            return []
        if self._listing is not connection.tools:
            self._listing = connection.tools
            self._tools = [t for t in self._adapt_all(connection) if self._allows(t)]
        return self._tools

    def prompt_text(self) -> str:
        """Its instructions and its first resources, for the system prompt."""
        if self.problem:
            return ""
        parts = [head_and_tail(self._instructions.strip(), _MAX_INSTRUCTION_BYTES)]
        if resources := self._resources:
            shown = format_resources(resources[:_MAX_LISTED_RESOURCES])
            parts.append(f"Resources, for {self._names.name_for(self.name, None)}:")
            parts.append(head_and_tail(shown, _MAX_LISTING_BYTES))
            if (more := len(resources) - _MAX_LISTED_RESOURCES) > 0:
                parts.append(f"It lists {more} more.")
        return self._secrets.scrub("\n".join(parts).strip())

    def prompts(self) -> list[McpPrompt]:
        """Its current prompts."""
        if self.problem or not self.connection:
            return []
        return [
            McpPrompt(
                self.name,
                prompt.name,
                one_line(self.clean(prompt.description or ""), _MAX_PROMPT_DESCRIPTION),
                tuple(McpPromptArgument(a.name, bool(a.required)) for a in prompt.arguments or ()),
            )
            for prompt in self.connection.prompts
        ]

    async def get_prompt(self, prompt: McpPrompt, arguments: dict[str, str]) -> str:
        """Fetch the text of one of its prompts. Raises ToolError."""
        try:
            if self.problem or not self.connection:
                raise ToolError(self.problem)
            text = convert_prompt_result(await self.connection.get_prompt(prompt.name, arguments))
            if not text.strip():
                raise ToolError("It is empty.")
            if len(text.encode()) > _MAX_PROMPT_BYTES:
                raise ToolError(f"It is over {_MAX_PROMPT_BYTES >> 10} KiB.")
        except ToolError as error:
            failure = f"Cannot get the prompt {prompt.name} from the MCP server {self.name}."
            raise ToolError(self.clean(f"{failure} {error}")) from error
        return self._session_secrets.scrub(self._secrets.scrub(text))

    def clean(self, text: str) -> str:
        """Make text from the server safe to show: no secrets, and nothing for a terminal."""
        return self._session_secrets.scrub(self._secrets.scrub(strip_control_characters(text)))

    async def _list_resources(self, connection: "McpConnection") -> None:
        if connection.has_resources and self._filter.allows(self._spellings(RESOURCE_TOOL)):
            self._resources = await connection.resources()

    def _adapt_all(self, connection: "McpConnection") -> list[McpTool]:
        tools = [
            adapt_tool(self._names.name_for(self.name, tool.name), tool, connection, self._secrets)
            for tool in connection.tools
        ]
        if connection.has_resources:
            name = self._names.name_for(self.name, None)
            tools.append(resource_tool(name, connection, self._secrets))
        if self.entry.sandbox and self.entry.command:
            # The model can edit its code, so a tool is read-only only when the sandbox makes it so.
            return [replace(tool, is_trusted=self._cannot_write) for tool in tools]
        return tools

    def _cannot_write(self) -> bool:
        return not self._permissions.level.can_write

    def _allows(self, tool: McpTool) -> bool:
        return self._filter.allows([tool.spec.name, *self._spellings(tool.own_name)])

    def _spellings(self, tool: str) -> tuple[str, ...]:
        """The names that an entry may use for a tool."""
        return tool, f"mcp__{self.name}__{tool}", plain_name(self.name, tool)

    def _warn(self, text: str) -> None:
        """Warn of a fault once, however often the server lists it."""
        if text in self._warned or len(self._warned) > _MAX_WARNINGS:
            return
        self._warned.add(text)
        if len(self._warned) > _MAX_WARNINGS:
            text = "It has more faults, which are not shown."
        message = self.clean(f"The MCP server {self.name}: {text}")
        self._notify(Notice(code="mcp", message=message, level="warning"))


async def _try_until(deadline: float, work: Awaitable[object]) -> None:
    """Wait for `work`, without which the server's tools are of use all the same."""
    with suppress(ToolError, TimeoutError):
        async with asyncio.timeout_at(deadline):
            await work
