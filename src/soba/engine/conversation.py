"""The messages that the model sees, in which every tool call has exactly one result."""

from collections.abc import Iterable
from typing import Protocol

from soba.core.capsule import Capsule
from soba.core.messages import AssistantMessage, Message, ToolCall, ToolMessage

INTERRUPTED = (
    "Interrupted: this call has no result, and may have been done in part. "
    "Check its effects before you repeat it."
)


class ConversationLog(Protocol):
    """Is told of each change before anything else is."""

    def append(self, message: Message, /) -> None: ...

    def checkpoint(self, messages: list[Message], capsule: Capsule | None, /) -> None: ...


class Conversation:
    def __init__(
        self, earlier: Iterable[Message], capsule: Capsule | None, log: ConversationLog
    ) -> None:
        self.messages = pair_tool_results(earlier)
        self.capsule = capsule
        """If there is one, the first message is made from it."""
        self.steering: list[str] = []
        """What the user has said during a run, and the model has yet to get."""
        self._log = log

    @property
    def body(self) -> list[Message]:
        """The messages that follow the capsule."""
        return self.messages[bool(self.capsule) :]

    def add(self, message: Message) -> None:
        self._log.append(message)
        self.messages.append(message)

    def rewrite(self, messages: list[Message], capsule: Capsule | None) -> None:
        self.messages[:] = pair_tool_results(messages)
        self.capsule = capsule
        self._log.checkpoint(self.messages, capsule)


def interrupted(call: ToolCall) -> ToolMessage:
    return ToolMessage(call.id, call.name, INTERRUPTED, is_error=True)


def pair_tool_results(messages: Iterable[Message]) -> list[Message]:
    """`messages` with a result for each open call, and without results whose call is gone."""
    kept: list[Message] = []
    waiting: dict[str, ToolCall] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            if waiting.pop(message.call_id, None):
                kept.append(message)
            continue
        kept += [*map(interrupted, waiting.values()), message]
        calls = message.calls if isinstance(message, AssistantMessage) else ()
        waiting = {call.id: call for call in calls}
    return [*kept, *map(interrupted, waiting.values())]
