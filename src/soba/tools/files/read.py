"""The `read` tool: one page of a file, or of a folder's listing."""

import asyncio
import io
import os
import shlex
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
from msgspec.structs import replace

from soba.config.settings import ToolLimits
from soba.core import images
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.content import UNDECODED, display_text, split_bom
from soba.tools.files.encoding import is_binary_or_wide
from soba.tools.files.missing_file import explain_missing
from soba.tools.files.paths import resolve_tool_path
from soba.tools.files.seen import SeenFiles

_CHUNK_BYTES = 1 << 20
_MAX_FULL_READ_BYTES = 256 << 10
"""One page of a larger file counts as reading it, since all of it would fill a context window."""
_NOTE_BYTES = 256
"""Kept free for the notes under a page, besides the path that one of them names."""


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _PageRange(msgspec.Struct):
    """The part of a file to show: from line `first`, at most `lines` lines and `size` bytes."""

    first: int
    lines: int
    size: int


class ReadTool:
    """The tool that shows a page of a text file, an image, or a folder's listing.

    Text comes with no line numbers, so that any part of it can be copied into `edit`.
    """

    read_only = True
    spec = short_spec = ToolSpec(
        "read",
        "Read a text file or an image, or list a folder.",
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "offset": {"type": "integer", "description": "First line, from 1"},
                "limit": {"type": "integer", "description": "Number of lines"},
            },
            "required": ["path"],
        },
    )

    def __init__(self, permissions: Permissions, limits: ToolLimits, seen: SeenFiles) -> None:
        self._permissions = permissions
        self._limits = limits
        self._seen = seen

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Read the path, and record how much of a file the model has now seen."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        target = resolve_tool_path(
            args.path, self._permissions.workspace, self._permissions.readable
        )
        name = self._permissions.workspace.display(target)
        room = context.max_bytes - _NOTE_BYTES - len(os.fsencode(name))
        span = _PageRange(
            first=args.offset or 1,
            lines=min(args.limit or self._limits.read_lines, self._limits.read_lines),
            size=min(self._limits.read_bytes, max(room, context.max_bytes // 2)),
        )
        with disk.translate_os_errors("read", args.path):
            try:
                with disk.open_file(target) as file:
                    return await self._read_file(file, target, name, span)
            except IsADirectoryError:
                return ToolResult(await _list_folder(target, name, span))
            except FileNotFoundError:
                raise ToolError(explain_missing(args.path, target, self._permissions)) from None

    async def _read_file(
        self, file: BinaryIO, target: Path, name: str, span: _PageRange
    ) -> ToolResult:
        status = os.fstat(file.fileno())
        head = file.read(disk.HEAD_BYTES) or b""
        version = disk.FileVersion.of(head, status)
        if images.media_type(head[:12]) or is_binary_or_wide(head):
            # Even a refusal shows all that can be shown, and `write` must be possible after it.
            self._seen.record(target, version)
            result = _describe_binary(file, head, name, status.st_size)
            return replace(result, effect=ToolEffect(read=name, version=version))

        bom, body = split_bom(head)
        total = _count_lines(body) if len(head) < disk.HEAD_BYTES else None
        source = file if total is None else io.BytesIO(head)
        source.seek(len(bom))
        page, lines = await _read_page(source, name, span, total)
        if total is None or status.st_size > _MAX_FULL_READ_BYTES:
            self._seen.record(target, version)
        else:
            self._seen.record_page(target, version, lines, total)
        effect = ToolEffect(read=name, version=self._seen.version(target))
        return ToolResult(page or "[The file is empty.]", effect=effect)


def _describe_binary(file: BinaryIO, head: bytes, name: str, size: int) -> ToolResult:
    """Return the image that starts with `head`, or the reason that the file cannot be shown."""
    if not images.media_type(head[:12]):
        return ToolResult(
            f"{name} is a binary file ({size} bytes), and read shows only UTF-8 text. "
            "If it is UTF-16, convert it with iconv.",
            is_error=True,
        )
    try:
        image = images.parse_image(head + file.read(images.MAX_IMAGE_BYTES))
    except ValueError as error:
        return ToolResult(f"{name} {error}.", is_error=True)
    return ToolResult(f"The image {name}.", images=(image,))


async def _list_folder(target: Path, name: str, span: _PageRange) -> str:
    lines = []
    for entry in disk.list_folder(target):
        lines.append(entry.replace(b"\n", b"\\n") + b"\n")
        if len(lines) % 4096 == 0:
            await asyncio.sleep(0)
    lines.sort()
    page, _ = await _read_page(io.BytesIO(b"".join(lines)), name, span, len(lines))
    return page or "[The folder is empty.]"


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data[-1:] not in (b"", b"\n"))


async def _read_page(
    file: BinaryIO, name: str, span: _PageRange, total: int | None
) -> tuple[str, range]:
    """Return the text in the range with a note on whatever was left out, and its line numbers."""
    passed = await _skip_lines(file, span.first - 1)
    start = file.tell()
    # The extra bytes tell a line that just fits, once it has lost its CR, from one that does not.
    line = file.readline(span.size + 2)
    if not line and span.first > 1:
        raise ToolError(f"offset {span.first} is past the end: {name} has {passed} lines.")
    if len(display_text(line).encode()) > span.size:
        return _start_of_line(line, start, name, span), range(span.first, span.first + 1)

    lines: list[str] = []
    room = span.size
    while line and len(lines) < span.lines:
        text = display_text(line)
        room -= len(text.encode())
        if room < 0:
            break
        lines.append(text)
        line = file.readline(room + 2)

    page, notes = "".join(lines), []
    last = span.first + len(lines) - 1
    if line:
        of = "" if total is None else f" of {total}"
        notes.append(f"[Lines {span.first}-{last}{of}. For more, use offset={last + 1}.]")
    if UNDECODED in page:
        notes.append(f"[{UNDECODED} may stand for bytes that are not UTF-8.]")
    return "\n".join([page, *notes]), range(span.first, last + 1)


def _start_of_line(line: bytes, start: int, name: str, span: _PageRange) -> str:
    """Return what fits of a line that is longer than a page and begins at byte `start`."""
    size = span.size
    if len(display_text(line[:size]).encode()) > size + 2:  # an undecodable byte is shown as three
        size //= 3
    for _ in range(3):  # back to the first byte of a character
        if size and line[size : size + 1] and line[size] & 0xC0 == 0x80:
            size -= 1
    rest = f"tail -c +{start + size + 1} < {shlex.quote(name)} | head -c {span.size}"
    return (
        f"{display_text(line[:size])}\n\n[Line {span.first} is cut after {size} bytes. "
        f"For more of it, use bash: {rest}\nFor any later lines, use offset={span.first + 1}.]"
    )


async def _skip_lines(file: BinaryIO, count: int) -> int:
    """Move past `count` lines, or to the end, and say how many were passed."""
    passed, unfinished = 0, False
    while passed < count and (chunk := file.read(_CHUNK_BYTES)):
        ends = chunk.count(b"\n")
        if passed + ends >= count:
            rest = chunk.split(b"\n", count - passed)[-1]
            file.seek(-len(rest), os.SEEK_CUR)
            return count
        passed += ends
        unfinished = not chunk.endswith(b"\n")
        await asyncio.sleep(0)
    return passed + 1 if unfinished else passed
