"""The `write` tool: create a file, or replace all of one."""

from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import MASK, Secrets
from soba.tools.files.content import UNDECODED, display_text, match_bom_and_newlines
from soba.tools.files.encoding import require_same_encoding
from soba.tools.files.updates import FileBeforeEdit, FileUpdate
from soba.tools.files.writer import MASK_REFUSAL, FileWriter


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    content: str


class WriteTool:
    """The tool that creates a file or replaces its whole content."""

    read_only = False
    spec = short_spec = ToolSpec(
        "write",
        "Create a file, or replace all of one you have read. Makes missing folders.",
        {
            "type": "object",
            "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
            "required": ["path", "content"],
        },
    )

    def __init__(self, writer: FileWriter, secrets: Secrets) -> None:
        self._writer = writer
        self._secrets = secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Write the file, unless that would lose unseen content or change its encoding."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        if not args.path or args.path.endswith("/"):
            raise ToolError("`path` must end in a file's name. Its folders are made as needed.")
        original = self._writer.load(args.path)
        update = prepare_write(self._writer, self._secrets, original, args.content)
        verb = "Replaced" if original.status else "Created"
        summary = f"{verb} {args.path} ({len(update.data or b'')} bytes)."
        return await self._writer.apply("write", [update], summary, context)


def prepare_write(
    writer: FileWriter,
    secrets: Secrets,
    original: FileBeforeEdit,
    content: str,
    *,
    deleted: bool = False,
) -> FileUpdate:
    """Plan to replace all of a file with `content`, or raise ToolError if that would damage it.

    If the same call has `deleted` the file, the model has chosen to lose its text and its encoding.
    """
    data = match_bom_and_newlines(original.data, content.encode())
    if not original.has_content(data):
        # Reading the file would not lift the other refusals, so they come first.
        _refuse_placeholders(original, content, secrets)
        if not deleted:
            _protect_notebook(writer, original, data)
            require_same_encoding(original.path, original.data, data, whole=original.fully_loaded)
            writer.require_seen(original)
    return FileUpdate(original, data, is_known=True)


def _protect_notebook(writer: FileWriter, original: FileBeforeEdit, data: bytes) -> None:
    """Refuse to replace a notebook with other text, or to lose the parts that `read` leaves out."""
    if not original.is_named_notebook:
        return
    from soba.tools.files.notebook_editing import NotebookSources, require_notebook

    if NotebookSources.parse(original.data):
        require_notebook(original.path, data)
        if not writer.is_seen(original):
            raise ToolError(
                f"{original.path} has metadata and outputs that read does not show, so it was not "
                "overwritten. Edit its cells, or to start again, delete it first."
            )


def _refuse_placeholders(original: FileBeforeEdit, content: str, secrets: Secrets) -> None:
    """Refuse content that would replace a key or invalid UTF-8 with its placeholder."""
    if MASK in content and secrets.found_in(display_text(original.data)):
        raise ToolError(MASK_REFUSAL)
    if UNDECODED in content:
        literal = original.data.count(UNDECODED.encode())
        if display_text(original.data).count(UNDECODED) > literal:
            raise ToolError(
                f"{original.path} holds bytes that are not UTF-8, which you see as "
                f"{UNDECODED}. Writing that would destroy them. Use edit on the text around."
            )
