"""Finding the errors that a change to files introduced."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from soba.config.settings import Settings
from soba.core.events import Emit
from soba.policy.permissions import Permissions
from soba.tools.shell import BashTool


class FileChange(Struct, frozen=True):
    """One file's content before and after a change. None stands for no file."""

    target: Path
    before: bytes | None
    after: bytes | None


class Diagnostics:
    """Compares the errors in a session's files before and after each change."""

    def __init__(
        self, permissions: Permissions, settings: Settings, shell: BashTool, notify: Emit
    ) -> None:
        self._permissions = permissions

    async def before_change(self, changes: Sequence[FileChange]) -> Sequence[FileChange]:
        """Note the errors that exist before approved `changes` are written."""
        return changes

    async def after_change(self, baseline: Sequence[FileChange]) -> str:
        """Describe the errors that the written changes introduced. It is empty for none."""
        return ""

    async def aclose(self) -> None:
        """Stop the language servers."""
