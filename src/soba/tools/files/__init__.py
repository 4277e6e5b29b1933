"""The tools that read and change files."""

from collections.abc import Iterable

from soba.config.settings import ToolLimits
from soba.core.messages import ToolEffect
from soba.core.secrets import Secrets
from soba.policy.permissions import Permissions
from soba.tools.files.disk import FileVersion, SeenFiles
from soba.tools.files.edit import EditTool
from soba.tools.files.read import ReadTool
from soba.tools.files.write import WriteTool
from soba.tools.files.writer import FileWriter

__all__ = ["EditTool", "ReadTool", "WriteTool", "file_tools"]


def file_tools(
    permissions: Permissions,
    limits: ToolLimits,
    secrets: Secrets,
    earlier: Iterable[ToolEffect] = (),
) -> tuple[ReadTool, WriteTool, EditTool]:
    """Create one session's `read`, `write` and `edit` tools.

    They share a record of the file versions that the model has seen, which starts from the effects
    of a resumed session's `earlier` calls.
    """
    seen: SeenFiles = {
        permissions.workspace.root / (effect.read or effect.changed[0]): FileVersion(
            *effect.version
        )
        for effect in earlier
        if effect.version and (effect.read or effect.changed)
    }
    writer = FileWriter(permissions, secrets, seen)
    return (
        ReadTool(permissions, limits, seen),
        WriteTool(writer, secrets),
        EditTool(writer, secrets),
    )
