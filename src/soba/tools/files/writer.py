"""The steps that `write` and `edit` share: load a file, get approval, replace it."""

import os
from pathlib import Path
from typing import Literal

from msgspec import Struct

from soba.core.actions import FileEditAction
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult
from soba.core.secrets import MASK
from soba.policy.permissions import Permissions
from soba.tools.diagnostics import Diagnostics, FileChange
from soba.tools.files import disk
from soba.tools.files.content import crlf_note, display_text, split_bom
from soba.tools.files.diff import unified_diff
from soba.tools.files.missing_file import explain_missing
from soba.tools.files.paths import resolve_tool_path
from soba.tools.files.seen import SeenFiles

MAX_LOADED_BYTES = 8 << 20
"""The maximum number of bytes of one file that are loaded into memory."""

MASK_REFUSAL = (
    f"The file holds a key, which you see as {MASK}. That is not its real text, so nothing was "
    "changed. Use edit, with `old` and `new` that leave the key out."
)


class FileBeforeEdit(Struct, frozen=True):
    """A file before a change. If it does not exist, it has no `status` and no `version`."""

    path: str
    """The path as the model gave it. `target` is the resolved one."""
    target: Path
    data: bytes = b""
    status: os.stat_result | None = None
    version: disk.FileVersion | None = None

    @property
    def fully_loaded(self) -> bool:
        """Whether `data` is all of the file."""
        return self.status is None or self.status.st_size <= MAX_LOADED_BYTES

    def has_content(self, data: bytes) -> bool:
        """Whether the file exists and holds exactly `data`."""
        return self.status is not None and self.fully_loaded and data == self.data


class FileWriter:
    """Loads and replaces files for the `write` and `edit` tools, subject to the permissions."""

    def __init__(self, permissions: Permissions, seen: SeenFiles, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._permissions = permissions
        self._seen = seen

    def load(self, path: str) -> FileBeforeEdit:
        """Read a file that is about to be changed, and that need not exist yet.

        Raises ToolError if the model may not change it.
        """
        target = resolve_tool_path(path, self._permissions.workspace, self._permissions.writable)
        with disk.translate_os_errors("change", path):
            try:
                with disk.open_file(target) as file:
                    status = os.fstat(file.fileno())
                    data = file.read(min(status.st_size, MAX_LOADED_BYTES)) or b""
            except FileNotFoundError:
                return FileBeforeEdit(path, target)
        return FileBeforeEdit(path, target, data, status, disk.FileVersion.of(data, status))

    def load_existing(self, path: str) -> FileBeforeEdit:
        """Read a file as `load` does, but raise ToolError if it does not exist."""
        original = self.load(path)
        if original.status is None:
            why = explain_missing(path, original.target, self._permissions)
            raise ToolError(f"{why}\nTo find which file has the text, use search.")
        return original

    def require_seen(self, original: FileBeforeEdit) -> None:
        """Raise ToolError if replacing the whole file would lose what the model has not seen."""
        path, target, version = original.path, original.target, original.version
        known = self._seen.version(target)
        if version is None or self._is_seen(original):
            return
        if (line := self._seen.first_unread_line(target, version)) > 1:
            raise ToolError(
                f"You have read only part of {path}, so it was not overwritten. Use edit, or read "
                f"the rest first (offset={line}). To discard the rest, delete the file with bash."
            )
        if known:
            raise ToolError(
                f"{path} has changed since you read it, so it was not overwritten. "
                "Read it again first."
            )
        raise ToolError(
            f"{path} already exists and you have not read all of it, so it was not overwritten. "
            "Read it first, then use edit or write."
        )

    def _is_seen(self, original: FileBeforeEdit) -> bool:
        """Whether the model knows the file as it is, or it is blank or in the temp folder."""
        if known := self._seen.version(original.target):
            return known == original.version
        if original.target.is_relative_to(self._permissions.workspace.temp):
            return True
        if len(original.data) > disk.HEAD_BYTES:  # not worth decoding: no message is this long
            return False
        text = display_text(split_bom(original.data)[1])
        return not text.strip() or self._seen.is_in_conversation(original.target, text)

    async def apply(
        self,
        tool: Literal["write", "edit"],
        original: FileBeforeEdit,
        data: bytes,
        summary: str,
        context: ToolContext,
    ) -> ToolResult:
        """Replace the file with `data`, once that is approved and if it is still `original`."""
        name = self._permissions.workspace.display(original.target)
        if original.version and original.has_content(data):
            if tool == "write":
                self._seen.record(original.target, original.version)
            return ToolResult(f"{name} already has that content.{crlf_note(data)}")
        before = original.data if original.status else None
        diff = unified_diff(name, before, data, whole=original.fully_loaded)
        await context.authorize(FileEditAction(tool, name, diff, targets=(str(original.target),)))
        change = FileChange(original.target, before, data)
        baseline = await self._diagnostics.before_change([change])

        # An approval can take long, and the file, its links and the mode can all change meanwhile.
        current = self.load(original.path)
        if (current.target, current.version) != (original.target, original.version):
            raise ToolError(
                f"{original.path} changed while this {tool} waited, so it was not applied. "
                "Read the file again."
            )
        with disk.translate_os_errors(tool, original.path):
            version = disk.write_file(current.target, data, current.status)
        # An edit does not show the model the rest of a file that is unread, or has changed since.
        if tool == "write" or self._is_seen(current):
            self._seen.record(current.target, version)
        errors = await self._diagnostics.after_change(baseline)
        return ToolResult(
            f"{summary}\n{errors}" if errors else summary,
            effect=ToolEffect(changed=(name,), version=self._seen.version(current.target)),
            diff=diff,
        )
