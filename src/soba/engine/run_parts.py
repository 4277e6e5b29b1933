"""Building the parts of a run from its environment: context, pipeline, hooks and check."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.core.messages import UserMessage
from soba.core.protocols import ChildRunRequest, ChildRunResult, ToolProtocol
from soba.engine.conversation import Conversation
from soba.engine.in_memory_log import InMemoryConversationLog
from soba.engine.recall import RecallTool
from soba.engine.run import Run
from soba.engine.run_context import AgentRuntimeContext, RunContext
from soba.engine.run_environment import RunCheck, RunEnvironment
from soba.engine.steering import SteeringQueue
from soba.engine.tool_pipeline import ToolPipeline
from soba.engine.turn_counter import TurnCounter

if TYPE_CHECKING:
    from soba.engine.hook_stages import HookStages
    from soba.engine.verification import Verifier

RunChild = Callable[[Run, str, ChildRunRequest], Awaitable[ChildRunResult]]
"""Carries out a task as a child of the given run, for the call with the given id."""


class RunParts:
    """Builds the parts that each run of one conversation works with."""

    def __init__(
        self, environment: RunEnvironment, steering: SteeringQueue, run_child: RunChild
    ) -> None:
        self._environment = environment
        self._steering = steering
        self._run_child = run_child
        self.recall = RecallTool(environment.conversation.log.archive)

    def verifier(self, run: Run, check: RunCheck) -> "Verifier":
        """Build what runs `check` once the model has answered."""
        from soba.engine.verification import Verifier

        unseen = InMemoryConversationLog().open_conversation()
        # The check is not the model's call, so no message stops it.
        pipeline = self._pipeline(run, unseen, SteeringQueue())
        return Verifier(check, run, self._environment, pipeline)

    async def deliver_files(self, run: Run, task: UserMessage) -> UserMessage:
        """Give the run the app's files, and return the task to add. Raises InputFilesError."""
        from soba.engine.input_delivery import deliver_files

        unseen = InMemoryConversationLog().open_conversation()
        unseen.notes = self._environment.conversation.notes  # what hooks say is for the model
        pipeline = self._pipeline(run, unseen, SteeringQueue())
        return await deliver_files(run, self._environment, pipeline, task)

    def hook_stages(self, run: Run, conversation: Conversation) -> "HookStages | None":
        """Build what runs the user's hooks, if there are any."""
        if not (hooks := self._environment.user_hooks):
            return None
        from soba.engine.hook_stages import HookStages

        environment = self._environment
        return HookStages(
            hooks,
            run,
            conversation,
            environment.tracker,
            lambda: environment.runtime.context_window,
        )

    def _pipeline(
        self, run: Run, conversation: Conversation, steering: SteeringQueue
    ) -> ToolPipeline:
        environment = self._environment
        return ToolPipeline(
            run,
            conversation,
            steering=steering,
            approvals=environment.approvals,
            permissions=environment.permissions,
            tracker=environment.tracker,
            hooks=environment.hooks,
            user_hooks=self.hook_stages(run, conversation),
            run_child=functools.partial(self._run_child, run),
            tools=environment.tools,
            before_step=environment.before_step,
        )

    def context(self, run: Run, turns: TurnCounter) -> RunContext:
        """Build what a runtime needs for one start, with a pipeline of its own."""
        environment = self._environment
        return RunContext(
            conversation=environment.conversation,
            system_prompt=environment.system_prompt,
            update_prompt=environment.update_prompt,
            toolset=self.tools,
            can_recall=not _replaces_recall(environment.tools()),
            pipeline=self._pipeline(run, environment.conversation, self._steering),
            steering=self._steering,
            agent_context=self._agent_context,
            emit=run.emit,
            report_model=run.agent_models.__setitem__,
            mask=run.mask,
            is_stopping=lambda: bool(run.stopping),
            limits=environment.limits,
            turn_counter=turns,
            totals=(run, *run.ancestors)[-1].totals,
            check_budget=environment.check_budget,
            budget=environment.budget,
            before_step=environment.before_step,
        )

    def tools(self) -> Sequence[ToolProtocol]:
        """The tools of Soba's loop, with `recall` once the conversation has been compacted."""
        return self._with_recall(self._environment.tools())

    def _agent_context(self) -> AgentRuntimeContext:
        context = self._environment.agent_context()
        return replace(context, tools=lambda: self._with_recall(context.tools()))

    def _with_recall(self, tools: Sequence[ToolProtocol]) -> Sequence[ToolProtocol]:
        if self._environment.conversation.compacted and not _replaces_recall(tools):
            return [*tools, self.recall]
        return tools


def _replaces_recall(tools: Sequence[ToolProtocol]) -> bool:
    return any(tool.spec.name == RecallTool.spec.name for tool in tools)
