"""The capsule: a structured summary that replaces old history, as the session log stores it."""

from msgspec import Struct

from soba.core.messages import PlanStep
from soba.core.results import ReceiptCheck


class RetainedUserMessage(Struct, frozen=True, omit_defaults=True):
    """A message from the user, kept in a capsule with whether the model has answered it."""

    text: str
    answered: bool = False
    denial: bool = False
    """The user wrote it in denying a tool call."""


class CompactionCapsule(Struct, frozen=True, omit_defaults=True):
    """A structured summary of the history that compaction has removed.

    Code fills in every field but `notes`. Each list runs from oldest to newest.
    """

    said: tuple[RetainedUserMessage, ...] = ()
    """The user's messages."""
    plan: tuple[PlanStep, ...] = ()
    changed: tuple[str, ...] = ()
    """The paths of the files that were changed."""
    read: tuple[str, ...] = ()
    """The paths of the files that were read and not changed."""
    commands: tuple[ReceiptCheck, ...] = ()
    notes: str = ""
    """The model's decisions, findings and next steps."""
    notes_missing: bool = False
    """Whether `notes` fails to cover the latest part of the removed history."""
    partial: tuple[str, ...] = ()
    """The names of the lists that have lost entries for lack of room."""
    last_job: int = 0
    """The highest id of a job, which a resumed session must not use again."""
