"""The `apply_patch` tool: add, update, move and delete files, all or none."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.core.errors import ToolError, ToolRefused
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.tools.files.notebook_editing import NotebookSources
from soba.tools.files.patch_hunks import apply_hunks
from soba.tools.files.patch_parser import FilePatch, parse_patch
from soba.tools.files.replacement import require_editable
from soba.tools.files.updates import MAX_LOADED_BYTES, FileBeforeEdit, FileUpdate
from soba.tools.files.write import prepare_write
from soba.tools.files.writer import FileWriter

_MAX_FILES = 200
_MAX_HUNKS = 1000
_MAX_REPORTED_FAILURES = 3


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    patch: str


class ApplyPatchTool:
    """The tool that changes several files by one patch, in place of `edit`."""

    read_only = False
    spec = short_spec = ToolSpec(
        "apply_patch",
        "Change files, all or none. Give about 3 lines of context. Format:\n*** Begin Patch\n"
        "*** Update File: a.py\n*** Move to: b.py (optional)\n@@ def enclosing():\n context\n"
        "-old\n+new\n*** Add File: c.py\n+line\n*** Delete File: d.py\n*** End Patch",
        {"type": "object", "properties": {"patch": {"type": "string"}}, "required": ["patch"]},
    )

    def __init__(self, writer: FileWriter, secrets: Secrets) -> None:
        self._writer = writer
        self._secrets = secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Work out every file's new content in memory, and then write them together."""
        files = parse_patch(msgspec.convert(arguments, _Arguments).patch)
        if len(files) > _MAX_FILES or sum(len(file.hunks) for file in files) > _MAX_HUNKS:
            raise ToolError(f"A patch has at most {_MAX_FILES} files and {_MAX_HUNKS} hunks.")
        plan = _PatchPlan(self._writer, self._secrets, context.max_bytes // 6)
        done, failures = [], []
        for file in files:
            try:
                done.append(plan.add(file))
            except ToolError as error:
                failures.append(error)
            if len(failures) == _MAX_REPORTED_FAILURES:
                break
            await asyncio.sleep(0)
        if failures:
            heading = "Nothing was changed. Correct what follows, and send the whole patch again."
            message = "\n".join([heading, *map(str, failures)])
            if any(isinstance(failure, ToolRefused) for failure in failures):
                raise ToolRefused(message)
            raise ToolError(message)
        updates = list(plan.updates.values())
        return await self._writer.apply(self.spec.name, updates, "\n".join(done), context)


class _PatchPlan:
    """The files as a patch would leave them. Each part of it sees what the earlier ones did."""

    def __init__(self, writer: FileWriter, secrets: Secrets, hint_bytes: int) -> None:
        self._writer = writer
        self._secrets = secrets
        self._hint_bytes = hint_bytes
        self.updates: dict[Path, FileUpdate] = {}

    def add(self, file: FilePatch) -> str:
        """Plan one file's part of the patch, and return the line that reports it."""
        if file.action == "Add":
            self._create(file)
            return f"Added {file.path}."
        current = self._current(file.path)
        if current.data is None:
            self._writer.load_existing(file.path)
            raise ToolError(f"{file.path} was deleted or moved earlier in the patch.")
        if file.action == "Delete":
            self._remove(file.path, current)
            return f"Deleted {file.path}."
        if file.hunks:
            require_editable(replace(current.original, data=current.data))
            current = replace(current, data=self._patched(file, current.original, current.data))
        destination = self._current(file.move_to or file.path)
        if destination.original.target == current.original.target:
            self._keep(current)
            return f"Updated {file.path}."
        if destination.data is not None:
            raise ToolError(f"{file.move_to} already exists. To replace it, delete it first.")
        self._remove(file.path, current)
        source = current.moved_from or (current.original if current.original.status else None)
        self._keep(replace(current, original=destination.original, moved_from=source))
        return f"Moved {file.path} to {file.move_to}."

    def _current(self, path: str) -> FileUpdate:
        if path.endswith("/"):
            raise ToolError(f"{path} must end in a file's name. Its folders are made as needed.")
        original = self._writer.load(path)
        unchanged = FileUpdate(original, original.data if original.status else None)
        return self.updates.get(original.target, unchanged)

    def _keep(self, update: FileUpdate) -> None:
        self.updates[update.original.target] = update

    def _create(self, file: FilePatch) -> None:
        content = "".join(f"{line[1:]}\n" for hunk in file.hunks for line in hunk.lines)
        current = self._current(file.path)
        if current.original.target in self.updates and current.data is not None:
            raise ToolError(f"{file.path} is added after the patch has already changed it.")
        deleted = current.data is None
        self._keep(
            prepare_write(self._writer, self._secrets, current.original, content, deleted=deleted)
        )

    def _remove(self, path: str, current: FileUpdate) -> None:
        self._writer.refuse_link(path)
        if not current.original.fully_loaded:  # it could not be put back if another file failed
            raise ToolError(f"{path} is over {MAX_LOADED_BYTES >> 20} MiB. Use bash.")
        self._keep(FileUpdate(current.original, None))

    def _patched(self, file: FilePatch, original: FileBeforeEdit, data: bytes) -> bytes:
        def patch(text: bytes) -> bytes:
            return apply_hunks(file.path, text, file.hunks, self._secrets, self._hint_bytes)

        if original.is_named_notebook and (notebook := NotebookSources.parse(data)):
            return notebook.patch(file.path, patch)
        try:
            return patch(data)
        except ToolError:
            if data == original.data and (earlier := self._writer.before_hook(original)):
                with suppress(ToolError):
                    return patch(earlier)
            raise
