"""The stream that every runtime produces and every front end consumes."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from soba.core.approvals import ApprovalRequest
from soba.core.messages import PlanStep
from soba.core.models import CostClass
from soba.core.results import Result, Usage


class Event(Struct, kw_only=True, tag_field="type"):
    """Something that happened in a run. `type` names its kind.

    The run fills in the fields of this base class, so whoever emits an event leaves them out.
    """

    run_id: str = ""
    seq: int = 0
    time: str = ""
    """When it was emitted, as ISO 8601 in UTC."""
    # UNSET keeps the field out of the JSON of a run that has no parent.
    _parent_run_id: str | UnsetType = field(default=UNSET, name="parent_run_id")

    @property
    def type(self) -> str:
        """The kind of event, such as `tool_started`."""
        return str(self.__struct_config__.tag)

    @property
    def parent_run_id(self) -> str | None:
        """The run that started this event's run, or None if no run did."""
        return None if self._parent_run_id is UNSET else self._parent_run_id

    @parent_run_id.setter
    def parent_run_id(self, run_id: str) -> None:
        self._parent_run_id = run_id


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


class RetryNotice(Notice, tag="notice"):
    """A model request failed and is being sent again, which voids its deltas so far.

    In JSON, and to a program that reads `type` and `code`, it is an ordinary notice.
    """

    code: str = "retry"
    message: str = ""
    level: Literal["info", "warning"] = "warning"


class RunFinished(Event, tag="run_finished"):
    result: Result


Emit = Callable[[Event], None]
