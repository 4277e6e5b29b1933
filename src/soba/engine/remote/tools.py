"""An app's tools and an owner's approvals, when the answers come over the network."""

import asyncio
from typing import Any

from soba.core.approvals import Decision, refusal
from soba.core.errors import ToolError
from soba.core.events import ToolRequested
from soba.core.hub_protocol import AppTool, CallReply
from soba.core.protocols import ToolContext, ToolResult, ToolSpec

ANSWER_SECONDS = 600


class PendingReplies:
    """A reply may be delivered any number of times, and counts once."""

    def __init__(self) -> None:
        self.asking = ""
        """The call whose question was last announced."""
        self._waiting: dict[tuple[str, str], asyncio.Future[CallReply]] = {}

    def deliver(self, reply: CallReply) -> None:
        if (future := self._waiting.get((reply.kind, reply.call_id))) and not future.done():
            future.set_result(reply)

    async def wait(self, kind: str, call_id: str, seconds: float) -> CallReply | None:
        future: asyncio.Future[CallReply] = asyncio.get_running_loop().create_future()
        self._waiting[kind, call_id] = future
        try:
            return await asyncio.wait_for(future, seconds)
        except TimeoutError:
            return None
        finally:
            self._waiting.pop((kind, call_id), None)

    async def approval(self, seconds: float) -> Decision:
        """An answer from afar is never remembered: it allows one thing, once."""
        reply = await self.wait("question", self.asking, seconds)
        if not reply:
            return Decision(False, reason="The machine's owner did not answer in time.")
        return Decision(True) if reply.ok else refusal(reply.text)


class RemoteTool:
    """The app runs the tool, and checks the arguments: its schema is not run here."""

    read_only = False

    def __init__(self, tool: AppTool, inbox: PendingReplies) -> None:
        schema = {"type": "object", "properties": {}, **tool.parameters}
        self.spec = ToolSpec(tool.name, tool.description, schema)
        self._inbox = inbox

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        call_id = context.call_id
        context.emit(ToolRequested(call_id=call_id, name=self.spec.name, arguments=arguments))
        if not (reply := await self._inbox.wait("tool", call_id, ANSWER_SECONDS)):
            raise ToolError("The app did not answer in time.")
        return ToolResult(reply.text, is_error=not reply.ok)
