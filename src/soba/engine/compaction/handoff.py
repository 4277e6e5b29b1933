"""Summarizing a conversation as a capsule, so that a session can move to another runtime.

No model writes any of it: the one that did the work may be the one whose limit was reached.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from soba.core.capsule import CompactionCapsule
from soba.core.messages import AssistantMessage, Message, UserMessage
from soba.engine.compaction import capsule_builder, history
from soba.engine.compaction.token_estimator import TokenEstimator
from soba.engine.conversation import Conversation

_MAX_CAPSULE_BYTES = 60_000
_MAX_NOTES_BYTES = 8000
_LONG_CONVERSATION_TOKENS = 150_000

CONTINUE_TASK = (
    "[Another agent was working on the user's latest request, and had to stop. Look at the state "
    "of the files, and finish it. Do not repeat what is done.]"
)


def is_long(conversation: Conversation) -> bool:
    """Whether a conversation is large enough that Soba's copy should become a capsule."""
    return TokenEstimator().estimate_messages(conversation.messages) > _LONG_CONVERSATION_TOKENS


def compact_for_handoff(conversation: Conversation, window: int, *, can_recall: bool) -> None:
    """Replace a conversation with a capsule and its last message.

    That message is the user's, or a note on the hand-off, and keeps the hooks' notes before it,
    and the output that the user has shared since the last reply. `window` is the receiving model's
    window, in tokens.
    """
    body = conversation.body
    start = history.task_start(body, len(body) - 1)
    for index, message in reversed(list(enumerate(body[:start]))):
        if not isinstance(message, UserMessage):
            break
        if message.shared_output:
            start = index
    old, kept = body[:start], body[start:]
    # An agent takes the user's messages as they are, and a `CheckHandoff` leaves no others.
    needs_capsule = conversation.thread or any(not isinstance(m, UserMessage) for m in old)
    if not (old and (needs_capsule or is_long(conversation))):
        return
    summary, capsule = summarize_without_model(conversation.capsule, old, window, can_recall)
    conversation.rewrite([summary, *kept], capsule)


def summarize_without_model(
    earlier: CompactionCapsule | None, messages: Sequence[Message], window: int, can_recall: bool
) -> tuple[UserMessage, CompactionCapsule]:
    """The message that stands in for an `earlier` capsule and `messages`, and its own capsule."""
    earlier = earlier or CompactionCapsule()
    replies = [m.text for m in messages if isinstance(m, AssistantMessage) and m.text.strip()]
    notes = capsule_builder.truncate_for_json(
        "\n\n".join(filter(None, [earlier.notes, *replies[-5:]])), _MAX_NOTES_BYTES
    )
    capsule = capsule_builder.fit(
        replace(capsule_builder.merge_history(earlier, messages), notes=notes), _MAX_CAPSULE_BYTES
    )
    text = capsule_builder.render(capsule_builder.fit(capsule, window // 2), can_recall=can_recall)
    tasks = [m for m in messages if isinstance(m, UserMessage) and m.author == "user"]
    images = tasks[-1].images if tasks and capsule_builder.open_task_size(capsule) else ()
    return UserMessage(text, "soba", images), capsule
