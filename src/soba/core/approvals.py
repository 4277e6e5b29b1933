"""Requests for a person's approval, and the answers to them."""

from typing import Literal

from msgspec import Struct

USER_MESSAGE_PREFIX = "The user said: "
"""Introduces the user's own words in a denial. Apps may start a `Decision.reason` with it."""


class ApprovalRequest(Struct, frozen=True, kw_only=True):
    """A tool call that needs approval before it runs."""

    tool: str
    kind: Literal["edit", "command", "tool"]
    subject: str
    """The exact command, the file's path, or the tool's arguments."""
    reason: str
    """Why the call needs approval, as a sentence for a person."""
    diff: str = ""
    scope: str
    """What a remembered answer would cover, as a phrase for a person."""
    host: str = ""
    """The host and port, if the question is whether the command or the tool may connect to them."""
    prefix: str = ""
    """The start of the command, such as `npm test`, if the answer may allow all that start so."""
    can_save: bool = False
    """Whether the answer may be saved in the user's settings: the prefix, or else the scope."""
    agent: str = ""
    """The name of the sub-agent that made the call, if one did. `reason` then starts with it."""


class Decision(Struct, frozen=True):
    """The answer to an `ApprovalRequest`."""

    allow: bool
    remember: bool = False
    """Allow the request's whole scope for the rest of the session."""
    reason: str = ""
    """The explanation that the model gets with a denial."""
    user_message: str = ""
    """The user's own words with a denial. The model gets them, and compaction keeps them."""
    prefix: bool = False
    """Allow the request's prefix, if it has one, for the rest of the session."""
    save: bool = False
    """Allow the request's prefix or scope in later sessions too, if the request can be saved."""


def from_subagent(agent: str, question: str) -> str:
    """Put a sub-agent's name before its question."""
    return f"Sub-agent {agent}: {question}"


def user_denial(user_message: str) -> Decision:
    """Build the decision for a person's denial, with whatever they typed as the reason."""
    return Decision(False, user_message=user_message)


def explain_decision(decision: Decision) -> str:
    """The reason and the user's words as one text, or an empty string if there are neither."""
    quoted = decision.user_message and USER_MESSAGE_PREFIX + decision.user_message
    return " ".join(filter(None, [decision.reason, quoted]))
