"""The `read` tool: one page of a file, or of a folder's listing."""

import asyncio
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
from msgspec.structs import replace

from soba.config.settings import ToolLimits
from soba.core import images
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.result_extent import ResultExtent
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.content import split_bom
from soba.tools.files.encoding import is_binary_or_wide, is_utf16_with_bom
from soba.tools.files.missing_file import explain_missing
from soba.tools.files.pages import Page, PageRequest, break_long_lines, read_page
from soba.tools.files.paths import list_visible, resolve_for_reading
from soba.tools.files.seen import SeenFiles

_MAX_FULL_READ_BYTES = 256 << 10
"""One page of a longer text counts as reading it, since all of it would fill a context window."""
_MAX_UTF16_BYTES = 16 << 20
_MAX_NOTEBOOK_BYTES = 64 << 20
_MAX_CACHED_PDFS = 4


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=0)] | None = None
    numbered: bool | None = None


class _Unshowable(ToolError):
    """A file is of a kind, or in a state, that has no text to show."""


class ReadTool:
    """The tool that shows a page of a text file, a PDF, a notebook or a folder, or an image.

    Text comes with no line numbers unless they are asked for, so that it can be copied into `edit`.
    """

    read_only = True

    def __init__(self, permissions: Permissions, limits: ToolLimits, seen: SeenFiles) -> None:
        self._permissions = permissions
        self._limits = limits
        self._seen = seen
        self._pdf_texts: dict[tuple[Path, disk.FileVersion], bytes] = {}
        self._pdf_lock = asyncio.Lock()
        fields = {
            "path": {"type": "string"},
            "offset": {"type": "integer", "description": "First line, from 1"},
            "limit": {"type": "integer", "description": f"Lines, at most {limits.read_lines}"},
        }
        numbered = {"type": "boolean", "description": "Add line numbers"}
        self.short_spec = _spec("Read a text file or an image, or list a folder.", fields)
        self.spec = _spec(
            "Read a text file, image, PDF or notebook, or list a folder. "
            "One turn can read several pages.",
            fields | {"numbered": numbered},
        )

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Read the path, and record how much of a file the model has now seen."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        target = await resolve_for_reading("read", args.path, self._permissions, context)
        request = PageRequest(
            name=self._permissions.workspace.display(target),
            first=args.offset or 1,
            limit=args.limit,
            numbered=bool(args.numbered),
            limits=self._limits,
            max_bytes=context.max_bytes,
        )
        with disk.translate_os_errors("read", args.path):
            try:
                file = disk.open_file(target)
            except IsADirectoryError:
                names = list_visible(target, self._permissions.workspace)
                return await _list_folder(names, request)
            except FileNotFoundError:
                raise ToolError(explain_missing(args.path, target, self._permissions)) from None
            with file:
                result = await self._read_file(file, target, request)
        effect = ToolEffect(read=request.name, version=self._seen.version(target))
        return replace(result, effect=effect)

    async def _read_file(self, file: BinaryIO, target: Path, request: PageRequest) -> ToolResult:
        status = os.fstat(file.fileno())
        head = file.read(disk.HEAD_BYTES) or b""
        version = disk.FileVersion.of(head, status)
        if target.suffix.lower() == ".ipynb" and (page := await _read_notebook(file, request)):
            # It is never recorded as seen: `write` would lose its metadata and its images.
            return ToolResult(page.text, extent=page.extent)

        source, encoding = file, "UTF-8"
        try:
            if _is_pdf(target, head):
                source, encoding = io.BytesIO(await self._pdf(file, target, version, request)), ""
            elif is_utf16_with_bom(head):
                source, encoding = io.BytesIO(_utf16_as_utf8(file, request.name)), "UTF-16"
        except _Unshowable as error:
            self._seen.record(target, version)
            return ToolResult(str(error), is_error=True)
        if source is file:
            if images.media_type(head[:12]) or is_binary_or_wide(head):
                # Even a refusal shows all that can be shown, and `write` must be possible after it.
                self._seen.record(target, version)
                file.seek(len(head))
                return _describe_binary(file, head, request.name, status.st_size)
            if len(head) < disk.HEAD_BYTES:  # the page is then of the very bytes of `version`
                source = io.BytesIO(head)

        size = source.seek(0, os.SEEK_END)
        converted = encoding != "UTF-8"
        source.seek(0 if converted else len(split_bom(head[:3])[0]))
        page = await read_page(source, request, converted=converted, encoding=encoding)
        if page.total is None or size > _MAX_FULL_READ_BYTES:
            self._seen.record(target, version)
        else:
            self._seen.record_page(target, version, page.lines, page.total)
        return ToolResult(page.text or "[The file is empty.]", extent=page.extent)

    async def _pdf(
        self, file: BinaryIO, target: Path, version: disk.FileVersion, request: PageRequest
    ) -> bytes:
        """A PDF's text. It is extracted once, however many of its pages are asked for at a time."""
        from soba.system.pdf_text import pdf_text

        async with self._pdf_lock:
            if (text := self._pdf_texts.pop((target, version), None)) is None:
                try:
                    start = self._permissions.command_view.start_reader
                    text = break_long_lines(await pdf_text(file, request.name, start)).encode()
                except ToolError as error:
                    raise _Unshowable(error) from None
            self._pdf_texts[target, version] = text
            if len(self._pdf_texts) > _MAX_CACHED_PDFS:
                del self._pdf_texts[next(iter(self._pdf_texts))]
        return text


