"""Calls to an app's tools and approval requests, when the replies come over the network."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from soba.core.approvals import Decision, user_denial
from soba.core.errors import ToolError
from soba.core.events import ToolRequested
from soba.core.hub_protocol import AppTool, ToolOrApprovalReply
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.engine.remote.tool_images import parse_tool_images, text_received

REPLY_TIMEOUT_SECONDS = 600


class PendingAppReplies:
    """Matches replies from the hub to the tool calls and approval requests that await them.

    A reply may be delivered any number of times, and counts once.
    """

    def __init__(self) -> None:
        self.approval_call_id = ""
        """The id of the call whose approval request was last announced."""
        self.while_waiting: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        """Gives a context to enter for each wait, in which a worker frees the run's slot."""
        self._futures: dict[tuple[str, str], asyncio.Future[ToolOrApprovalReply]] = {}

    def deliver(self, reply: ToolOrApprovalReply) -> None:
        """Pass `reply` to the call that is waiting for it. It is ignored if none is."""
        if (future := self._futures.get((reply.kind, reply.call_id))) and not future.done():
            future.set_result(reply)

    async def wait(self, kind: str, call_id: str, timeout: float) -> ToolOrApprovalReply | None:
        """Wait for the reply to a call, or return None after `timeout` seconds."""
        future: asyncio.Future[ToolOrApprovalReply] = asyncio.get_running_loop().create_future()
        self._futures[kind, call_id] = future
        try:
            async with self.while_waiting():
                await asyncio.wait([future], timeout=timeout)
            return future.result() if future.done() else None
        finally:
            self._futures.pop((kind, call_id), None)

    async def approval(self, timeout: float) -> Decision:
        """Wait up to `timeout` seconds for the owner's decision on the latest approval request.

        No answer is a denial. A remote approval is never remembered: it allows one thing, once.
        """
        reply = await self.wait("question", self.approval_call_id, timeout)
        if not reply:
            return Decision(False, reason="The machine's owner did not answer in time.")
        return Decision(True) if reply.ok else user_denial(reply.text)


class RemoteTool:
    """A proxy for a tool that the app runs on its own side of the hub.

    The app checks the arguments: they are not validated against the schema here.
    """

    read_only = False

    def __init__(self, tool: AppTool, replies: PendingAppReplies) -> None:
        schema = {"type": "object", "properties": {}, **tool.parameters}
        self.spec = ToolSpec(tool.name, tool.description, schema)
        self._replies = replies

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Ask the app to run the call, and wait for its result. Raises ToolError on a timeout."""
        call_id = context.call_id
        context.emit(ToolRequested(call_id=call_id, name=self.spec.name, arguments=arguments))
        if not (reply := await self._replies.wait("tool", call_id, REPLY_TIMEOUT_SECONDS)):
            raise ToolError("The app did not answer in time.")
        try:
            images = parse_tool_images(reply.images)
        except ValueError as error:
            raise ToolError(f"The tool ran, but {error}.") from error
        return ToolResult(text_received(reply.text, reply.images), not reply.ok, images=images)
