"""What the runner hands to a runtime for one run."""

from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from soba.config.settings import Settings
from soba.core.accounting import UsageTotals
from soba.core.budget import Budget
from soba.core.builtin_tools import ToolSelection
from soba.core.events import Emit, Notice
from soba.core.formatting import plural
from soba.core.messages import UserMessage
from soba.core.protocols import ModelRequest, ToolResult, Toolset
from soba.engine.conversation import Conversation
from soba.engine.run import FilesNote, OutputRequest, RunOutcome, stopped
from soba.engine.steering import SteeringQueue
from soba.engine.tool_pipeline import ToolPipeline
from soba.engine.turn_counter import TurnCounter

if TYPE_CHECKING:
    from soba.policy.permissions import Permissions


class RunLimits(Struct, frozen=True, kw_only=True):
    """The limits on one run. Zero is unlimited."""

    turns: int = 0
    turns_include_children: bool = False
    """Whether child runs' turns count against `turns`. Otherwise each child has as many."""
    stalled_turns: int = 0
    cost: float = 0
    minutes: float = 0

    @classmethod
    def from_settings(cls, settings: Settings) -> "RunLimits":
        """The limits that the configuration sets."""
        return cls(
            turns=settings.max_turns,
            stalled_turns=settings.max_stalled_iterations,
            cost=settings.max_cost,
            minutes=settings.max_run_minutes,
        )


class AgentRuntimeContext(Struct, frozen=True, kw_only=True):
    """What an agent runtime, which has its own prompt and tools, needs from the session."""

    permissions: "Permissions"
    instructions: str
    """The project's and the user's, as the agent does not load the workspace's own."""
    system: str | None
    """What replaces the agent's own system prompt, if anything does."""
    tool_selection: ToolSelection
    command_environment: dict[str, str]
    """All the variables that a command starts with."""
    tools: Toolset
    """Those to offer beside the agent's own: the app's, MCP servers' and `recall`."""
    note_after_call: Callable[[str, dict[str, Any], ToolResult], str]
    """Returns the instructions that a call has newly brought into force, if there are any."""
    note_after_compaction: Callable[[], str]
    """Returns all of those again, as the agent's own compaction may have dropped them."""
    rewritten_files: Callable[[], dict[str, int]]
    """Returns the files that the model knows from a Stop hook's note, with their times in ms."""


