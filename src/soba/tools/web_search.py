"""The `web_search` tool, through Tavily."""

import asyncio
from typing import Any

import httpx2
import msgspec

from soba.config.providers import env_value
from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.text import head_and_tail
from soba.policy.permissions import Permissions
from soba.system.http import httpx_proxy_options

_DEFAULT_URL = "https://api.tavily.com"
_MAX_RESULTS = 5
_MAX_RESULT_BYTES = 2000
_MAX_QUERY_CHARACTERS = 400
_MAX_RESPONSE_BYTES = 4 << 20
_TIMEOUT_SECONDS = 30
_ERROR_MESSAGES = {
    401: "Tavily refused its key. The user can run: soba login tavily",
    429: "Tavily is limiting the rate of searches.",
    **dict.fromkeys((432, 433), "The Tavily account's searches are spent."),
}


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    query: str


class _Hit(msgspec.Struct):
    url: str
    title: str | None = None
    content: str | None = None


class _Response(msgspec.Struct):
    results: list[_Hit]


class WebSearchTool:
    """The tool that searches the web with the user's Tavily key."""

    read_only = True
    spec = short_spec = ToolSpec(
        "web_search",
        "Search the web. The query leaves this machine, so put no private code or data in it.",
        {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    )

    def __init__(self, key: str, permissions: Permissions) -> None:
        self._key = key
        self._permissions = permissions

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Search, and return the URL, title and an excerpt of each top result."""
        query = msgspec.convert(arguments, _Arguments, strict=False).query.strip()
        if not 0 < len(query) <= _MAX_QUERY_CHARACTERS:
            raise ToolError(f"`query` must have 1 to {_MAX_QUERY_CHARACTERS} characters.")
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                hits = msgspec.json.decode(await self._post_query(query), type=_Response).results
        except TimeoutError:
            raise ToolError(f"The search took over {_TIMEOUT_SECONDS} s.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise ToolError(f"The search failed: {error or type(error).__name__}.") from None
        size = min(_MAX_RESULT_BYTES, context.max_bytes // (_MAX_RESULTS + 1))
        texts = (
            f"{hit.url}\n{hit.title or ''}\n{hit.content or ''}" for hit in hits[:_MAX_RESULTS]
        )
        parts = [head_and_tail(text, size) for text in texts]
        if parts and not self._permissions.network_is_closed:
            parts.append("[These are excerpts. For a whole page, use web_fetch.]")
        return ToolResult("\n\n".join(parts) or "No results.")

    async def _post_query(self, query: str) -> bytearray:
        address = (env_value("SOBA_TAVILY_URL") or _DEFAULT_URL).rstrip("/")
        async with (
            httpx2.AsyncClient(**httpx_proxy_options(address), timeout=_TIMEOUT_SECONDS) as client,
            client.stream(
                "POST",
                f"{address}/search",
                json={"query": query, "max_results": _MAX_RESULTS},
                headers={"Authorization": f"Bearer {self._key}"},
            ) as response,
        ):
            if not response.is_success:
                status = response.status_code
                raise ToolError(_ERROR_MESSAGES.get(status, f"Tavily answered HTTP {status}."))
            data = bytearray()
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > _MAX_RESPONSE_BYTES:
                    raise ToolError("Tavily's answer is too long.")
            return data
