"""The `write` tool: create a file, or replace all of one."""

from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import MASK, Secrets
from soba.tools.files.content import UNDECODED, display_text, match_bom_and_newlines
from soba.tools.files.encoding import require_same_encoding
from soba.tools.files.writer import MASK_REFUSAL, FileBeforeEdit, FileWriter


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    content: str


class WriteTool:
    """The tool that creates a file or replaces its whole content."""

    read_only = False
    spec = ToolSpec(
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
        data = match_bom_and_newlines(original.data, args.content.encode())
        if not original.has_content(data):
            # Reading the file would not lift the first two refusals, so they come first.
            self._refuse_placeholders(original, args.content)
            require_same_encoding(args.path, original.data, data, whole=original.fully_loaded)
            self._writer.require_seen(original)
        summary = f"{'Replaced' if original.status else 'Created'} {args.path} ({len(data)} bytes)."
        return await self._writer.apply("write", original, data, summary, context)

    def _refuse_placeholders(self, original: FileBeforeEdit, content: str) -> None:
        """Refuse content that would replace a key or invalid UTF-8 with its placeholder."""
        if MASK in content and self._secrets.found_in(display_text(original.data)):
            raise ToolError(MASK_REFUSAL)
        if UNDECODED in content:
            literal = original.data.count(UNDECODED.encode())
            if display_text(original.data).count(UNDECODED) > literal:
                raise ToolError(
                    f"{original.path} holds bytes that are not UTF-8, which you see as "
                    f"{UNDECODED}. Writing that would destroy them. Use edit on the text around."
                )
