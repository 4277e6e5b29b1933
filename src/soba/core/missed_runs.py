"""The runs of a hub's session that took place elsewhere, as the next runtime is given them.

They hold only text, so that a hub cannot claim, for example, that a file has been read.
"""

from msgspec import Struct

HISTORY_FEATURE = "history"
"""The feature of a worker that reads `StartRun.missed`."""


class PastReply(Struct, frozen=True, omit_defaults=True, tag="reply"):
    """A message from the model. `final` marks its answer."""

    text: str
    final: bool = False


class PastCall(Struct, frozen=True, omit_defaults=True, tag="call"):
    """A tool call and its result, which is None if the hub has none."""

    name: str
    arguments: str
    """A JSON object."""
    result: str | None = None
    is_error: bool = False


class PastRun(Struct, frozen=True, omit_defaults=True):
    """A run that has ended: its prompt, what the model did, and the result's status."""

    id: str
    status: str
    prompt: str | None = None
    """None if it was too large to load."""
    steps: tuple[PastReply | PastCall, ...] = ()


class MissedRuns(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a machine, or the hub's own runtime, lacks of a session's history."""

    last_run: str
    """The id of the latest run that this accounts for, even if its content is not here."""
    runs: tuple[PastRun, ...] = ()
    """The oldest first."""
    deleted: int = 0
    """How many more runs there were, whose content the hub's retention has deleted."""
    shortened: bool = False
    """Whether anything else was left out, because the history is too long."""
    returning: bool = False
    """Whether the receiver has served the session before."""
    other_machine: bool = False
    """Whether any of the runs was on another machine, whose files the receiver lacks."""
