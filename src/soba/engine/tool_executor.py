"""Carrying out the tool calls of one turn."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import msgspec

from soba.core.approvals import ApprovalRequest, Decision
from soba.core.errors import ToolError
from soba.core.events import ToolFinished, ToolStarted
from soba.core.messages import ToolCall, ToolMessage
from soba.core.protocols import ToolContext, ToolProtocol, ToolResult
from soba.core.text import head_and_tail
from soba.engine.conversation import INTERRUPTED
from soba.engine.run_context import RunContext

_SMALLEST_SHARE = 400
_MOST_AT_ONCE = 16
_CUT_OFF = "Not run: your reply hit the output limit. Make smaller calls, or fewer at once."
_NOT_STARTED = "Not run: the run was interrupted first."


async def call_tool(
    tool: ToolProtocol, arguments: dict[str, Any], context: ToolContext
) -> ToolResult:
    """Do one call. However it fails, that is data for the model."""
    try:
        return await tool.run(arguments, context)
    except ToolError as error:
        return ToolResult(str(error), True)
    except msgspec.ValidationError as error:
        return ToolResult(f"Invalid arguments for {tool.spec.name}: {error}.", True)
    except Exception as error:
        logging.getLogger("soba").debug("The tool %s crashed", tool.spec.name, exc_info=True)
        return ToolResult(f"The tool failed: {error!r}.", True)


class ToolExecutor:
    """Whatever happens, each call gets exactly one result, in the order of the calls."""

    def __init__(self, job: RunContext, calls: Sequence[ToolCall], room: int) -> None:
        """`room` is the tokens that a request may hold."""
        self._job = job
        self._tools = {tool.spec.name: tool for tool in job.toolset()}
        self._calls = calls
        # A token is three to four bytes: one result can fill a third of the room, a turn's half.
        self._share = max(_SMALLEST_SHARE, min(room, room * 3 // (2 * len(calls))))
        self._started: set[str] = set()
        self._underway: set[str] = set()
        """The calls that may have done something."""
        self._results: list[ToolMessage] = []

    def refuse(self) -> list[ToolMessage]:
        for call in self._calls:
            self._finish(call, ToolResult(_CUT_OFF, is_error=True))
        return self._results

    async def run(self) -> list[ToolMessage]:
        try:
            for read_only, group in itertools.groupby(self._calls, self._is_read_only):
                size = _MOST_AT_ONCE if read_only else 1
                while batch := list(itertools.islice(group, size)):
                    await self._together(batch)
        finally:
            for call in self._calls[len(self._results) :]:
                text = INTERRUPTED if call.id in self._underway else _NOT_STARTED
                self._finish(call, ToolResult(text, is_error=True))
        return self._results

    def _is_read_only(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].read_only

    async def _together(self, calls: list[ToolCall]) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._outcome(call)) for call in calls]
            for call, task in zip(calls, tasks, strict=True):
                self._finish(call, await task)

    async def _outcome(self, call: ToolCall) -> ToolResult:
        arguments = self._start(call)
        # A listener may have cancelled the run on seeing the call, which must then not begin.
        await asyncio.sleep(0)
        if not (tool := self._tools.get(call.name)):
            names = ", ".join(self._tools) or "none"
            return ToolResult(f"There is no tool `{call.name}`. The tools are: {names}.", True)
        if isinstance(arguments, str):
            return ToolResult(f"The arguments are not a JSON object: {arguments}.", True)

        async def ask(request: ApprovalRequest) -> Decision:
            self._underway.discard(call.id)
            decision = await self._job.approvals.ask(call.id, self._job.emit, request)
            if decision.allow:
                self._underway.add(call.id)
            return decision

        self._underway.add(call.id)
        return await call_tool(
            tool, arguments, ToolContext(call.id, self._share, self._job.emit, ask)
        )

    def _start(self, call: ToolCall) -> dict[str, Any] | str:
        """Announce a call. Return its arguments, or what is wrong with them."""
        arguments: dict[str, Any] | str
        try:
            arguments = msgspec.json.decode(call.arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            arguments = str(error)
        self._started.add(call.id)
        shown = {} if isinstance(arguments, str) else arguments
        self._job.emit(ToolStarted(call_id=call.id, name=call.name, arguments=shown))
        return arguments

    def _finish(self, call: ToolCall, result: ToolResult) -> None:
        if call.id not in self._started:
            self._start(call)
        text = head_and_tail(self._job.secrets.scrub(result.text), self._share) or "(no output)"
        effect = self._job.approvals.with_words(call.id, result.effect, self._job.secrets)
        message = ToolMessage(call.id, call.name, text, result.is_error, effect, result.images)
        self._results.append(message)
        self._job.conversation.add(message)
        self._job.emit(
            ToolFinished(
                call_id=call.id,
                name=call.name,
                text=text,
                is_error=result.is_error,
                diff=result.diff,
                exit_code=result.effect.exit_code if result.effect else None,
            )
        )
