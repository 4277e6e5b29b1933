"""The `edit` tool: make one or several exact replacements in a file, all or none."""

import asyncio
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.core.formatting import plural
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.tools.files.content import line_number, split_bom, with_lf
from soba.tools.files.replacement import Replacement, replace_text, require_editable
from soba.tools.files.updates import MAX_LOADED_BYTES, FileBeforeEdit, FileUpdate
from soba.tools.files.writer import FileWriter

_MAX_EDITS = 200
_MAX_REPORTED_FAILURES = 3
_MAX_LISTED = 10
_TEXT = {"type": "string"}


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    old: str | None = None
    new: str | None = None
    all: bool | None = None
    edits: list[Replacement] | None = None

    def replacements(self) -> list[Replacement]:
        """The replacements of either form. Some models fill the unused form with empty values."""
        if not self.edits:
            if self.old is None or self.new is None:
                missing = "old" if self.old is None else "new"
                raise msgspec.ValidationError(f"Object missing required field `{missing}`")
            return [Replacement(self.old, self.new, self.all)]
        if self.old or self.new or self.all:
            raise ToolError("With `edits`, put `old`, `new` and `all` only inside its items.")
        if len(self.edits) > _MAX_EDITS:
            raise ToolError(f"`edits` has over {_MAX_EDITS} items. Make several calls.")
        return self.edits


class EditTool:
    """The tool that replaces exact text in an existing file."""

    read_only = False
    spec = ToolSpec(
        "edit",
        "Replace text in a file. `old` must match exactly, and only once unless `all`. For "
        "several replacements give `edits` instead: they apply in order, all or none.",
        {
            "type": "object",
            "properties": {
                "path": _TEXT,
                "old": _TEXT,
                "new": _TEXT,
                "all": {"type": "boolean"},
                "edits": {
                    "type": "array",
                    "items": {
                        "type": "object",
                        "properties": {"old": _TEXT, "new": _TEXT, "all": {"type": "boolean"}},
                        "required": ["old", "new"],
                    },
                },
            },
            "required": ["path"],
        },
    )
    short_spec = ToolSpec(
        "edit",
        "Replace text in a file that you have read. "
        "`old` must match exactly, whitespace included, and only once.",
        {
            "type": "object",
            "properties": {
                "path": _TEXT,
                "old": _TEXT,
                "new": _TEXT,
                "all": {"type": "boolean", "description": "Replace every match"},
            },
            "required": ["path", "old", "new"],
        },
    )

    def __init__(self, writer: FileWriter, secrets: Secrets) -> None:
        self._writer = writer
        self._secrets = secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Make each replacement in the result of the one before, and then write the file once."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        replacements = args.replacements()
        original = self._writer.load_existing(args.path)
        require_editable(original)
        try:
            data, where = await self._replace_each(original, replacements, context.max_bytes)
        except ToolError as error:
            if (earlier := self._writer.before_hook(original)) is None:
                raise
            try:
                data, _ = await self._replace_each(
                    replace(original, data=earlier), replacements, context.max_bytes
                )
            except ToolError:
                raise error from None
            where = "as it was before a hook changed it, since `old` matched only that text"
        summary = f"Edited {args.path} {where}."
        return await self._writer.apply("edit", [FileUpdate(original, data)], summary, context)

    async def _replace_each(
        self, original: FileBeforeEdit, replacements: list[Replacement], max_bytes: int
    ) -> tuple[bytes, str]:
        """Make the replacements. The error names more than the first failure, to save turns."""
        if len(replacements) == 1:
            return self._replace(original, original.data, replacements[0], max_bytes // 2)
        data, places, failures = original.data, [], []
        hint_bytes = max_bytes // (2 * _MAX_REPORTED_FAILURES)
        for number, replacement in enumerate(replacements, 1):
            try:
                data, where = self._replace(original, data, replacement, hint_bytes)
                places.append(where)
            except ToolError as error:
                failures.append(f"Edit {number} of {len(replacements)}: {error}")
            if len(data) > 2 * MAX_LOADED_BYTES:
                raise ToolError(f"That is too much to replace at once in {original.path}.")
            if len(failures) == _MAX_REPORTED_FAILURES:
                break
            await asyncio.sleep(0)
        if failures:
            heading = "Nothing was changed. Correct what follows, and send all the edits again."
            raise ToolError("\n".join([heading, *failures]))
        more = ", ..." if len(places) > _MAX_LISTED else ""
        return data, f"with {plural(len(places), 'edit')}: {', '.join(places[:_MAX_LISTED])}{more}"

    def _replace(
        self, original: FileBeforeEdit, data: bytes, replacement: Replacement, hint_bytes: int
    ) -> tuple[bytes, str]:
        """Return the data after one replacement, and a phrase that says where it was made."""
        path = original.path
        if original.is_named_notebook:
            from soba.tools.files.notebook_editing import NotebookSources

            if notebook := NotebookSources.parse(data):
                return notebook.replace(path, replacement, self._secrets, hint_bytes)
        changed, offsets = replace_text(path, data, replacement, self._secrets, hint_bytes)
        if len(offsets) > 1:
            return changed, f"in {len(offsets)} places"
        return changed, f"at line {line_number(with_lf(split_bom(data)[1]), offsets[0])}"
