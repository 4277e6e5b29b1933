"""The steps that the editing tools share: load files, get approval, replace them."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from soba.core.actions import FileEditAction
from soba.core.errors import ToolError
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult
from soba.core.secrets import MASK
from soba.policy.permissions import Permissions
from soba.tools.diagnostics import Diagnostics
from soba.tools.files import disk
from soba.tools.files.content import crlf_note, display_text, split_bom
from soba.tools.files.diff import unified_diff
from soba.tools.files.missing_file import explain_missing
from soba.tools.files.paths import is_link, resolve_for_writing
from soba.tools.files.seen import SeenFiles
from soba.tools.files.updates import MAX_LOADED_BYTES, FileBeforeEdit, FileUpdate, write_updates

MASK_REFUSAL = (
    f"The file holds a key, which you see as {MASK}. That is not its real text, so nothing was "
    "changed. Use edit, with `old` and `new` that leave the key out."
)


class FileWriter:
    """Loads and replaces files for the editing tools, subject to the permissions."""

    def __init__(self, permissions: Permissions, seen: SeenFiles, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._permissions = permissions
        self._seen = seen

    def load(self, path: str) -> FileBeforeEdit:
        """Read a file that is about to be changed, and that need not exist yet.

        Raises ToolError if the model may not change it.
        """
        target = resolve_for_writing(path, self._permissions)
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

    def before_hook(self, original: FileBeforeEdit) -> bytes | None:
        """The file as the model left it, if a hook has rewritten it since and nothing else has.

        An edit whose old text a formatter has rewritten is made on that, and formatted again.
        """
        return self._seen.before_hook(original.target, original.version)

    def refuse_link(self, path: str) -> None:
        """Raise ToolError if `path` is a symbolic link: removing it would remove its target."""
        if is_link(path, self._permissions):
            raise ToolError(f"{path} is a symbolic link. To delete or move it, use bash.")

    def require_seen(self, original: FileBeforeEdit) -> None:
        """Raise ToolError if replacing the whole file would lose what the model has not seen."""
        path, target, version = original.path, original.target, original.version
        known = self._seen.version(target)
        if version is None or self.is_seen(original):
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

    def is_seen(self, original: FileBeforeEdit) -> bool:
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
        self, tool: str, updates: Sequence[FileUpdate], summary: str, context: ToolContext
    ) -> ToolResult:
        """Make all of the updates or none, once they are approved and if no file has changed."""
        display = self._permissions.workspace.display
        if not (needed := [update for update in updates if update.changes_file]):
            return self._nothing_to_change(updates)
        names = tuple(display(update.original.target) for update in needed)
        targets = tuple(str(update.original.target) for update in needed)
        diff = self._diff(needed)
        await context.authorize(FileEditAction(tool, ", ".join(names), diff, targets=targets))
        baseline = await self._diagnostics.before_change([update.as_change() for update in needed])

        # An approval can take long, and a file, its links and the mode can all change meanwhile.
        needed = [
            replace(update, original=self._reload(update.original, tool)) for update in needed
        ]
        # An edit does not show the model the rest of a file that is unread, or has changed since.
        known = [
            update.is_known or self.is_seen(update.moved_from or update.original)
            for update in needed
        ]
        versions = write_updates(needed, tool)
        for update, version, is_known in zip(needed, versions, known, strict=True):
            if version and is_known:
                self._seen.record(update.original.target, version)
        version = self._seen.version(needed[0].original.target) if len(needed) == 1 else None
        errors = await self._diagnostics.after_change(baseline)
        return ToolResult(
            f"{summary}\n{errors}" if errors else summary,
            effect=ToolEffect(changed=names, version=version),
            diff=diff,
        )

    def _nothing_to_change(self, updates: Sequence[FileUpdate]) -> ToolResult:
        lines = []
        for update in updates:
            original = update.original
            if original.version:
                if update.is_known:
                    self._seen.record(original.target, original.version)
                name = self._permissions.workspace.display(original.target)
                lines.append(f"{name} already has that content.{crlf_note(original.data)}")
        return ToolResult("\n".join(lines) or "That changes nothing.")

    def _diff(self, updates: Sequence[FileUpdate]) -> str:
        """One diff for each file. A move to a new name is one diff, with both names."""
        display = self._permissions.workspace.display
        diffs, moved = [], {update.source.target for update in updates if update.is_rename}
        for update in updates:
            source, target = update.source, update.original.target
            if update.data is not None or target not in moved:
                before = source.data if source.status else None
                names = display(source.target), display(target)
                diffs.append(unified_diff(*names, before, update.data, whole=source.fully_loaded))
        return "".join(diffs)

    def _reload(self, original: FileBeforeEdit, tool: str) -> FileBeforeEdit:
        current = self.load(original.path)
        if (current.target, current.version) != (original.target, original.version):
            raise ToolError(
                f"{original.path} changed while this {tool} waited, so it was not applied. "
                "Read the file again."
            )
        return current
