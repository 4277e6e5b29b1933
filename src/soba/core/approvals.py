"""Questions that a run puts to whoever is in charge of it, and their answers."""

from typing import Literal

from msgspec import Struct

SAID_NO = "The user said no. Do not try another way to do the same."
"""What the model is told of a denial that has no reason."""

USER_SAID = "The user said: "
"""Starts a reason that is the user's own words, which compaction keeps."""


class ApprovalRequest(Struct, frozen=True, kw_only=True):
    tool: str
    kind: Literal["edit", "command", "tool"]
    subject: str
    """The exact command, the file's path, or the tool's arguments."""
    reason: str
    """Why this needs an answer, as a sentence for a person."""
    diff: str = ""
    scope: str
    """What a remembered answer covers, as a phrase. Requests with equal scopes share it."""


class Decision(Struct, frozen=True):
    allow: bool
    remember: bool = False
    """Allow the request's whole scope for the rest of the session."""
    reason: str = ""
    """Given to the model with a denial."""


def refusal(words: str) -> Decision:
    """A person's no, with whatever they gave as the reason."""
    return Decision(False, reason=words and USER_SAID + words)


def edit_request(tool: str, paths: str, diff: str, protection: str = "") -> ApprovalRequest:
    """Ask mode's question, or with `protection`, an agent's own about just these paths."""
    return ApprovalRequest(
        tool=tool,
        kind="edit",
        subject=paths,
        reason=protection or "Edits ask first in ask mode.",
        diff=diff,
        scope=f"edits to {paths}" if protection else "every edit in the workspace",
    )