def _spec(description: str, fields: dict[str, Any]) -> ToolSpec:
    return ToolSpec(
        "read", description, {"type": "object", "properties": fields, "required": ["path"]}
    )


def _is_pdf(target: Path, head: bytes) -> bool:
    """Whether a file is a PDF. Its header may follow other bytes, but so may a mention of one."""
    if target.suffix.lower() == ".pdf":
        return b"%PDF-" in head[:1024]
    return head.startswith(b"%PDF-") and b" obj" in head


def _utf16_as_utf8(file: BinaryIO, name: str) -> bytes:
    file.seek(0)
    if len(data := file.read(_MAX_UTF16_BYTES + 1)) > _MAX_UTF16_BYTES:
        raise _Unshowable(
            f"{name} is in UTF-16, of which read takes at most {_MAX_UTF16_BYTES >> 20} MiB. "
            "Convert it with iconv."
        )
    return data.decode("utf-16", errors="replace").encode()


async def _read_notebook(file: BinaryIO, request: PageRequest) -> Page | None:
    """A page of a notebook's cells, or None if the file is no valid notebook."""
    from soba.tools.files.notebook_text import notebook_text

    if os.fstat(file.fileno()).st_size > _MAX_NOTEBOOK_BYTES:
        raise ToolError(
            f"{request.name} is a notebook of over {_MAX_NOTEBOOK_BYTES >> 20} MiB, too large for "
            "read. Use bash to print the sources of its cells."
        )
    file.seek(0)
    if (text := await asyncio.to_thread(notebook_text, file.read(_MAX_NOTEBOOK_BYTES))) is None:
        return None
    source = io.BytesIO(text.encode(errors="replace"))
    return await read_page(source, request, converted=True, encoding="")


def _describe_binary(file: BinaryIO, head: bytes, name: str, size: int) -> ToolResult:
    """Return the image that starts with `head`, or the reason that the file cannot be shown."""
    if not images.media_type(head[:12]):
        return ToolResult(
            f"{name} is a binary file ({size} bytes). If it is UTF-32, or UTF-16 with no byte "
            "order mark, convert it with iconv.",
            is_error=True,
        )
    try:
        image = images.parse_image(head + file.read(images.MAX_IMAGE_BYTES))
    except ValueError as error:
        return ToolResult(f"{name} {error}.", is_error=True)
    return ToolResult(f"The image {name}.", images=(image,))


async def _list_folder(names: Iterable[bytes], request: PageRequest) -> ToolResult:
    lines = []
    for entry in names:
        lines.append(entry.replace(b"\n", b"\\n") + b"\n")
        if len(lines) % 4096 == 0:
            await asyncio.sleep(0)
    lines.sort()
    page = await read_page(io.BytesIO(b"".join(lines)), request, converted=True)
    extent = ResultExtent(files=len(page.lines), cut=page.lines.stop <= len(lines))
    return ToolResult(page.text or "[The folder is empty.]", extent=extent)
