"""What a runtime is handed for one run, and what it hands back."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from soba.config.settings import Mode
from soba.core.events import Emit, UsageReported
from soba.core.messages import AgentThread
from soba.core.protocols import ModelRequest, ToolProtocol, Toolset
from soba.core.results import Result, RunError, RunStatus, Usage
from soba.core.secrets import Secrets
from soba.engine.approvals import Approvals
from soba.engine.conversation import Conversation


class RunLimits(Struct, frozen=True):
    """Zero is unlimited."""

    turns: int = 0
    stalled_turns: int = 0
    cost: float = 0


@dataclass
class UsageTotals:
    """A run's tokens and cost so far. One request of unknown cost makes the total unknown."""

    usage: Usage = Usage()  # noqa: RUF009 (it is frozen)
    cost: float | None = 0.0

    def add(self, report: UsageReported | Result) -> None:
        self.usage += report.usage
        self.cost = None if self.cost is None or report.cost is None else self.cost + report.cost


class AgentContext(Protocol):
    """What an agent runtime may use of the session. Soba's own loop has its toolset instead."""

    workspace: Path
    temp: Path
    added: tuple[Path, ...]
    hidden: tuple[Path, ...]
    """What no tool or command may read."""
    locked: tuple[Path, ...]
    """Files that no tool or command may write."""
    confined: bool
    """The run is routed, and gets nothing of the owner's beyond its grant."""
    instructions: str
    """The project's and the user's, as the agent does not load the workspace's own."""

    @property
    def mode(self) -> Mode: ...

    @property
    def environment(self) -> dict[str, str]:
        """All the variables that a command starts with."""

    @property
    def thread(self) -> AgentThread | None: ...

    @property
    def keep_thread(self) -> Callable[[AgentThread], None]: ...

    @property
    def readable(self) -> Callable[[str], Path]:
        """Resolves a path, or raises ToolError if the file tools could not read it."""

    @property
    def writable(self) -> Callable[[str], Path]: ...

    def app_tools(self) -> Sequence[ToolProtocol]: ...

    def question(self, command: str, leaving: str | None) -> str | None:
        """Why a command must ask, if it must. Raises ToolError for one that is denied."""

    def planted(self, command: str, leaving: str | None) -> list[str]:
        """The programs in writable folders that it may run with no sandbox."""

    def accept_planted(self) -> None:
        """The user has seen them, and allowed the command."""

    async def watch(self) -> None:
        """From now on, count all that changes in the workspace as the run's."""

    async def changes(self) -> tuple[str, ...]:
        """The paths that have changed since the last look."""


class RunContext(Struct, frozen=True, kw_only=True):
    system: str
    conversation: Conversation
    """It ends with the run's prompt."""
    toolset: Toolset
    approvals: Approvals
    bounds: RunLimits
    meter: UsageTotals
    """Kept up to date with the `usage` events that pass through `emit`."""
    secrets: Secrets
    emit: Emit
    host: AgentContext | None = None
    may_go_on: "Callable[[], Awaitable[RunOutcome | None]] | None" = None
    """Asked before each turn, for a bound that others share. An Ending stops the run."""

    def request(self) -> ModelRequest:
        specs = [tool.spec for tool in self.toolset()]
        return ModelRequest(self.system, self.conversation.messages, specs)


class RunOutcome(Struct, frozen=True):
    status: RunStatus
    error: RunError | None = None


def stopped(status: RunStatus, code: str, message: str) -> RunOutcome:
    return RunOutcome(status, RunError(code, message))
