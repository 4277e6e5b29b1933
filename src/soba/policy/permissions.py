"""The permission mode, which the file tools and the shell both obey."""

from dataclasses import dataclass
from pathlib import Path

from soba.config.settings import Mode
from soba.core.approvals import edit_request
from soba.core.protocols import ToolContext
from soba.sandbox.workspace import Workspace


@dataclass
class Permissions:
    """`mode` can change during a session, so tools look at it on every call."""

    workspace: Workspace
    mode: Mode

    def readable(self, path: str) -> Path:
        return (self.workspace.locate if self.mode == "full" else self.workspace.readable)(path)

    def writable(self, path: str) -> Path:
        return (self.workspace.locate if self.mode == "full" else self.workspace.writable)(path)

    async def approve_edit(self, tool: str, path: str, diff: str, context: ToolContext) -> None:
        if self.mode == "ask":
            await context.require(edit_request(tool, path, diff))
