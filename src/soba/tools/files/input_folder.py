"""Writing an app's files into the workspace as `write` would, but never over another file."""

import asyncio
import hashlib
import itertools
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from soba.core.actions import FileEditAction
from soba.core.errors import ToolError
from soba.core.input_files import CHUNK_BYTES, InputFile
from soba.core.messages import ToolEffect
from soba.core.planned_input import PlannedInput
from soba.core.protocols import ToolContext, ToolResult
from soba.policy.permissions import Permissions
from soba.sandbox.case_folding import fold_case
from soba.tools.built_in import OfferedTool
from soba.tools.files import disk
from soba.tools.files.content import is_binary
from soba.tools.files.paths import resolve_for_writing
from soba.tools.files.write import WriteTool

_MAX_HOOK_TEXT_BYTES = 1 << 20

_reserved: dict[str, object] = {}
"""The paths that this process's runs are about to create, so that no two choose the same one."""


class InputFolder:
    """A workspace as the place for a run's files."""

    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions

    def check(self, name: str) -> None:
        """Raise ToolError if no file may be written at `name`, whether one is there or not."""
        _locate(name, self._permissions)

    @asynccontextmanager
    async def plan(self, file: InputFile) -> AsyncIterator[PlannedInput]:
        """Choose a file's path, and hold it for the block. Raises ToolError or OSError.

        That is its own name if it is free or has the same bytes, and else one made from them.
        """
        digest, token = await asyncio.to_thread(_digest, file), object()
        for path in _candidates(file.name, digest):
            target = _locate(path, self._permissions)
            if os.path.lexists(target):
                if await asyncio.to_thread(_has_content, target, file.size, digest):
                    yield PlannedInput(path)
                    return
            elif _reserved.setdefault(fold_case(target), token) is token:
                try:
                    arguments = {"path": path, "content": _text_for_hooks(file)}
                    tool = _CreateFile(self._permissions, file, arguments["content"])
                    yield PlannedInput(path, OfferedTool(tool, short=False), arguments, tool.taken)
                finally:
                    del _reserved[fold_case(target)]
                return


class _CreateFile:
    """The `write` tool of one call, which streams one file to a path that is free."""

    read_only = False
    spec = short_spec = WriteTool.spec

    def __init__(self, permissions: Permissions, file: InputFile, shown_text: str) -> None:
        self._permissions = permissions
        self._file = file
        self._shown_text = shown_text
        self._is_taken = False

    def taken(self) -> bool:
        return self._is_taken

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        path, file = str(arguments["path"]), self._file
        if arguments["content"] != self._shown_text:  # a hook has rewritten it
            file = InputFile(file.name, str(arguments["content"]).encode())
        target = _locate(path, self._permissions)
        name = self._permissions.workspace.display(target)
        with disk.translate_os_errors("write", name):
            diff = f"--- /dev/null\n+++ b/{name}\n[{file.size:,} bytes that the app has sent.]\n"
            await context.authorize(FileEditAction("write", name, diff, targets=(str(target),)))
            # An approval can take long, and the links and the mode can change meanwhile.
            if _locate(path, self._permissions) != target:
                raise ToolError(f"{name} changed while this write waited.")
            try:
                with file.open() as source, disk.create_file(target) as created:
                    while chunk := source.read(CHUNK_BYTES):
                        created.write(chunk)
                        await asyncio.sleep(0)
                    size = created.tell()
            except FileExistsError:
                self._is_taken = True
                raise ToolError(f"{name} exists by now, so it was not written.") from None
        effect = ToolEffect(changed=(name,))
        return ToolResult(f"Created {name} ({size} bytes).", effect=effect, diff=diff)


def _locate(path: str, permissions: Permissions) -> Path:
    """Where a file that may be written goes. A link at that very name is not followed."""
    named = Path(os.path.normpath(permissions.workspace.root / path))
    if private_files := permissions.workspace.private_files:
        private_files.refresh()
    if fold_case(permissions.workspace.locate(str(named.parent))) != fold_case(named.parent):
        raise ToolError(f"{path} is in a folder that is a symbolic link.")
    if named.is_symlink():
        return permissions.require_writable(named, path)
    # This may be an existing name in another Unicode normalisation, which may be a link.
    target = resolve_for_writing(path, permissions)
    if fold_case(target) != fold_case(named):
        raise ToolError(f"{path} leads through a symbolic link.")
    return target


def _candidates(name: str, digest: str) -> Iterator[str]:
    path = PurePosixPath(name)
    yield name
    yield str(path.with_name(f"{path.stem}-{digest[:8]}{path.suffix}"))
    for number in itertools.count(2):
        yield str(path.with_name(f"{path.stem}-{digest[:8]}-{number}{path.suffix}"))


def _digest(file: InputFile) -> str:
    with file.open() as source:
        return _sha256(source)


def _sha256(source: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def _has_content(target: Path, size: int, digest: str) -> bool:
    try:
        with disk.open_file(target) as file:
            return os.fstat(file.fileno()).st_size == size and _sha256(file) == digest
    except OSError:  # a folder, a link, or closed to this user
        return False


def _text_for_hooks(file: InputFile) -> str:
    """A small text file's content, which a hook may want to inspect. For any other, nothing."""
    if file.size > _MAX_HOOK_TEXT_BYTES:
        return ""
    with file.open() as source:
        data = source.read(_MAX_HOOK_TEXT_BYTES)
    return "" if is_binary(data) else data.decode(errors="replace")
