"""The classes of a run's events, for `isinstance`, `match` and annotations."""

from typing import TYPE_CHECKING

from soba.core.events import (
    ApprovalRequested,
    ApprovalResolved,
    ChildEvent,
    CompactionFinished,
    CompactionStarted,
    HostContacted,
    MessageFinished,
    Notice,
    PlanUpdated,
    ReasoningDelta,
    Routed,
    RunFinished,
    RunStarted,
    TextDelta,
    ToolFinished,
    ToolOutput,
    ToolRequested,
    ToolStarted,
    UsageReported,
)

# At run time `Event` is the base class. A type checker sees the union of its subclasses, as only
# a union is narrowed by a test of `event.type`.
if TYPE_CHECKING:
    from soba.core.events import AnyEvent as Event
else:
    from soba.core.events import Event

__all__ = [
    "ApprovalRequested",
    "ApprovalResolved",
    "ChildEvent",
    "CompactionFinished",
    "CompactionStarted",
    "Event",
    "HostContacted",
    "MessageFinished",
    "Notice",
    "PlanUpdated",
    "ReasoningDelta",
    "Routed",
    "RunFinished",
    "RunStarted",
    "TextDelta",
    "ToolFinished",
    "ToolOutput",
    "ToolRequested",
    "ToolStarted",
    "UsageReported",
]
