"""Tool calls as the protocol's updates."""

import os
import uuid
from pathlib import Path
from typing import Any

from acp import schema

from soba.acp import diffs
from soba.core import formatting
from soba.core.approvals import ApprovalRequest
from soba.core.events import ToolFinished
from soba.core.markdown import code_block
from soba.core.text import escape_control_characters, strip_control_characters

_KINDS: dict[str, schema.ToolKind] = {
    "read": "read",
    "write": "edit",
    "edit": "edit",
    "apply_patch": "edit",
    "search": "search",
    "grep": "search",
    "glob": "search",
    "recall": "search",
    "bash": "execute",
    "web_fetch": "fetch",
    "web_search": "fetch",
    "plan": "think",
}
_MAX_LIVE_OUTPUT_CHARACTERS = 4000
"""Each update replaces the one before, so it carries only the end of the output."""


class ToolCallView:
    """Builds the updates that show one tool call in an editor, from its start to its result."""

    def __init__(self, name: str, arguments: dict[str, Any], workspace: Path) -> None:
        self._id = uuid.uuid4().hex  # a model's own ids can repeat within a session
        self._name, self._arguments, self._workspace = name, arguments, workspace
        self._kind = _KINDS.get(name.lower(), "other")
        self._path = arguments.get("path") or arguments.get("file_path")
        self._output = ""
        if self._path and self._kind in ("read", "edit"):  # Claude Code's `file_path` counts too
            subject = self._path
        else:
            subject = formatting.call_subject(name.lower(), arguments)
        is_command = self._kind == "execute" and subject
        self._title = formatting.one_line(f"{subject}" if is_command else f"{name} {subject}", 200)

    def started(self) -> schema.ToolCallStart:
        """Build the update that announces the call, with the file that it concerns."""
        locations = None
        if isinstance(self._path, str):
            line = self._arguments.get("offset")
            path = os.path.normpath(self._workspace / self._path)
            line = line if isinstance(line, int) and 0 < line < 2**32 else None
            locations = [schema.ToolCallLocation(path=path, line=line)]
        return schema.ToolCallStart(
            tool_call_id=self._id,
            title=self._title,
            name=self._name,
            kind=self._kind,
            status="in_progress",
            locations=locations,
            raw_input=self._arguments,
        )

    def permission_request(self, request: ApprovalRequest) -> schema.ToolCallUpdate:
        """Describe the call for a permission request.

        The title may be cut short, so the content has all of what is to be allowed.
        """
        shown = self._diff_fields(request.diff)
        subject = (
            ""
            if shown["content"]
            else f"\n\n{code_block(escape_control_characters(request.subject))}"
        )
        shown["content"].insert(
            0, _markdown_content(escape_control_characters(request.reason) + subject)
        )
        return schema.ToolCallUpdate(
            tool_call_id=self._id,
            title=self._title,
            kind=self._kind,
            status="pending",
            raw_input=self._arguments,
            **shown,
        )

    def allowed(self) -> schema.ToolCallProgress:
        """Build the update that marks the call as running again, once it is approved."""
        return schema.ToolCallProgress(tool_call_id=self._id, status="in_progress")

    def output_received(self, text: str) -> schema.ToolCallProgress:
        """Add `text` to the live output, and build the update that shows the end of that."""
        self._output = (self._output + text)[-_MAX_LIVE_OUTPUT_CHARACTERS:]
        return schema.ToolCallProgress(tool_call_id=self._id, content=[_code_content(self._output)])

    def finished(self, result: ToolFinished) -> schema.ToolCallProgress:
        """Build the final update, with the call's diff or else its output."""
        shown = self._diff_fields(result.diff)
        if not shown["content"]:
            shown = {"content": [_code_content(result.text)]}
        if result.exit_code is not None:
            shown["raw_output"] = {"exit_code": result.exit_code}
        failed = result.is_error or result.exit_code
        return schema.ToolCallProgress(
            tool_call_id=self._id, status="failed" if failed else "completed", **shown
        )

    def _diff_fields(self, diff: str) -> dict[str, Any]:
        parts = list(diffs.parse(diff, self._workspace))
        hunks = [part for part in parts if isinstance(part, diffs.DiffHunk)]
        notes = "".join(part for part in parts if isinstance(part, str))
        content = [
            schema.FileEditToolCallContent(path=hunk.path, old_text=hunk.old, new_text=hunk.new)
            for hunk in hunks
        ]
        places = [schema.ToolCallLocation(path=hunk.path, line=hunk.line) for hunk in hunks]
        return {
            "content": [*content, _code_content(notes)] if notes.strip() else content,
            "locations": places or None,
        }


def _code_content(text: str) -> schema.ContentToolCallContent:
    return _markdown_content(code_block(strip_control_characters(text)))


def _markdown_content(markdown: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=markdown))
