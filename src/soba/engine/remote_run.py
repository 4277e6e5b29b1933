"""A run whose app is elsewhere: its events on their way out, and the answers that it waits for."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from soba.core.approvals import Decision, refusal
from soba.core.errors import ToolError
from soba.core.events import Event, ReasoningDelta, TextDelta, ToolOutput, ToolRequested
from soba.core.hub_protocol import AppTool, CallReply
from soba.core.protocols import ToolContext, ToolResult, ToolSpec

ANSWER_SECONDS = 600
_PREVIEW_SECONDS = 0.04
_BATCH_BYTES = 1 << 20
_LONGEST_EVENT = 16 << 20


class EventBuffer:
    """Numbers a run's events, and holds them until they are acknowledged.

    Previews that follow one another closely are merged before they are numbered.
    """

    def __init__(self, keep: Callable[[bytes], None] = lambda line: None, first: int = 0) -> None:
        """`keep` gets each event once it has its number, before the run goes on."""
        self.acknowledged = first
        self.waiting: list[bytes] = []
        self.news = asyncio.Event()
        self._keep = keep
        self._preview: list[TextDelta | ReasoningDelta | ToolOutput] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, event: Event) -> None:
        held = self._preview[0] if self._preview else event
        if (type(held), getattr(held, "call_id", "")) != (
            type(event),
            getattr(event, "call_id", ""),
        ):
            self._seal()
        if isinstance(event, TextDelta | ReasoningDelta | ToolOutput):
            self._preview.append(event)
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _PREVIEW_SECONDS, self._seal
            )
        else:
            self._put(event)

    def batch(self) -> list[msgspec.Raw]:
        """The next events to send. They start at `acknowledged`."""
        size, batch = 0, []
        for line in self.waiting:
            batch.append(msgspec.Raw(line))
            if (size := size + len(line)) > _BATCH_BYTES:
                break
        return batch

    def acknowledge(self, count: int) -> None:
        if (newly := min(count - self.acknowledged, len(self.waiting))) > 0:
            del self.waiting[:newly]
            self.acknowledged += newly

    def _seal(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._preview, self._timer = self._preview, [], None
        if held:
            self._put(msgspec.structs.replace(held[0], text="".join(part.text for part in held)))

    def _put(self, event: Event) -> None:
        line = msgspec.json.encode(event)
        if len(line) > _LONGEST_EVENT:  # it could never be sent, and would hold up all the rest
            raise ToolError(f"A `{event.type}` event is over {_LONGEST_EVENT >> 20} MiB.")
        self._keep(line)
        self.waiting.append(line)
        self.news.set()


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
