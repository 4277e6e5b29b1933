"""The bridge from an agent's driver to the run's events, conversation and tool pipeline."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from soba.core import events
from soba.core.actions import Action
from soba.core.budget import BudgetSpent
from soba.core.errors import ToolRefused
from soba.core.messages import (
    AgentThread,
    AssistantMessage,
    PlanStep,
    ToolCall,
    ToolEffect,
    ToolMessage,
)
from soba.core.protocols import ToolResult
from soba.core.results import Usage
from soba.engine.agent_meter import AgentMeter
from soba.engine.run import RunOutcome, stopped
from soba.engine.run_context import RunContext
from soba.engine.tool_pipeline import normalize_arguments

_MAX_RESULT_BYTES = 100_000
_MAX_LOGGED_BYTES = 16_000


class AgentBridge:
    """What a driver reports an agent's work to, and asks for permission, during one run."""

    def __init__(
        self,
        context: RunContext,
        runtime_id: str,
        thread: AgentThread | None,
        meter: AgentMeter | None = None,
    ) -> None:
        agent = context.agent_context()
        self.permissions = agent.permissions
        self.workspace = agent.permissions.workspace
        self.instructions = agent.instructions
        self.system = agent.system
        """What replaces the agent's own system prompt, if anything does."""
        self.tool_selection = agent.tool_selection
        """The built-in tools whose counterparts the agent may keep."""
        self.command_environment = agent.command_environment
        self.tools = agent.tools
        """The tools that Soba offers the agent beside its own."""
        self.emit: events.Emit = meter.emit if meter else context.emit
        """For deltas, tool output and notices. Everything else has a method."""
        self.meter = meter
        """If the agent is metered, what accounts for its requests."""
        self.thread = thread
        """The agent's own session to resume, if it holds this conversation so far."""
        self.context_tokens: int | None = None
        """How full the agent's window is. The driver keeps it up to date."""
        self.hooks = context.pipeline.user_hooks
        """The user's hooks, if there are any, for which the driver must hold the agent."""
        self.output_schema = context.output.native if context.output else None
        """What the agent is to hold its answer to. The runner validates it in any case."""
        self.rewritten_files = agent.rewritten_files
        self._note_after_call = agent.note_after_call
        self._note_after_compaction = agent.note_after_compaction
        self._announced: dict[str, tuple[str, dict[str, Any]]] = {}
        self._context = context
        self._pipeline = context.pipeline
        self._runtime_id = runtime_id
        self._turns = 0

    def keep_thread(
        self,
        thread_id: str,
        *,
        totals: dict[str, float] | None = None,
        checksums: dict[str, int] | None = None,
    ) -> None:
        """Save the agent's session for the next run. Call it once that has stored the prompt."""
        self.thread = AgentThread(self._runtime_id, thread_id, totals or {}, checksums or {})
        self._context.conversation.keep_thread(self.thread)

    def message(self, text: str, reasoning: str = "", *, final: bool) -> None:
        """Report a whole message of the agent's. `final` marks its answer."""
        if text.strip():
            text, reasoning = self._context.mask(text), self._context.mask(reasoning)
            self._context.conversation.add(AssistantMessage(text, reasoning, interim=not final))
            self.emit(events.MessageFinished(text=text, reasoning=reasoning, final=final))

    def tool_started(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        """Report a call. Front ends look for `command` and `path` among the arguments."""
        call = ToolCall(call_id, name, msgspec.json.encode(arguments).decode())
        self._announced[call_id] = name, arguments
        self._pipeline.announce(call, arguments)

    async def before_call(
        self, call_id: str, name: str, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Run the before-hooks on a held call, and return the arguments that it must run with.

        Raises ToolError.
        """
        return dict(await self._pipeline.run_before_hooks(call_id, name, arguments))

    async def before_part(self, part_id: str, name: str, arguments: dict[str, Any]) -> None:
        """Run the before-hooks on a further part of a held call, such as a patch's second file.

        Raises ToolError, also if a hook wants other arguments.
        """
        if await self.before_call(part_id, name, arguments) != arguments:
            raise ToolRefused("A hook rewrote a part of this call, which cannot be changed.")

    def rewritten_arguments(self, call_id: str) -> dict[str, Any] | None:
        """The arguments that a hook has given an unfinished call, if one has."""
        return self._pipeline.rewritten_arguments(call_id)

    async def after_call(self, call_id: str, result: ToolResult, response: Any = None) -> Any:
        """Run the user's hooks on a call that the agent holds, and has yet to report the end of.

        Returns what a hook wants in place of the agent's `response`, or None.
        """
        answer = await self._pipeline.run_user_hooks(call_id, result, response)
        return answer.output if answer else None

    def note_instructions(self, name: str, arguments: dict[str, Any], result: ToolResult) -> None:
        """Add to the notes any instructions that a call brings into force."""
        if note := self._note_after_call(name, arguments, result):
            self._context.conversation.notes.append(self._context.mask(note))

    def take_notes(self) -> str:
        """Take what the model has yet to be told of its calls. The driver must then tell it."""
        return self._context.conversation.take_notes()

    async def authorize(self, call_id: str, action: Action) -> None:
        """Apply the policy to a call that the agent is holding. Raises ActionDenied."""
        await self._pipeline.authorize(call_id, action)

    def user_has_written(self, call_id: str) -> bool:
        """Whether the model has yet to read the user: on this call, or in a waiting message."""
        return bool(self._pipeline.user_message(call_id)) or self._context.steering.is_unread()

    def call_stopped(self, call_id: str, error: Exception) -> None:
        """Report the error for which the agent does not run a call. Its end is still to come."""
        self._pipeline.note_error(call_id, error)

    async def call_soba_tool(
        self, call_id: str, name: str, arguments: dict[str, Any]
    ) -> ToolResult:
        """Execute one of `tools`. The driver still reports the call's start and its end."""
        if not (tool := next((one for one in self.tools() if one.spec.name == name), None)):
            return ToolResult(f"There is no tool `{name}`.", is_error=True)
        arguments = normalize_arguments(tool, arguments)
        result = await self._pipeline.execute(call_id, tool, arguments, _MAX_RESULT_BYTES)
        return self._pipeline.mask_result(result, _MAX_RESULT_BYTES)

    def keep_output(self, call_id: str, text: str) -> None:
        """Note all that a running command has printed, in case the run ends before it does."""
        self._pipeline.keep_output(call_id, text)

    async def tool_finished(self, call_id: str, result: ToolResult, *, may_change: bool) -> None:
        """Report a call's result. With `may_change`, a snapshot finds what it really changed."""
        result = await self._pipeline.collect_result(call_id, result, may_change=may_change)
        self._finish(call_id, result)
        if call := self._announced.pop(call_id, None):
            self.note_instructions(*call, result)

    def plan(self, steps: Sequence[PlanStep]) -> None:
        """Report the agent's to-do list, and log it as a call of Soba's `plan` tool."""
        self.emit(events.PlanUpdated(steps=tuple(steps)))
        arguments = msgspec.json.encode({"steps": steps}).decode()
        call = ToolCall(f"call_{os.urandom(8).hex()}", "plan", arguments)
        effect = ToolEffect(plan=tuple(steps))
        self._context.conversation.add(AssistantMessage(calls=(call,)))
        self._context.conversation.add(ToolMessage(call.id, "plan", "Plan updated.", effect=effect))

    def compacted(self, agent_name: str) -> None:
        """Report that the agent has compacted its own history."""
        self.emit(events.Notice(code="compacted", message=f"{agent_name} compacted its history."))

    async def restore_notes(self) -> None:
        """Add to the notes what the agent's compaction may have dropped, and what hooks say."""
        if note := self._note_after_compaction():
            self._context.conversation.notes.append(self._context.mask(note))
        if self.hooks:
            await self.hooks.after_compaction()

    def answered_by(self, model: str) -> None:
        """Report the model that is answering, which the result names if the agent chose it."""
        self._context.report_model(self._runtime_id, model)

    def usage(self, usage: Usage, cost: float | None) -> None:
        """Report what one model request used."""
        self.emit(events.UsageReported(usage=usage, cost=cost))

    def turn_ended(self) -> RunOutcome | None:
        """Count a model request whose calls are done. An outcome is a limit to stop at."""
        self._turns += 1
        return self._context.limit_reached(self._turns)

    async def before_request(self) -> RunOutcome | None:
        """Reserve the cost of the agent's next request. An outcome is a limit to stop at."""
        if self.meter and not self._context.is_stopping():
            try:
                await self.meter.before_request(self.context_tokens or 0)
            except BudgetSpent as error:
                return stopped("limit", error.code, str(error))
        await self.before_step()
        return None

    async def before_step(self) -> None:
        """Wait until the run may continue. Call it just before the agent gets a prompt."""
        if self._context.before_step:
            await self._context.before_step()

    async def steering(self, *, turn_follows: bool, read: bool = True) -> list[str]:
        """Take what the user has sent meanwhile, which the driver must then give the agent.

        The arguments are those of `RunContext.take_steering`.
        """
        return await self._context.take_steering(turn_follows=turn_follows, read=read)

    def steering_was_read(self) -> None:
        """Report that the agent has given its model all that `steering` has returned."""
        self._context.steering.mark_read()

    def close_open_calls(self) -> None:
        """Give a result to each call that the agent left without one."""
        for call_id in self._pipeline.open_calls():
            self._finish(call_id, self._pipeline.interrupted_result(call_id))

    def _finish(self, call_id: str, result: ToolResult) -> None:
        # The call is logged together with its result, since an agent's calls can overlap.
        if call_id in self._pipeline.open_calls():
            self._pipeline.finish(call_id, result, _MAX_LOGGED_BYTES, log_call=True)
