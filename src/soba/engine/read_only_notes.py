"""The notes that tell a model that it is planning or reviewing, and later that this is over.

The system prompt never mentions either, so the latest note in the conversation is the only record
of what the model believes. That makes a resumed, rewound or forked session right by itself.
"""

from collections.abc import Sequence

from soba.core.messages import Message, UserMessage
from soba.engine.conversation import Conversation
from soba.policy.modes import ReadOnlyPurpose

# A note is recognised by its first sentence, which saved sessions hold. Only the rest may change.
_STARTED: dict[ReadOnlyPurpose, str] = {
    "plan": "[Soba: You are planning.",
    "review": "[Soba: You are reviewing.",
}
_ENDED: dict[ReadOnlyPurpose, str] = {
    "plan": "[Soba: Planning is over.",
    "review": "[Soba: The review is over.",
}
_READ_ONLY = (
    "Until Soba says that this is over, the mode is read-only, whatever you were told before: "
    "every change is denied, and commands have no network."
)
_ADVICE: dict[ReadOnlyPurpose, str] = {
    "plan": "Do not carry out the task. Investigate, and then give a plan as your answer: the "
    "steps, the files that each changes, and how to check the result. If you revise it, give all "
    "of it again. Do not ask for approval: the user decides once you have answered.",
    "review": "Only report what you find.",
}
_BACK_TO_MODE = "Its read-only limit is lifted, and the user's own permission mode applies again."


def read_only_note(purpose: ReadOnlyPurpose | None) -> str:
    """The text that tells a model of `purpose`, or an empty string if there is none."""
    return f"{_STARTED[purpose]} {_READ_ONLY} {_ADVICE[purpose]}]" if purpose in _STARTED else ""


def last_told(messages: Sequence[Message]) -> ReadOnlyPurpose | None:
    """What the model is read-only for, going by the latest note in `messages`."""
    for message in reversed(messages):
        if isinstance(message, UserMessage) and message.from_hook:
            for purpose, start in _STARTED.items():
                if message.text.startswith(start):
                    return purpose
                if message.text.startswith(_ENDED[purpose]):
                    return None
    return None


def add_read_only_note(
    conversation: Conversation, purpose: ReadOnlyPurpose | None, *, repeat: bool = False
) -> None:
    """Append a note, if the conversation does not say what `purpose` is now.

    Pass `repeat` before a run's task: a hand-off to an agent keeps only the notes next to that.
    """
    told = last_told(conversation.messages)
    if purpose and (repeat or told != purpose):
        text = read_only_note(purpose)
    elif told and not purpose:
        text = f"{_ENDED[told]} {_BACK_TO_MODE}]"
    else:
        return
    # `from_hook` keeps it with its task at a compaction. Unlike `facts`, it also reaches an agent.
    note = UserMessage(text, author="soba", from_hook=True)
    if conversation.messages[-1:] != [note]:
        conversation.add(note)
