"""Giving an agent, word for word, a conversation that began with an app's own messages."""

import itertools

import msgspec

from soba.core.messages import AssistantMessage, Message, UserMessage
from soba.engine.conversation import Conversation

MAX_TRANSCRIPT_BYTES = 300_000
_HEADING = (
    "[Soba: This is the conversation so far, with one message on each line. The assistant is you. "
    "Do not redo a request that has been answered.]"
)
_ENDING = "[Soba: The conversation now continues.]"


def transcript(conversation: Conversation) -> UserMessage | None:
    """A message that quotes `conversation` up to its last reply, or None if it needs a capsule.

    An agent takes only the user's messages, and a capsule would keep few of the replies.
    """
    body = conversation.body
    if conversation.capsule or not (isinstance(body[0], UserMessage) and body[0].from_app):
        return None
    answered = [*itertools.dropwhile(lambda m: isinstance(m, UserMessage), reversed(body))][::-1]
    if not all(map(_is_only_text, answered)):
        return None
    # JSON keeps each message on its line, so that none can pose as another.
    lines = [
        msgspec.json.encode({m.author if isinstance(m, UserMessage) else "assistant": m.text})
        for m in answered
    ]
    if sum(map(len, lines)) + sum(len(m.text) for m in body[len(lines) :]) > MAX_TRANSCRIPT_BYTES:
        return None
    return UserMessage("\n".join([_HEADING, *map(bytes.decode, lines), _ENDING]), "soba")


def _is_only_text(message: Message) -> bool:
    if isinstance(message, UserMessage):
        return not message.images
    return isinstance(message, AssistantMessage) and not message.calls
