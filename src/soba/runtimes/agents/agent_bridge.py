"""What a driver tells of an agent's work, turned into Soba's events and conversation."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.errors import ToolError
from soba.core.messages import (
    AgentThread,
    AssistantMessage,
    PlanStep,
    ToolCall,
    ToolEffect,
    ToolMessage,
)
from soba.core.protocols import ToolContext, ToolResult
from soba.core.results import Usage
from soba.core.text import head_and_tail, replace_surrogates
from soba.engine.conversation import INTERRUPTED
from soba.engine.loop import bound_met, take_steering
from soba.engine.run_context import RunContext, RunOutcome
from soba.engine.tool_executor import call_tool

_RESULT_BYTES = 100_000
_LOGGED_BYTES = 16_000


class AgentBridge:
    def __init__(self, job: RunContext, runtime: str, thread: AgentThread | None) -> None:
        assert job.host
        self.host = job.host
        self.bounds = job.bounds
        self.emit = job.emit
        """For deltas, tool output, compaction and notices. All else has a method."""
        self.thread = thread
        """The agent's own session to go on with, if it holds this conversation so far."""
        self.context_tokens: int | None = None
        self._job = job
        self._runtime = runtime
        self._open: dict[str, ToolCall] = {}
        self._turns = 0

    def keep_thread(self, thread_id: str, **totals: float) -> None:
        """Call it once the agent has stored the prompt. `totals` come back in `thread.totals`."""
        self.thread = AgentThread(self._runtime, thread_id, totals)
        self.host.keep_thread(self.thread)

    def message(self, text: str, reasoning: str = "", *, final: bool) -> None:
        if text.strip():
            text, reasoning = self._clean(text), self._clean(reasoning)
            self._job.conversation.add(AssistantMessage(text, reasoning, interim=not final))
            self.emit(events.MessageFinished(text=text, reasoning=reasoning, final=final))

    def tool_started(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        """Front ends look for `command` and `path` among the arguments."""
        text = self._clean(msgspec.json.encode(arguments).decode())
        self._open[call_id] = ToolCall(call_id, name, text)
        self.emit(
            events.ToolStarted(call_id=call_id, name=name, arguments=msgspec.json.decode(text))
        )

    async def tool_finished(self, call_id: str, result: ToolResult, *, may_change: bool) -> None:
        """With `may_change`, the workspace is looked at for what the call really changed."""
        effect = result.effect or ToolEffect()
        if may_change:
            changed = [*effect.changed, *await self.host.changes()]
            effect = replace(effect, changed=tuple(dict.fromkeys(changed)))
        self._close(call_id, replace(result, effect=effect))

    def plan(self, steps: Sequence[PlanStep]) -> None:
        self.emit(events.PlanUpdated(steps=tuple(steps)))
        call = ToolCall(
            f"call_{os.urandom(8).hex()}", "plan", msgspec.json.encode({"steps": steps}).decode()
        )
        self._log(
            call,
            ToolMessage(call.id, "plan", "Plan updated.", effect=ToolEffect(plan=tuple(steps))),
        )

    async def ask(self, call_id: str, request: ApprovalRequest) -> Decision:
        clean = replace(
            request, subject=self._clean(request.subject), diff=self._clean(request.diff)
        )
        return await self._job.approvals.ask(call_id, self.emit, clean)

    async def call_app_tool(self, call_id: str, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Run one of `host.app_tools()`. Announcing the call and its end is left to the driver."""
        tool = next((tool for tool in self.host.app_tools() if tool.spec.name == name), None)
        if not tool:
            return ToolResult(f"There is no tool `{name}`.", is_error=True)
        context = ToolContext(
            call_id, _RESULT_BYTES, self.emit, functools.partial(self.ask, call_id)
        )
        result = await call_tool(tool, arguments, context)
        return replace(result, text=head_and_tail(self._clean(result.text), _RESULT_BYTES))

    async def allow_command(
        self, call_id: str, tool: str, command: str, leaving: str | None
    ) -> Decision:
        """Apply the user's rules and mode, and ask if they say so.

        `leaving` is the reason that the command would run with no sandbox, if it would.
        """
        planted = self.host.planted(command, leaving)
        try:
            question = self.host.question(command, leaving)
        except ToolError as error:
            return Decision(False, reason=str(error))
        if not (question or planted):
            return Decision(True)
        scope = f"exactly `{command}`, {'outside' if leaving else 'in'} the sandbox"
        if planted:  # an answer that was remembered before they were there does not hold
            scope += f", with {', '.join(map(os.path.basename, planted))} from a writable folder"
        request = ApprovalRequest(
            tool=tool, kind="command", subject=command, reason=question or "", scope=scope
        )
        decision = await self.ask(call_id, request)
        if planted and decision.allow:
            self.host.accept_planted()
        return decision

    def usage(self, usage: Usage, cost: float | None) -> None:
        self.emit(events.UsageReported(usage=usage, cost=cost))

    def turn_ended(self) -> RunOutcome | None:
        """Call it as each model request's calls are done. An Ending is a bound to stop at."""
        self._turns += 1
        return bound_met(self._job, self._turns)

    def steering(self) -> list[str]:
        """What the user has said since. Taking it records that the agent was given it."""
        said = list(self._job.conversation.steering)
        take_steering(self._job)
        return said

    def close_open_calls(self) -> None:
        for call_id in list(self._open):
            self._close(call_id, ToolResult(INTERRUPTED, is_error=True))

    def _close(self, call_id: str, result: ToolResult) -> None:
        if not (call := self._open.pop(call_id, None)):
            return
        text = head_and_tail(self._clean(result.text), _LOGGED_BYTES) or "(no output)"
        effect = self._job.approvals.with_words(call_id, result.effect, self._job.secrets)
        self._log(call, ToolMessage(call_id, call.name, text, result.is_error, effect))
        self.emit(
            events.ToolFinished(
                call_id=call_id,
                name=call.name,
                text=text,
                is_error=result.is_error,
                diff=self._clean(result.diff),
                exit_code=effect.exit_code if effect else None,
            )
        )

    def _log(self, call: ToolCall, result: ToolMessage) -> None:
        """As a pair, since an agent's calls can overlap in any way."""
        self._job.conversation.add(AssistantMessage(calls=(call,)))
        self._job.conversation.add(result)

    def _clean(self, text: str) -> str:
        return replace_surrogates(self._job.secrets.scrub(text))
