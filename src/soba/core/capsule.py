"""The structured summary that stands in for old history, as the session log stores it."""

from msgspec import Struct

from soba.core.messages import PlanStep
from soba.core.results import Check


class UserNote(Struct, frozen=True, omit_defaults=True):
    """One message of the user's."""

    text: str
    answered: bool = False


class Capsule(Struct, frozen=True, omit_defaults=True):
    """Code fills in every field but `notes`. Each list runs from oldest to newest."""

    said: tuple[UserNote, ...] = ()
    plan: tuple[PlanStep, ...] = ()
    changed: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    commands: tuple[Check, ...] = ()
    notes: str = ""
    """The model's decisions, findings and next steps."""
    notes_missing: bool = False
    """The notes do not cover the latest of the history that this stands in for."""
    partial: tuple[str, ...] = ()
    """The lists that have lost entries for lack of room."""
