"""What a session lends to an agent runtime, which may not reach files or the shell by itself."""

from collections.abc import Sequence

from soba.config.settings import Mode
from soba.core.messages import AgentThread
from soba.core.protocols import ToolProtocol
from soba.policy.command_rules import program_names
from soba.session.session_log import SessionLog
from soba.session.toolbox import Toolbox


class SessionHost:
    def __init__(self, toolbox: Toolbox, transcript: SessionLog, instructions: str) -> None:
        workspace = toolbox.workspace
        self.workspace = workspace.root
        self.temp = workspace.temp
        self.added = workspace.added
        self.hidden = workspace.hidden
        self.locked = workspace.locked
        self.confined = workspace.confined
        self._planted = toolbox.shell.planted
        self.instructions = instructions
        self.readable = toolbox.permissions.readable
        self.writable = toolbox.permissions.writable
        self.keep_thread = transcript.keep_thread
        self._toolbox = toolbox
        self._transcript = transcript

    @property
    def mode(self) -> Mode:
        return self._toolbox.permissions.mode

    @property
    def environment(self) -> dict[str, str]:
        return self._toolbox.shell.lent_environment()

    @property
    def thread(self) -> AgentThread | None:
        return self._transcript.thread

    def app_tools(self) -> Sequence[ToolProtocol]:
        return self._toolbox.lent()

    def question(self, command: str, leaving: str | None) -> str | None:
        planted = self.planted(command, leaving)
        return self._toolbox.shell.rules.question(command, self.mode, leaving, planted)

    def planted(self, command: str, leaving: str | None) -> list[str]:
        return (
            self._planted.among(program_names(command)) if leaving and self.mode != "full" else []
        )

    def accept_planted(self) -> None:
        self._planted.accept()

    async def watch(self) -> None:
        if self.mode != "read-only":
            self._toolbox.tracker.unattended = True
            await self._toolbox.tracker.before()

    async def changes(self) -> tuple[str, ...]:
        return await self._toolbox.tracker.after()
