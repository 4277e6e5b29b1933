"""The `web_search` tool, through Tavily."""

import asyncio
from typing import Any

import httpx2
import msgspec

from soba.config.providers import env_value
from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.text import head_and_tail
from soba.system.http import httpx_proxy_options

_ADDRESS = "https://api.tavily.com"
_RESULTS = 5
_RESULT_BYTES = 2000
_LONGEST_QUERY = 400
_MAX_ANSWER_BYTES = 4 << 20
_SECONDS = 30
_REFUSALS = {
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


class _Answer(msgspec.Struct):
    results: list[_Hit]


class WebSearchTool:
    read_only = True
    spec = ToolSpec(
        "web_search",
        "Search the web. The query leaves this machine, so put no private code or data in it.",
        {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    )

    def __init__(self, key: str) -> None:
        self._key = key

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        query = msgspec.convert(arguments, _Arguments, strict=False).query.strip()
        if not 0 < len(query) <= _LONGEST_QUERY:
            raise ToolError(f"`query` must have 1 to {_LONGEST_QUERY} characters.")
        try:
            async with asyncio.timeout(_SECONDS):
                hits = msgspec.json.decode(await self._ask(query), type=_Answer).results
        except TimeoutError:
            raise ToolError(f"The search took over {_SECONDS} s.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise ToolError(f"The search failed: {error or type(error).__name__}.") from None
        size = min(_RESULT_BYTES, context.max_bytes // (_RESULTS + 1))
        texts = (f"{hit.url}\n{hit.title or ''}\n{hit.content or ''}" for hit in hits[:_RESULTS])
        return ToolResult("\n\n".join(head_and_tail(text, size) for text in texts) or "No results.")

    async def _ask(self, query: str) -> bytearray:
        address = (env_value("SOBA_TAVILY_URL") or _ADDRESS).rstrip("/")
        async with (
            httpx2.AsyncClient(**httpx_proxy_options(address), timeout=_SECONDS) as client,
            client.stream(
                "POST",
                f"{address}/search",
                json={"query": query, "max_results": _RESULTS},
                headers={"Authorization": f"Bearer {self._key}"},
            ) as response,
        ):
            if not response.is_success:
                status = response.status_code
                raise ToolError(_REFUSALS.get(status, f"Tavily answered HTTP {status}."))
            data = bytearray()
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > _MAX_ANSWER_BYTES:
                    raise ToolError("Tavily's answer is too long.")
            return data
