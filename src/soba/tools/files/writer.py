"""The steps that `write` and `edit` share: load a file, get approval, replace it."""

import os
from pathlib import Path

from msgspec import Struct

from soba.core.actions import FileEditAction
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult
from soba.core.secrets import MASK, Secrets
from soba.policy.permissions import Permissions
from soba.tools.files import disk
from soba.tools.files.content import crlf_note
from soba.tools.files.diff import unified_diff
from soba.tools.files.missing_file import explain_missing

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


class FileWriter:
    """Loads and replaces files for the `write` and `edit` tools, subject to the permissions."""

    def __init__(self, permissions: Permissions, secrets: Secrets, seen: disk.SeenFiles) -> None:
        self._permissions = permissions
        self._secrets = secrets
        self._seen = seen

    def load(self, path: str) -> FileBeforeEdit:
        """Read a file that is about to be changed, and that need not exist yet.

        Raises ToolError if the model may not change it.
        """
        target = self._permissions.writable(self._permissions.workspace.expand_tmpdir(path))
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

    def is_stale(self, original: FileBeforeEdit) -> bool:
        """Whether the file has changed since the model read or wrote it."""
        known = self._seen.get(original.target)
        return known is not None and original.version not in (None, known)

    async def apply(
        self, tool: str, original: FileBeforeEdit, data: bytes, summary: str, context: ToolContext
    ) -> ToolResult:
        """Replace the file with `data`, once that is approved and if it is still `original`."""
        name = self._permissions.workspace.display(original.target)
        if original.status and original.fully_loaded and data == original.data:
            return ToolResult(f"{name} already has that content.{crlf_note(data)}")
        before = original.data if original.status else None
        diff = self._secrets.scrub(unified_diff(name, before, data, whole=original.fully_loaded))
        await context.authorize(FileEditAction(tool, name, diff, targets=(str(original.target),)))

        # An approval can take long, and the file, its links and the mode can all change meanwhile.
        current = self.load(original.path)
        if (current.target, current.version) != (original.target, original.version):
            raise ToolError(
                f"{original.path} changed while this {tool} waited, so it was not applied. "
                "Read the file again."
            )
        with disk.translate_os_errors(tool, original.path):
            version = disk.write_atomically(current.target, data, current.status)
        # Editing one part of a stale file does not show the model what changed in the others.
        if not self.is_stale(current):
            self._seen[current.target] = version
        return ToolResult(
            summary,
            effect=ToolEffect(changed=(name,), version=self._seen.get(current.target)),
            diff=diff,
        )
