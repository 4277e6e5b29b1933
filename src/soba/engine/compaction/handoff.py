"""The capsule through which a session moves from one runtime to another.

No model writes any of it: the one that did the work may be the one whose limit was reached.
"""

from msgspec.structs import replace

from soba.core.capsule import Capsule
from soba.core.messages import AssistantMessage, UserMessage
from soba.engine.compaction import capsule as capsules
from soba.engine.compaction.token_estimator import TokenEstimator
from soba.engine.conversation import Conversation

_MOST_BYTES = 60_000
_NOTES_BYTES = 8000
_LONG_TOKENS = 150_000

GO_ON = UserMessage(
    "[Another agent was working on the user's latest request, and had to stop. Look at the state "
    "of the files, and finish it. Do not repeat what is done.]",
    author="soba",
)


def is_long(conversation: Conversation) -> bool:
    return TokenEstimator().of(conversation.messages) > _LONG_TOKENS


def hand_over(conversation: Conversation, window: int, *, can_recall: bool) -> None:
    """Leave only a capsule and the last message, which is the user's or GO_ON."""
    *old, last = conversation.body
    if not old:
        return
    earlier = conversation.capsule or Capsule()
    said = [m.text for m in old if isinstance(m, AssistantMessage) and m.text.strip()]
    notes = capsules.cut("\n\n".join(filter(None, [earlier.notes, *said[-5:]])), _NOTES_BYTES)
    capsule = capsules.fit(replace(capsules.merge_history(earlier, old), notes=notes), _MOST_BYTES)
    text = capsules.render(capsules.fit(capsule, window // 2), can_recall=can_recall)
    tasks = [m for m in old if isinstance(m, UserMessage) and m.author == "user"]
    images = tasks[-1].images if tasks and capsules.open_task_size(capsule) else ()
    conversation.rewrite([UserMessage(text, "soba", images), last], capsule)
