"""The link to one server: making it, using it, making it again, and ending it."""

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
from soba.config.settings import McpServer
from soba.core.errors import SobaError, ToolError
from soba.core.version import __version__
from soba.tools.mcp.child import StdioServerProcess
from soba.tools.mcp.entry import ServerAddress, ServerCommand, seconds
from soba.tools.mcp.remote import Remote, explained

T = TypeVar("T")

_MAX_MESSAGE_BYTES = 64 << 20
_MAX_PAGES = 100
_CLIENT = types.Implementation(name="soba", version=__version__)

# A logger with no handler would print its tracebacks over the interface.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class McpConnection:
    """Every failure is a ToolError. A link that is lost is made again for the next request."""

    def __init__(
        self, name: str, entry: McpServer, target: ServerCommand | ServerAddress, home: HomePaths
    ) -> None:
        self.tools: list[types.Tool] = []
        self.instructions = ""
        self.has_resources = False
        self._name, self._entry, self._target, self._home = name, entry, target, home
        self._peer: StdioServerProcess | Remote
        self._client: Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._scope = anyio.CancelScope()
        self._settled, self._tools_changed = asyncio.Event(), asyncio.Event()
        self._failure = ""
        self._linking = asyncio.Lock()

    async def open(self) -> Client:
        """Cancelling this leaves the start to go on."""
        async with self._linking:
            if self._settled.is_set() and not (self._client and self._peer.alive):
                await self.aclose()
            if not self._holder:
                self._scope, self._settled = anyio.CancelScope(), asyncio.Event()
                self._holder = asyncio.create_task(self._hold())
            await self._settled.wait()
            if not self._client:
                raise ToolError(self._failure)
            return self._client

    async def aclose(self) -> None:
        if self._holder:
            self._scope.cancel()
            await asyncio.wait([self._holder])
            self._holder = None

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        return await self._request(lambda client: client.call_tool(tool, arguments))

    async def read(self, uri: str) -> types.ReadResourceResult:
        return await self._request(lambda client: client.read_resource(uri))

    async def resources(self) -> list[tuple[str, str]]:
        """The URI or URI template of each resource, and what it is."""

        async def listed(client: Client) -> list[tuple[str, str]]:
            found = await _all(client.list_resources, "resources", "uri")
            with suppress(MCPError):  # many servers lack this method
                found |= await _all(
                    client.list_resource_templates, "resource_templates", "uri_template"
                )
            return [(uri, one.description or one.name) for uri, one in found.items()]

        return await self._request(listed)

    async def _request(self, send: Callable[[Client], Awaitable[T]], again: bool = True) -> T:
        client, limit = await self.open(), seconds(self._entry.timeout)
        try:
            async with asyncio.timeout(limit):
                return await send(client)
        except TimeoutError as error:
            raise ToolError(
                f"No answer came in {limit:g} s, so the call was cancelled. It may have had effect."
            ) from error
        except (SessionNotFoundError, ConnectionClosedError) as error:
            async with self._linking:
                if client is self._client:
                    await self.aclose()
            # Only a request that was refused for its session is known not to have run.
            if again and isinstance(error, SessionNotFoundError):
                return await self._request(send, again=False)
            raise ToolError(self._explain(error) + self._peer.remarks()) from error
        except Exception as error:
            remarks = self._peer.remarks() if isinstance(self._peer, Remote) else ""
            raise ToolError(self._explain(error) + remarks) from error

    async def _hold(self) -> None:
        """The SDK's contexts must be entered and left in one task, which is this."""
        limit = seconds(self._entry.startup_timeout)
        self._scope.deadline = anyio.current_time() + limit
        failure, remark = f"It did not start in {limit:g} s.", True
        try:
            with self._scope:
                # Some older servers exit when they are probed for the newer, sessionless protocol.
                try:
                    await self._serve("legacy")
                except Exception as error:
                    if self._settled.is_set() or type(_innermost(error)) is not MCPError:
                        raise
                    await self._serve("auto")
        except Exception as error:
            failure, remark = self._explain(error), not isinstance(_innermost(error), OAuthError)
        finally:
            self._client = None
            self._failure = failure + self._peer.remarks() * remark
            self._settled.set()

    async def _serve(self, mode: str) -> None:
        if isinstance(self._target, ServerCommand):
            self._peer = StdioServerProcess(self._target, _MAX_MESSAGE_BYTES)
        else:
            self._peer = Remote(self._target, self._home, _MAX_MESSAGE_BYTES)
        async with Client(
            self._peer.streams(),
            mode=mode,
            client_info=_CLIENT,
            message_handler=self._hear,
            validate_tool_results=False,
            cache=None,
        ) as client:
            self.instructions = client.instructions or ""
            self.has_resources = client.server_capabilities.resources is not None
            await self._list_tools(client)
            self._scope.deadline = math.inf
            self._client = client
            self._settled.set()
            while await self._tools_changed.wait():
                with suppress(MCPError, OAuthError, ValueError):  # the earlier list stands
                    await self._list_tools(client)

    async def _list_tools(self, client: Client) -> None:
        self._tools_changed.clear()
        if client.server_capabilities.tools is not None:
            found = await _all(client.list_tools, "tools", "name")
            self.tools = [found[name] for name in sorted(found)]

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_changed.set()

    def _explain(self, error: BaseException) -> str:
        match error := _innermost(error):
            case AuthorizationRequiredError():
                return f"It needs the user to sign in: soba mcp login {shlex.quote(self._name)}"
            case OAuthError():
                return explained(error)
            case SobaError():
                return str(error)
            case ConnectionClosedError(__cause__=None):
                return "It closed the connection."
            case ConnectionClosedError(__cause__=cause):
                return f"Cannot reach it: {str(cause).rstrip('.') or type(cause).__name__}."
        return f"{str(error).rstrip('.') or type(error).__name__}."


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _all(fetch: Callable[..., Awaitable[Any]], items: str, key: str) -> dict[str, Any]:
    """Each item of a paged list once, by its `key`, even if the cursors go round."""
    found: dict[str, Any] = {}
    cursor: str | None = None
    seen: set[str] = set()
    for _ in range(_MAX_PAGES):
        page = await fetch(cursor=cursor)
        for item in getattr(page, items):
            found.setdefault(getattr(item, key), item)
        if not (cursor := page.next_cursor) or cursor in seen:
            break
        seen.add(cursor)
    return found
