"""The `web_fetch` tool: one page of the text at a URL."""

import asyncio
import io
from typing import TYPE_CHECKING, Annotated, Any
from weakref import WeakValueDictionary

import msgspec

from soba.config.settings import ToolLimits
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.tools.files.pages import PageRequest, read_page

if TYPE_CHECKING:
    from soba.tools.web_fetch.document import Document
    from soba.tools.web_fetch.urls import WebUrl

_MAX_KEPT_DOCUMENTS = 32
_MAX_KEPT_BYTES = 24 << 20
_MAX_CONVERSIONS = 2
"""How many may run at a time, as each has a process that can take much memory."""


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    offset: Annotated[int, msgspec.Meta(ge=0)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=0)] | None = None


def _spec(*numbers: str) -> ToolSpec:
    fields = {"url": {"type": "string"}} | {name: {"type": "integer"} for name in numbers}
    return ToolSpec(
        "web_fetch",
        "Get a web page as Markdown, or a text or PDF file.",
        {"type": "object", "properties": fields, "required": ["url"]},
    )


class WebFetchTool:
    """The tool that reads a URL under the session's host rules, in pages as `read` does."""

    read_only = True
    spec = _spec("offset", "limit")
    short_spec = _spec("offset")

    def __init__(self, permissions: Permissions, limits: ToolLimits, secrets: Secrets) -> None:
        self._permissions = permissions
        self._limits = limits
        self._secrets = secrets
        self._documents: dict[str, Document] = {}
        """By the URL that was asked for, the least recently used first."""
        self._url_locks = WeakValueDictionary[str, asyncio.Lock]()
        self._converting = asyncio.Semaphore(_MAX_CONVERSIONS)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Return a page. The first is always downloaded, and later ones come from that download."""
        from soba.tools.web_fetch.urls import parse_url

        args = msgspec.convert(arguments, _Arguments, strict=False)
        url, first = parse_url(args.url, self._secrets), args.offset or 1
        async with self._url_locks.setdefault(str(url), asyncio.Lock()):
            document = self._documents.pop(str(url), None)
            if not document or first == 1:
                document = await self._fetch(url, context)
            self._keep(str(url), document)
        request = PageRequest(
            name="the text",
            first=first,
            limit=args.limit,
            numbered=False,
            limits=self._limits,
            max_bytes=context.max_bytes,
            heading=f"{document.heading}\n",
        )
        page = await read_page(io.BytesIO(document.text), request, converted=True, encoding="")
        return ToolResult(request.heading + page.text)

    async def _fetch(self, url: "WebUrl", context: ToolContext) -> "Document":
        from soba.tools.network.connector import HostConnector
        from soba.tools.web_fetch.document import to_document
        from soba.tools.web_fetch.download import download

        connector = HostConnector(self._permissions, context, self.spec.name)
        response = await download(url, connector, self._secrets)
        async with self._converting:
            return await to_document(response, self._permissions, self._secrets)

    def _keep(self, url: str, document: "Document") -> None:
        kept = self._documents
        kept[url] = document
        while len(kept) > _MAX_KEPT_DOCUMENTS or (
            len(kept) > 1 and sum(len(each.text) for each in kept.values()) > _MAX_KEPT_BYTES
        ):
            del kept[next(iter(kept))]
