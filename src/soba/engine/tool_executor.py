"""Running the tool calls of one turn of Soba's loop, in order or side by side."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, cast

import msgspec

from soba.core.messages import ToolCall, ToolMessage
from soba.core.protocols import ReadOnlyForSomeCalls, RoutesCalls, ToolResult, result_byte_limit
from soba.core.tool_arguments import decode_arguments
from soba.engine.conversation import NOT_STARTED
from soba.engine.run_context import RunContext
from soba.engine.tool_pipeline import normalize_arguments

_MIN_RESULT_BYTES = 400
_MAX_CONCURRENT_CALLS = 16
_CUT_OFF = "Not run: your reply hit the output limit. Make smaller calls, or fewer at once."


class ToolExecutor:
    """Schedules one turn's calls through the tool pipeline.

    Whatever happens, each call gets exactly one result, in the order of the calls.
    """

    def __init__(self, context: RunContext, calls: Sequence[ToolCall], room: int) -> None:
        """`room` is the tokens that a request may hold."""
        self._pipeline = context.pipeline
        self._tools = {tool.spec.name: tool for tool in context.toolset()}
        self._listed = ", ".join(self._tools) or "none"
        self._names_as_called = {call.id: call.name for call in calls}
        # `isinstance` with a protocol is too slow for every tool on every turn.
        routers = [cast(RoutesCalls, t) for t in self._tools.values() if hasattr(t, "route")]
        self._calls = [self._route(call, routers) for call in calls]
        self._max_bytes = max(_MIN_RESULT_BYTES, result_byte_limit(room, len(calls)))
        self._results: list[ToolMessage] = []

    def refuse(self) -> list[ToolMessage]:
        """Run none of the calls, because the output limit cut their reply short."""
        for call in self._calls:
            self._finish(call, ToolResult(_CUT_OFF, is_error=True))
        return self._results

    async def run(self) -> list[ToolMessage]:
        """Run the calls. Neighbouring read-only ones run at the same time."""
        try:
            for read_only, group in itertools.groupby(self._calls, self._is_read_only):
                size = _MAX_CONCURRENT_CALLS if read_only else 1
                while batch := list(itertools.islice(group, size)):
                    await self._run_concurrently(batch)
        finally:
            for call in self._calls[len(self._results) :]:
                if self._pipeline.may_have_acted(call.id):
                    self._finish(call, self._pipeline.interrupted_result(call.id))
                else:
                    self._finish(call, ToolResult(NOT_STARTED, is_error=True))
        return self._results

    def _route(self, call: ToolCall, routers: Sequence[RoutesCalls]) -> ToolCall:
        """The call as the pipeline is to see it. The conversation keeps the model's own."""
        for router in routers:
            if routed := router.route(call):
                call, tool = routed
                self._tools[call.name] = tool
                break
        return call

    def _is_read_only(self, call: ToolCall) -> bool:
        tool = self._tools.get(call.name)
        if tool and hasattr(tool, "is_read_only_call"):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                arguments = normalize_arguments(tool, decode_arguments(call.arguments))
                return cast(ReadOnlyForSomeCalls, tool).is_read_only_call(arguments)
        return bool(tool and tool.read_only)

    async def _run_concurrently(self, calls: list[ToolCall]) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._run_one(call)) for call in calls]
            for call, task in zip(calls, tasks, strict=True):
                self._finish(call, await task)

    async def _run_one(self, call: ToolCall) -> ToolResult:
        arguments = self._announce(call)
        # A listener may have cancelled the run on seeing the call, which must then not begin.
        await asyncio.sleep(0)
        if not (tool := self._tools.get(call.name)):
            self._pipeline.note_missing_tool(call.id, call.name)
            return ToolResult(
                f"There is no tool `{call.name}`. The tools are: {self._listed}.", True
            )
        if isinstance(arguments, str):
            return ToolResult(f"The arguments are not a JSON object: {arguments}.", True)
        return await self._pipeline.execute(call.id, tool, arguments, self._max_bytes)

    def _announce(self, call: ToolCall) -> dict[str, Any] | str:
        """Announce a call. Return its arguments, or what is wrong with them."""
        try:
            arguments = decode_arguments(call.arguments)
        except (msgspec.DecodeError, RecursionError) as error:
            self._pipeline.announce(call, {})
            return str(error)
        if tool := self._tools.get(call.name):
            arguments = normalize_arguments(tool, arguments)
        self._pipeline.announce(call, arguments)
        return arguments

    def _finish(self, call: ToolCall, result: ToolResult) -> None:
        if call.id not in self._pipeline.open_calls():
            self._announce(call)
        name = self._names_as_called[call.id]
        self._results.append(
            self._pipeline.finish(call.id, result, self._max_bytes, called_as=name)
        )
