"""The messages that the model sees, in which every tool call has exactly one result."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from soba.core.capsule import CompactionCapsule
from soba.core.messages import (
    AgentThread,
    AssistantMessage,
    FileVersions,
    Message,
    ToolCall,
    ToolMessage,
    UserMessage,
    is_environment_note,
)

NOT_STARTED = "Not run: the run was interrupted first."
INTERRUPTED = (
    "Interrupted: this call has no result, and may have been done in part. "
    "Check its effects before you repeat it."
)
COMMAND_INTERRUPTED = "[Interrupted before it finished. It may have been done in part.]"
REPLY_INTERRUPTED = "[Interrupted: this reply was cut off here.]"


class ConversationLog(Protocol):
    """Where a conversation is stored. It is told of each change before anything else is."""

    def append(self, entry: Message | AgentThread, /) -> None:
        """Store a new message, or the agent's thread that holds the messages so far."""

    def checkpoint(self, messages: list[Message], capsule: CompactionCapsule | None, /) -> None:
        """Store the whole window as a compaction has left it."""

    def archive(self) -> Iterator[tuple[int, Message]]:
        """The messages from before the last checkpoint, each with a number that never changes."""


class Conversation:
    """The messages in the model's window, which compaction can rewrite."""

    def __init__(
        self,
        log: ConversationLog,
        earlier: Iterable[Message] = (),
        capsule: CompactionCapsule | None = None,
        *,
        compacted: bool = False,
        thread: AgentThread | None = None,
    ) -> None:
        self.log = log
        self.messages = pair_tool_results(earlier)
        self.capsule = capsule
        """If there is one, the first message is made from it."""
        self.compacted = compacted
        """Whether it has ever been rewritten, so that there is something to recall."""
        self.rewrites = 0
        """How many times it has been rewritten since it was opened."""
        self.thread = thread
        """The agent's session that holds the history since the last rewrite, if one does."""
        self.notes: list[str] = []
        """What hooks have said, or an agent's call has brought into force, that has yet to go."""
        self.on_add: Callable[[Message], None] | None = None

    @property
    def body(self) -> list[Message]:
        """The messages that follow the capsule, without the notes that update the system prompt."""
        messages = self.messages[1:] if self.capsule else self.messages
        return [message for message in messages if not is_environment_note(message)]

    def rewound(
        self, messages: Iterable[Message], capsule: CompactionCapsule | None, *, compacted: bool
    ) -> "Conversation":
        """Go back to an earlier window, and return the conversation to use from now on.

        It is a new object, so that what a runtime has cached for this one starts afresh. It keeps
        this one's lists, as tools and front ends hold on to them.
        """
        successor = copy.copy(self)
        successor.messages[:] = pair_tool_results(messages)
        successor.capsule, successor.compacted, successor.thread = capsule, compacted, None
        successor.notes.clear()
        return successor

    def add(self, message: Message) -> None:
        """Log a message, and append it."""
        self.log.append(message)
        self.messages.append(message)
        if self.on_add:
            self.on_add(message)

    def take_notes(self) -> str:
        """Withdraw `notes`, as one text in which none is repeated."""
        text = "\n\n".join(dict.fromkeys(self.notes))
        self.notes.clear()
        return text

    def add_notes(self, versions: FileVersions = ()) -> None:
        """Append `notes` as a message from Soba, if there are any."""
        if text := self.take_notes():
            self.add(UserMessage(text, author="soba", from_hook=True, versions=versions))

    def keep_thread(self, thread: AgentThread) -> None:
        """Note that an agent's own session holds the conversation up to here."""
        self.thread = thread
        self.log.append(thread)

    def rewrite(self, messages: list[Message], capsule: CompactionCapsule | None) -> None:
        """Replace the whole window, as compaction and hand-off do."""
        self.messages[:] = pair_tool_results(messages)
        self.capsule, self.compacted, self.thread = capsule, True, None
        self.rewrites += 1
        self.log.checkpoint(self.messages, capsule)

    def drop_environment_notes(self) -> None:
        """Compact with no loss, so that the system prompt can be written anew."""
        self.rewrite([m for m in self.messages if not is_environment_note(m)], self.capsule)


def interrupted(call: ToolCall) -> ToolMessage:
    """Make the error result for a tool call that never got a result of its own."""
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
