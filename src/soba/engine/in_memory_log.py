"""A conversation's log that is held in memory, for hosted and child runs."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from soba.core.capsule import CompactionCapsule
from soba.core.messages import AgentThread, Message
from soba.engine.conversation import Conversation

MAX_ARCHIVE_BYTES = 8 << 20


class InMemoryConversationLog(Struct):
    """A conversation's current window, and the latest of what compaction has removed from it.

    The hub stores one as JSON for each hosted session, so its fields are a stored format.
    """

    version: int = 1
    messages: list[Message] = []
    capsule: CompactionCapsule | None = None
    rewritten: int = 0
    """How many of `messages` the last compaction wrote. The rest are as they were added."""
    archived: list[Message] = []
    dropped: int = 0
    """How many messages have left `archived` for lack of room."""
    last_run: str = ""
    """The id of the hub's run that saved it. It holds the session's runs up to that one."""
    has_foreign_calls: bool = False
    """Whether it holds calls that were made on a machine.

    The model is then offered `recall`, as some gateways refuse calls in a request with no tools.
    """
    system: str | None = None
    instructions: str | None = None
    """With `system`, the app's texts from which a hosted session's prompt was last written."""

    def open_conversation(self) -> Conversation:
        """The conversation that continues from this log, and writes to it."""
        compacted = bool(self.rewritten or self.capsule or self.has_foreign_calls)
        return Conversation(self, self.messages, self.capsule, compacted=compacted)

    def append(self, entry: Message | AgentThread) -> None:
        """Add a message. An agent's thread is not kept, as no such run is resumed."""
        if not isinstance(entry, AgentThread):
            self.messages.append(entry)

    def checkpoint(self, messages: list[Message], capsule: CompactionCapsule | None) -> None:
        """Archive what was added since the last compaction, and replace the window."""
        archived = [*self.archived, *self.messages[self.rewritten :]]
        start, room = len(archived), MAX_ARCHIVE_BYTES
        while start and (room := room - len(msgspec.json.encode(archived[start - 1]))) >= 0:
            start -= 1
        self.archived, self.dropped = archived[start:], self.dropped + start
        self.messages, self.capsule, self.rewritten = list(messages), capsule, len(messages)

    def archive(self) -> Iterator[tuple[int, Message]]:
        """The archived messages, each with a number that never changes."""
        return enumerate(self.archived, self.dropped + 1)