class RunContext(Struct, frozen=True, kw_only=True):
    """Everything that a runtime uses to carry out one run."""

    conversation: Conversation
    """It ends with the run's prompt."""
    system_prompt: Callable[[Collection[str]], str]
    """Returns the prompt for a model that has the tools with these names."""
    update_prompt: Callable[[Conversation, Collection[str]], Awaitable[None]]
    toolset: Toolset
    can_call_tools: bool = True
    can_recall: bool
    """Whether the toolset gains Soba's `recall` at the first compaction."""
    pipeline: ToolPipeline
    steering: SteeringQueue
    agent_context: Callable[[], AgentRuntimeContext]
    emit: Emit
    report_model: Callable[[str, str], None]
    """Takes an agent runtime's id, and the model that is answering under it."""
    mask: Callable[[str], str]
    """Hides the secrets in text that is to be shown or stored."""
    is_stopping: Callable[[], bool]
    """Whether the run has been told to stop, so that its work is about to be cancelled."""
    limits: RunLimits
    turn_counter: TurnCounter
    totals: UsageTotals
    """What counts against the cost limit. A child run shares its parent's."""
    check_budget: Callable[[], Awaitable[RunOutcome | None]]
    """Await it before each turn, for a budget that other runs share. An outcome ends the run."""
    budget: Budget | None
    """What each model request reserves its cost from, if a budget pays for the run."""
    before_step: Callable[[], Awaitable[None]] | None
    """Await it just before each model request. It holds a run that must not continue yet."""
    output: OutputRequest | None = None
    """How the model is asked for typed output, if it is."""
    files_note: FilesNote | None = None

    def request(self) -> ModelRequest:
        """The next model request, as things stand."""
        specs = [tool.spec for tool in self.toolset()]
        names = [spec.name for spec in specs if self.can_call_tools]
        request = ModelRequest(self.system_prompt(names), self.conversation.messages, specs)
        if not (output := self.output):
            return request
        answer_only = request.messages[-1] is output.correction
        return replace(request, output_schema=output.native, answer_only=answer_only)

    def keep_output_instruction(self) -> None:
        """Ask for the typed output again, if a compaction or a hand-off has dropped that."""
        if self.output and self.output.instruction not in self.conversation.messages:
            self.conversation.add(self.output.instruction)

    def _keep_files_note(self) -> None:
        if not (note := self.files_note):
            return
        texts = (m.text for m in self.conversation.messages if isinstance(m, UserMessage))
        if not any(note.text in text or note.reminder in text for text in texts):
            self.conversation.add(UserMessage(note.reminder, author="soba", from_hook=True))

    async def update_environment(self) -> None:
        """Tell the model of any change in its surroundings. Await it before each request."""
        names = [tool.spec.name for tool in self.toolset() if self.can_call_tools]
        self.conversation.add_notes()
        self._keep_files_note()
        self.keep_output_instruction()
        await self.update_prompt(self.conversation, names)

    def limit_reached(self, turns: int) -> RunOutcome | None:
        """The outcome to end with, if the limits allow no further turn after `turns` of them.

        `turns` counts from this start of the runtime, and the run's earlier turns are added to it.
        """
        limits, spent = self.limits, self.totals.cost
        turns = self.turn_counter.update(turns)
        if outcome := self.pipeline.stopped_by_hook:
            return outcome
        if limits.turns and turns >= limits.turns:
            message = f"Stopped at the limit of {plural(limits.turns, 'turn')} (--max-turns)."
            return stopped("limit", "max_turns", message)
        if limits.cost and (spent is None or self.totals.lacks_usage):
            message = "Stopped: the provider reports no usage, so the limit on cost cannot be kept."
            return stopped("limit", "max_cost", message)
        if limits.cost and spent is not None and spent >= limits.cost:
            message = f"Stopped after ${spent:.4f}, at the limit of ${limits.cost:g} (--max-cost)."
            return stopped("limit", "max_cost", message)
        self.turn_counter.begin_turn()
        return None

    async def limit_before_restart(self) -> RunOutcome | None:
        """The limit that allows no further turn. An agent would take one before it asked."""
        return self.limit_reached(0) or await self.check_budget()

    async def take_steering(self, *, turn_follows: bool = True, read: bool = True) -> list[str]:
        """Move what the user has sent during the run into the conversation, and return it.

        Args:
            turn_follows: Whether the model takes another turn in any case. If not, the output of
                the user's commands goes only with a message.
            read: Whether the calls from now on are those of a turn that has all this. If not,
                they are skipped until `steering.mark_read`.
        """
        steering, hooks = self.steering, self.pipeline.user_hooks
        taken, queue = [], steering.messages
        if turn_follows or queue:
            taken += steering.deliver_outputs(self.conversation)
        while queue:
            # It stays in the queue meanwhile, so that a cancel gives it back to the user.
            text = queue[0]
            stand_in = await hooks.check_steering(text) if hooks else None
            if text not in queue:  # the user has withdrawn it
                continue
            queue.remove(text)
            steering.outdate_turn()
            notes = self.conversation.take_notes() if hooks else ""
            if note := "\n\n".join(filter(None, [notes, stand_in])):
                taken.append(note)
                self.conversation.add(UserMessage(note, author="soba", from_hook=True))
            if not stand_in:
                taken.append(text)
                self.conversation.add(UserMessage(text))
                self.emit(Notice(code="steered", message=text))
        if read:
            steering.mark_read()
        return taken
