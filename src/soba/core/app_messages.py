"""An earlier conversation that an app keeps itself, and how a session begins with it."""

import itertools
from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct

from soba.core.messages import AssistantMessage, Message, UserMessage

_BEFORE_GREETING = "[Soba: You spoke first in this conversation.]"


class AppMessage(Struct, frozen=True, forbid_unknown_fields=True):
    """One message of an earlier conversation."""

    role: Literal["user", "assistant"]
    content: str


def opening_messages(
    given: Iterable[AppMessage], mask: Callable[[str], str] = str
) -> list[Message]:
    """An app's messages in a form that every wire accepts.

    None is blank, the first is not a reply, and no two replies are adjacent.
    """
    opening: list[Message] = []
    said = (message for message in given if message.content.strip())
    for role, group in itertools.groupby(said, lambda message: message.role):
        texts = [mask(message.content) for message in group]
        if role == "user":
            opening += [UserMessage(text, from_app=True) for text in texts]
            continue
        if not opening:
            opening.append(UserMessage(_BEFORE_GREETING, "soba", from_app=True))
        opening.append(AssistantMessage("\n\n".join(texts)))
    return opening
