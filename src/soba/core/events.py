"""The stream that every runtime produces and every front end consumes."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from soba.core.approvals import ApprovalRequest
from soba.core.messages import PlanStep
from soba.core.models import CostClass
from soba.core.results import Result, Usage


class Event(Struct, kw_only=True, tag_field="type"):
    """`run_id` and `seq` are stamped by the session; whoever emits an event leaves them out."""

    run_id: str = ""
    seq: int = 0

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class RunStarted(Event, tag="run_started"):
    session_id: str
    runtime: str
    model: str
    workspace: str


class Routed(Event, tag="routed"):
    """The outcome of a match. It comes again if the run moves to another runtime."""

    runtime: str
    model: str
    cost_class: CostClass
    profile: Literal["machine", "hosted"] = "machine"
    machine: str = ""
    """Its id, for a run that a hub has routed to one."""


class TextDelta(Event, tag="text_delta"):
    """A preview of the next `message`. A `notice` with code `retry` voids the preview so far."""

    text: str


class ReasoningDelta(Event, tag="reasoning_delta"):
    text: str


class MessageFinished(Event, tag="message"):
    text: str
    reasoning: str = ""
    final: bool = False
    """True if the model asked for no tool, so that this is its answer."""


class ToolStarted(Event, tag="tool_started"):
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolRequested(Event, tag="tool_requested"):
    """A routed run waits for the app to carry out a call of one of its own tools."""

    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolOutput(Event, tag="tool_output"):
    """A bounded preview of what a running tool prints."""

    call_id: str
    text: str


class ToolFinished(Event, tag="tool_finished"):
    call_id: str
    name: str
    text: str
    is_error: bool = False
    diff: str = ""
    exit_code: int | None = None


class ApprovalRequested(Event, tag="approval_requested"):
    call_id: str
    request: ApprovalRequest


class ApprovalResolved(Event, tag="approval_resolved"):
    call_id: str
    allowed: bool
    reason: str = ""


class PlanUpdated(Event, tag="plan"):
    steps: tuple[PlanStep, ...]


Trigger = Literal[
    "hard_limit", "overflow", "threshold", "milestone", "turn_complete", "manual", "server"
]


class CompactionStarted(Event, tag="compaction_started"):
    trigger: Trigger
    tokens: int


class CompactionFinished(Event, tag="compaction_finished"):
    trigger: Trigger
    method: Literal["stubs", "capsule", "none"]
    """`none`: the capsule turned out to free too little, so the history is as it was."""
    before: int
    after: int


class UsageReported(Event, tag="usage"):
    """One model request's tokens and cost."""

    usage: Usage
    cost: float | None


class Notice(Event, tag="notice"):
    code: str
    message: str
    level: Literal["info", "warning"] = "info"
    done: int | None = None
    total: int | None = None
    """With code `progress`: how much of a long job is done. Each replaces the one before."""


class RunFinished(Event, tag="run_finished"):
    result: Result


Emit = Callable[[Event], None]
