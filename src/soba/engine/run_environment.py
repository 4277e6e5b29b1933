"""The surroundings of a run: all that differs between local, hosted and child runs."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from msgspec import Struct

from soba.core.budget import Budget
from soba.core.errors import ConfigError, ModelError, ToolError
from soba.core.events import Emit
from soba.core.messages import ToolEffect, UserMessage
from soba.core.protocols import ToolProtocol
from soba.core.results import Result
from soba.core.secrets import Secrets
from soba.engine.approvals import Approvals
from soba.engine.conversation import Conversation
from soba.engine.run import Run, RunOutcome
from soba.engine.run_context import AgentRuntimeContext, RunLimits
from soba.engine.runtime import Runtime
from soba.engine.tool_pipeline import ToolHooks

if TYPE_CHECKING:
    from soba.core.planned_input import InputDestination
    from soba.engine.user_hooks import UserHooks
    from soba.policy.permissions import Permissions
    from soba.snapshots.tracker import ChangeTracker


class RunCheck(Struct, frozen=True, kw_only=True):
    """The command that defines a run's success, and how to run it."""

    command: str
    always: bool
    """Whether it is run even if the run has changed nothing."""
    attempts: int
    """How many times it may fail before the run does."""
    timeout_seconds: int
    shell: ToolProtocol
    """Soba's own `bash` tool, whatever tool the model knows by that name."""


class RunEnvironment(ABC):
    """What a `Runner` needs from the place where its runs happen.

    The defaults describe a run with no workspace, no budget and nobody to ask.
    """

    def __init__(self, conversation: Conversation, secrets: Secrets, limits: RunLimits) -> None:
        self.conversation = conversation
        self.secrets = secrets
        self.limits = limits
        self.session_id = ""
        self.workspace = ""
        self.approvals = Approvals()
        self.hooks = ToolHooks()
        self.user_hooks: UserHooks | None = None
        self.permissions: Permissions | None = None
        self.tracker: ChangeTracker | None = None
        self.budget: Budget | None = None
        """What pays for the run. It is charged exactly the costs in the run's `usage` events."""
        self.before_step: Callable[[], Awaitable[None]] | None = None
        self.shares_runtime = False
        """Whether this is a child run's, and `runtime` is its parent's."""

    @property
    @abstractmethod
    def runtime(self) -> Runtime:
        """The runtime that serves the run. It need not exist until `prepare` has returned."""

    @property
    def served_by(self) -> tuple[str, str]:
        """The runtime's id and its model, for the run's first event and its result."""
        return self.runtime.id, self.runtime.model

    @abstractmethod
    def system_prompt(self, tools: Collection[str]) -> str:
        """The system prompt of Soba's loop, given its tools' names. It is asked for every turn."""

    async def update_prompt(self, conversation: Conversation, tools: Collection[str]) -> None:
        """Get the system prompt ready, and add to `conversation` a note on what has changed."""
        return

    @abstractmethod
    def tools(self) -> Sequence[ToolProtocol]:
        """The tools of Soba's loop, without `recall`. They are asked for on every turn."""

    def agent_context(self) -> AgentRuntimeContext:
        """What an agent runtime needs in place of the system prompt and the tools."""
        raise ConfigError("An agent runtime needs a workspace, and this run has none.")

    def input_destination(self) -> "InputDestination | None":
        """Where an app's files are written, or None if the run may write nothing."""
        return None

    def model_can_read_files(self) -> bool:
        """Whether the model has a tool with which to read the workspace."""
        return False

    def open_record(self, run: Run, task: UserMessage) -> Emit | None:
        """Start the run's stored record, if it gets one, and return what writes it."""
        return None

    def run_started(self, run: Run, task: UserMessage) -> None:
        """React to the run's first event, before the task joins the conversation."""
        return

    async def prepare(self) -> None:
        """Do any slow set-up. It counts as part of the run, so it can fail or be cancelled."""
        return

    async def check_budget(self) -> RunOutcome | None:
        """The outcome to end with, if a budget that other runs share allows no further turn."""
        if self.before_step:
            await self.before_step()
        return None

    def job_outcomes(self) -> Mapping[int, ToolEffect]:
        """How the commands that were left in the background have ended, by the id of their job."""
        return {}

    async def fail_over(self, run: Run, error: ModelError) -> bool:
        """Replace the runtime that has failed, and say whether there is a new one."""
        return False

    @property
    def may_hand_off(self) -> bool:
        """Whether a runtime that cannot pass the run's check may hand the run to another."""
        return False

    async def hand_off(self, why: str) -> bool:
        """Replace a runtime that cannot pass the check, and say whether there is a new one."""
        return False

    def open_child(self, agent: str) -> AbstractAsyncContextManager["RunEnvironment"]:
        """Wait until a sub-agent may run, and open its environment. Raises ToolError."""
        raise ToolError("This run has no sub-agents.")

    async def run_ended(self, run: Run, result: Result) -> None:
        """Store what must be stored before the run's last event goes out."""
        return
