"""The connection to one MCP server: connecting, sending requests, reconnecting and closing."""

import asyncio
import logging
import math
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from mcp import Client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from soba.config.home import HomePaths
from soba.config.mcp_settings import McpServerSettings
from soba.core.errors import SobaError, ToolError
from soba.core.formatting import one_line
from soba.core.version import __version__
from soba.tools.mcp.http_transport import McpHttpSession, describe_oauth_error
from soba.tools.mcp.lenient_results import LenientResults
from soba.tools.mcp.server_config import McpServerAddress, McpServerCommand, timeout_seconds
from soba.tools.mcp.stdio import McpStdioProcess

T = TypeVar("T")

_MAX_MESSAGE_BYTES = 64 << 20
_MAX_PAGES = 100
_CLIENT = types.Implementation(name="soba", version=__version__)

# A logger with no handler would print its tracebacks over the interface.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class McpConnection:
    """A client of one MCP server, which reconnects on the next request after a loss.

    Every failure raises ToolError. `warn` gets a sentence on each faulty item that is left out.
    """

    def __init__(
        self,
        name: str,
        entry: McpServerSettings,
        target: McpServerCommand | McpServerAddress,
        home: HomePaths,
        warn: Callable[[str], None],
    ) -> None:
        self.name = name
        self.tools: list[types.Tool] = []
        self.prompts: list[types.Prompt] = []
        self.prompts_listed = asyncio.Event()
        """Set once `prompts` has been filled in, which may be after `open` returns."""
        self.instructions = ""
        self.has_resources = False
        self._entry, self._target, self._home, self._warn = entry, target, home, warn
        self._transport: McpStdioProcess | McpHttpSession
        self._client: Client | None = None
        self._session_task: asyncio.Task[None] | None = None
        self._scope = anyio.CancelScope()
        self._start_finished, self._tools_changed = asyncio.Event(), asyncio.Event()
        self._prompts_changed = asyncio.Event()
        self._failure = ""
        self._connect_lock = asyncio.Lock()

    async def open(self) -> Client:
        """Connect if need be, and return the SDK's client. A cancel does not stop the attempt."""
        async with self._connect_lock:
            if self._start_finished.is_set() and not (self._client and self._transport.alive):
                await self.aclose()
            if not self._session_task:
                self._scope, self._start_finished = anyio.CancelScope(), asyncio.Event()
                self._session_task = asyncio.create_task(self._run_session())
            await self._start_finished.wait()
            if not self._client:
                raise ToolError(self._failure)
            return self._client

    async def aclose(self) -> None:
        """Disconnect, which ends the server if it is a child process."""
        if self._session_task:
            self._scope.cancel()
            await asyncio.wait([self._session_task])
            self._session_task = None

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call one of the server's tools, within the configured timeout."""
        return await self._request(lambda client: client.call_tool(tool, arguments))

    async def get_prompt(self, name: str, arguments: dict[str, str]) -> types.GetPromptResult:
        """Fetch one of the server's prompts, filled in with `arguments`."""
        return await self._request(lambda client: client.get_prompt(name, arguments))

    async def read(self, uri: str) -> types.ReadResourceResult:
        """Fetch the content of one of the server's resources."""
        return await self._request(lambda client: client.read_resource(uri))

    async def resources(self) -> list[tuple[str, str]]:
        """List the URI or URI template of each resource, with its description."""

        async def list_all(client: Client) -> list[tuple[str, str]]:
            found = await _fetch_all_pages(client.list_resources, "resources", "uri")
            with suppress(MCPError):  # many servers lack this method
                found |= await _fetch_all_pages(
                    client.list_resource_templates, "resource_templates", "uri_template"
                )
            return [(uri, one.description or one.name) for uri, one in found.items()]

        return await self._request(list_all)

    async def _request(self, send: Callable[[Client], Awaitable[T]], retry: bool = True) -> T:
        client, limit = await self.open(), timeout_seconds(self._entry.timeout)
        try:
            async with asyncio.timeout(limit):
                return await send(client)
        except TimeoutError as error:
            raise ToolError(
                f"No answer came in {limit:g} s, so the call was cancelled. It may have had effect."
            ) from error
        except (SessionNotFoundError, ConnectionClosedError) as error:
            async with self._connect_lock:
                if client is self._client:
                    await self.aclose()
            # Only a request that was refused for its session is known not to have run.
            if retry and isinstance(error, SessionNotFoundError):
                return await self._request(send, retry=False)
            raise ToolError(
                self._describe_error(error) + self._transport.failure_details()
            ) from error
        except Exception as error:
            failure_details = (
                self._transport.failure_details()
                if isinstance(self._transport, McpHttpSession)
                else ""
            )
            raise ToolError(self._describe_error(error) + failure_details) from error

    async def _run_session(self) -> None:
        """Own the session from start to end, as the SDK's contexts must stay in one task."""
        limit = timeout_seconds(self._entry.startup_timeout)
        self._scope.deadline = anyio.current_time() + limit
        failure, add_details = f"It did not start in {limit:g} s.", True
        try:
            with self._scope:
                # Some older servers exit when they are probed for the newer, sessionless protocol.
                try:
                    await self._connect_and_watch("legacy")
                except Exception as error:
                    if self._start_finished.is_set() or type(_innermost(error)) is not MCPError:
                        raise
                    await self._connect_and_watch("auto")
        except Exception as error:
            failure, add_details = (
                self._describe_error(error),
                not isinstance(_innermost(error), OAuthError),
            )
        finally:
            self._client = None
            self._failure = failure + self._transport.failure_details() if add_details else failure
            self._start_finished.set()

    async def _connect_and_watch(self, mode: str) -> None:
        if isinstance(self._target, McpServerCommand):
            self._transport = McpStdioProcess(self._target, _MAX_MESSAGE_BYTES)
        else:
            self._transport = McpHttpSession(self._target, self._home, _MAX_MESSAGE_BYTES)
        async with Client(
            self._transport.streams(),
            mode=mode,
            client_info=_CLIENT,
            message_handler=self._on_message,
            validate_tool_results=False,
            cache=None,
            middleware=[LenientResults(self._warn)],
        ) as client:
            self.instructions = client.instructions or ""
            self.has_resources = client.server_capabilities.resources is not None
            await self._list_tools(client)
            self._scope.deadline = math.inf
            self._client = client
            self._start_finished.set()
            # Prompts come after the start, so that no fault of theirs costs the tools.
            self._prompts_changed.set()
            async with anyio.create_task_group() as group:
                group.start_soon(self._follow, self._tools_changed, self._list_tools, client)
                group.start_soon(self._follow, self._prompts_changed, self._list_prompts, client)

    async def _follow(
        self, changed: asyncio.Event, fetch: Callable[[Client], Awaitable[None]], client: Client
    ) -> None:
        """Fetch a list again whenever it changes. If that fails, the earlier list stands."""
        while await changed.wait():
            with suppress(MCPError, OAuthError, ValueError, TimeoutError):
                async with asyncio.timeout(timeout_seconds(self._entry.timeout)):
                    await fetch(client)

    async def _list_tools(self, client: Client) -> None:
        self._tools_changed.clear()
        if client.server_capabilities.tools is not None:
            found = await _fetch_all_pages(client.list_tools, "tools", "name", self._warn)
            self.tools = [found[name] for name in sorted(found)]

    async def _list_prompts(self, client: Client) -> None:
        self._prompts_changed.clear()
        try:
            if client.server_capabilities.prompts is not None:
                found = await _fetch_all_pages(client.list_prompts, "prompts", "name", self._warn)
                self.prompts = list(found.values())
        finally:
            self.prompts_listed.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_changed.set()
        elif isinstance(message, types.PromptListChangedNotification):
            self._prompts_changed.set()

    def _describe_error(self, error: BaseException) -> str:
        match error := _innermost(error):
            case AuthorizationRequiredError():
                return f"It needs the user to sign in: soba mcp login {shlex.quote(self.name)}"
            case OAuthError():
                return describe_oauth_error(error)
            case SobaError():
                return str(error)
            case ConnectionClosedError(__cause__=None):
                return "It closed the connection."
            case ConnectionClosedError(__cause__=cause):
                return f"Cannot reach it: {str(cause).rstrip('.') or type(cause).__name__}."
        return f"{str(error).rstrip('.') or type(error).__name__}."


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _fetch_all_pages(
    fetch: Callable[..., Awaitable[Any]],
    items: str,
    key: str,
    warn: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Collect a paged list's items by their `key`, stopping if a cursor repeats."""
    found: dict[str, Any] = {}
    cursor: str | None = None
    seen: set[str] = set()
    for _ in range(_MAX_PAGES):
        page = await fetch(cursor=cursor)
        for item in getattr(page, items):
            name = getattr(item, key)
            if found.setdefault(name, item) != item and warn:
                warn(f"Two of its {items} are named `{one_line(name, 80)}`. The first is used.")
        if not (cursor := page.next_cursor) or cursor in seen:
            break
        seen.add(cursor)
    return found
