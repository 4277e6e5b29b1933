"""The `write` tool: create a file, or replace all of one."""

from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import MASK, Secrets
from soba.tools.files.content import UNDECODED, in_style_of, shown
from soba.tools.files.writer import MASK_REFUSAL, FileWriter, OriginalFile


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    content: str


class WriteTool:
    read_only = False
    spec = ToolSpec(
        "write",
        "Create a file, or replace all of it. Makes missing folders.",
        {
            "type": "object",
            "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
            "required": ["path", "content"],
        },
    )

    def __init__(self, changes: FileWriter, secrets: Secrets) -> None:
        self._changes = changes
        self._secrets = secrets

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        given = msgspec.convert(arguments, _Arguments, strict=False)
        if not given.path or given.path.endswith("/"):
            raise ToolError("`path` must end in a file's name. Its folders are made as needed.")
        original = self._changes.load(given.path)
        if self._changes.is_stale(original):
            raise ToolError(
                f"{given.path} has changed since you read it, so it was not overwritten. "
                "Read it again first."
            )
        self._refuse_placeholders(original, given.content)
        data = in_style_of(original.data, given.content.encode())
        summary = (
            f"{'Replaced' if original.status else 'Created'} {given.path} ({len(data)} bytes)."
        )
        return await self._changes.apply("write", original, data, summary, context)

    def _refuse_placeholders(self, original: OriginalFile, content: str) -> None:
        """Writing back what the model saw in place of some bytes would destroy those bytes."""
        if MASK in content and self._secrets.found_in(shown(original.data)):
            raise ToolError(MASK_REFUSAL)
        if UNDECODED in content:
            literal = original.data.count(UNDECODED.encode())
            if shown(original.data).count(UNDECODED) > literal:
                raise ToolError(
                    f"{original.path} holds bytes that are not UTF-8, which you see as "
                    f"{UNDECODED}. Writing that would destroy them. Use edit on the text around."
                )
