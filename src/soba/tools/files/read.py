"""The `read` tool: one page of a file, or of a folder's listing."""

import asyncio
import io
import os
import shlex
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from soba.config.settings import Limits
from soba.core import images
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.content import UNDECODED, is_binary, shown, split_bom
from soba.tools.files.missing import explain_missing

_CHUNK_BYTES = 1 << 20
_NOTE_BYTES = 256
"""Kept free for the notes under a page, besides the path that one of them names."""


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Window(msgspec.Struct):
    """The part of a file to show: from line `first`, at most `lines` lines and `size` bytes."""

    first: int
    lines: int
    size: int


class ReadTool:
    """Text comes with no line numbers, so that any part of it can be copied into `edit`."""

    read_only = True
    spec = ToolSpec(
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

    def __init__(self, permissions: Permissions, limits: Limits, seen: disk.SeenFiles) -> None:
        self._permissions = permissions
        self._limits = limits
        self._seen = seen

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        given = msgspec.convert(arguments, _Arguments, strict=False)
        target = self._permissions.readable(self._permissions.workspace.expanded(given.path))
        name = self._permissions.workspace.display(target)
        room = context.max_bytes - _NOTE_BYTES - len(os.fsencode(name))
        window = _Window(
            first=given.offset or 1,
            lines=min(given.limit or self._limits.read_lines, self._limits.read_lines),
            size=min(self._limits.read_bytes, max(room, context.max_bytes // 2)),
        )
        with disk.translate_os_errors("read", given.path):
            try:
                if image := _image(target, name):
                    return ToolResult(
                        f"The image {name}.", effect=ToolEffect(read=name), images=(image,)
                    )
                text = await self._file(target, name, window)
            except IsADirectoryError:
                return ToolResult(await _listing(target, name, window))
            except FileNotFoundError:
                raise ToolError(explain_missing(given.path, target, self._permissions)) from None
        return ToolResult(text, effect=ToolEffect(read=name, version=self._seen[target]))

    async def _file(self, target: Path, name: str, window: _Window) -> str:
        with disk.open_file(target) as file:
            status = os.fstat(file.fileno())
            head = file.read(disk.HEAD_BYTES) or b""
            version = disk.FileVersion.of(head, status)
            if is_binary(head):
                self._seen[target] = version
                raise ToolError(
                    f"{name} is a binary file ({status.st_size} bytes), and read shows only UTF-8 "
                    "text. If it is UTF-16, convert it with iconv."
                )
            bom, body = split_bom(head)
            whole = len(head) < disk.HEAD_BYTES
            source = io.BytesIO(head) if whole else file
            source.seek(len(bom))
            page = await _page(source, name, window, _count_lines(body) if whole else None)
        self._seen[target] = version
        return page or "[The file is empty.]"


def _image(target: Path, name: str) -> images.Image | None:
    with disk.open_file(target) as file:
        if not images.media_type(start := file.read(12) or b""):
            return None
        try:
            return images.image_of(start + file.read(images.MAX_BYTES))
        except ValueError as error:
            raise ToolError(f"{name} {error}.") from None


async def _listing(target: Path, name: str, window: _Window) -> str:
    lines = []
    for entry in disk.entries(target):
        lines.append(entry.replace(b"\n", b"\\n") + b"\n")
        if len(lines) % 4096 == 0:
            await asyncio.sleep(0)
    lines.sort()
    page = await _page(io.BytesIO(b"".join(lines)), name, window, len(lines))
    return page or "[The folder is empty.]"


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data[-1:] not in (b"", b"\n"))


async def _page(file: BinaryIO, name: str, window: _Window, total: int | None) -> str:
    """The window's text, and under it a note on whatever was left out."""
    passed = await _skip(file, window.first - 1)
    start = file.tell()
    # The extra bytes tell a line that just fits, once it has lost its CR, from one that does not.
    line = file.readline(window.size + 2)
    if not line and window.first > 1:
        raise ToolError(f"offset {window.first} is past the end: {name} has {passed} lines.")
    if len(shown(line).encode()) > window.size:
        return _start_of_line(line, start, name, window)

    lines: list[str] = []
    room = window.size
    while line and len(lines) < window.lines:
        text = shown(line)
        room -= len(text.encode())
        if room < 0:
            break
        lines.append(text)
        line = file.readline(room + 2)

    page, notes = "".join(lines), []
    last = window.first + len(lines) - 1
    if line:
        of = "" if total is None else f" of {total}"
        notes.append(f"[Lines {window.first}-{last}{of}. For more, use offset={last + 1}.]")
    if UNDECODED in page:
        notes.append(f"[{UNDECODED} may stand for bytes that are not UTF-8.]")
    return "\n".join([page, *notes])


def _start_of_line(line: bytes, start: int, name: str, window: _Window) -> str:
    """As much as fits of a line that is longer than a page, and begins at byte `start`."""
    size = window.size
    if len(shown(line[:size]).encode()) > size + 2:  # an undecodable byte is shown as three
        size //= 3
    for _ in range(3):  # back to the first byte of a character
        if size and line[size : size + 1] and line[size] & 0xC0 == 0x80:
            size -= 1
    rest = f"tail -c +{start + size + 1} < {shlex.quote(name)} | head -c {window.size}"
    return (
        f"{shown(line[:size])}\n\n[Line {window.first} is cut after {size} bytes. For more of it, "
        f"use bash: {rest}\nFor any later lines, use offset={window.first + 1}.]"
    )


async def _skip(file: BinaryIO, count: int) -> int:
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
    return passed + unfinished
