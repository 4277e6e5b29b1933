"""The tools that read and change files."""

from collections.abc import Sequence

from soba.config.settings import ToolLimits
from soba.core.messages import Message
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.tools.diagnostics import Diagnostics
from soba.tools.files.edit import EditTool
from soba.tools.files.read import ReadTool
from soba.tools.files.seen import SeenFiles
from soba.tools.files.write import WriteTool
from soba.tools.files.writer import FileWriter

__all__ = ["EditTool", "ReadTool", "WriteTool", "file_tools"]


def file_tools(
    permissions: Permissions,
    limits: ToolLimits,
    secrets: Secrets,
    diagnostics: Diagnostics,
    history: Sequence[Message] = (),
) -> tuple[ReadTool, WriteTool, EditTool]:
    """Create one session's `read`, `write` and `edit` tools.

    They share a record of the files that the model has seen. `history` is the conversation's own
    list of messages, which already has some if the session is resumed.
    """
    seen = SeenFiles(permissions.workspace, history)
    writer = FileWriter(permissions, seen, diagnostics)
    return (
        ReadTool(permissions, limits, seen),
        WriteTool(writer, secrets),
        EditTool(writer, secrets),
    )
