"""The events of a run, which every runtime produces and every front end consumes."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from soba.core.app_values import encode_app_value
from soba.core.approvals import ApprovalRequest
from soba.core.messages import PlanStep
from soba.core.models import CostClass
from soba.core.result_extent import ResultExtent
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
        # Each class repeats its tag as a `Literal`, by which type checkers narrow `AnyEvent`.
        return str(self.__struct_config__.tag)

    @property
    def parent_run_id(self) -> str | None:
        """The run that started this event's run, or None if no run did."""
        return None if self._parent_run_id is UNSET else self._parent_run_id

    @parent_run_id.setter
    def parent_run_id(self, run_id: str) -> None:
        self._parent_run_id = run_id

    def to_dict(self) -> dict[str, Any]:
        """The event as plain JSON values, as a hub and `--json` send it."""
        return msgspec.json.decode(encode_app_value(self), type=dict[str, Any])


class RunStarted(Event, tag="run_started"):
    """A run has begun, in this session and workspace, on this runtime and model."""

    type: ClassVar[Literal["run_started"]] = "run_started"
    session_id: str
    runtime: str
    model: str
    workspace: str


class Routed(Event, tag="routed"):
    """A runtime and model were matched to the run. It comes again if the run changes runtime."""

    type: ClassVar[Literal["routed"]] = "routed"
    runtime: str
    model: str
    cost_class: CostClass
    profile: Literal["machine", "hosted"] = "machine"
    machine: str = ""
    """The id of the machine that serves the run, if a hub has routed it to one."""


class TextDelta(Event, tag="text_delta"):
    """A streamed piece of the next `message` event's text.

    A `notice` with code `retry` voids the pieces so far.
    """

    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str


class ReasoningDelta(Event, tag="reasoning_delta"):
    """A streamed piece of the model's reasoning."""

    type: ClassVar[Literal["reasoning_delta"]] = "reasoning_delta"
    text: str


class MessageFinished(Event, tag="message"):
    """The model has finished a message. It holds the whole text that the deltas previewed."""

    type: ClassVar[Literal["message"]] = "message"
    text: str
    reasoning: str = ""
    final: bool = False
    """True if the model asked for no tool, so that this is its answer."""
    interrupted: bool = False
    """True if the run was stopped during the message, and `text` is the part that had arrived."""


class ToolStarted(Event, tag="tool_started"):
    """The model has called a tool. The call may still need approval before it runs."""

    type: ClassVar[Literal["tool_started"]] = "tool_started"
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolRequested(Event, tag="tool_requested"):
    """A run served through a hub is waiting for the app to run one of the app's own tools."""

    type: ClassVar[Literal["tool_requested"]] = "tool_requested"
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolOutput(Event, tag="tool_output"):
    """A bounded preview of what a running tool prints."""

    type: ClassVar[Literal["tool_output"]] = "tool_output"
    call_id: str
    text: str


class ToolFinished(Event, tag="tool_finished", omit_defaults=True, dict=True):
    """A tool call has ended. `text` is its result, and `diff` shows any edit that it made."""

    type: ClassVar[Literal["tool_finished"]] = "tool_finished"
    call_id: str
    name: str
    text: str
    # A field with a factory is always in the JSON. The later ones are there only when set.
    is_error: bool = field(default_factory=bool)
    diff: str = field(default_factory=str)
    exit_code: int | None = field(default_factory=lambda: None)
    interrupted: bool = field(default_factory=bool)
    """True if the run ended during a command. `text` then has its output so far, and a note."""
    skipped: bool = False
    """True if the call was not run, because the user sent a message first."""
    extent: ResultExtent | None = None
    """The lines that a read returned, or how much a search found."""
    changed: tuple[str, ...] = ()
    """The files that the call changed."""
    denied: bool = False
    """True if the call was not run, because the user, the policy or a hook refused it."""

    def uncut_text(self) -> str:
        """The result with whatever was cut from `text` for the model, as far as that was kept.

        Only the process that ran the tool has more than `text`. Call it on getting the event, as
        the file of a command's output is soon removed.
        """
        read: Callable[[], str] | None = self.__dict__.get("_read_uncut")
        return read() if read else self.text

    def set_uncut_source(self, read: Callable[[], str]) -> None:
        """Say where `uncut_text` comes from. It is no field, and so never reaches the JSON."""
        self.__dict__["_read_uncut"] = read


class ApprovalRequested(Event, tag="approval_requested"):
    """A tool call is waiting for approval. An `approval_resolved` event follows."""

    type: ClassVar[Literal["approval_requested"]] = "approval_requested"
    call_id: str
    request: ApprovalRequest


class ApprovalResolved(Event, tag="approval_resolved"):
    """An approval request has been allowed or denied."""

    type: ClassVar[Literal["approval_resolved"]] = "approval_resolved"
    call_id: str
    allowed: bool
    reason: str = ""


class HostContacted(Event, tag="host_contacted"):
    """A call, or a command that it left running, is making its first connection to a host."""

    type: ClassVar[Literal["host_contacted"]] = "host_contacted"
    call_id: str
    host: str
    port: int


class PlanUpdated(Event, tag="plan"):
    """The model has changed its plan. `steps` is the whole new plan."""

    type: ClassVar[Literal["plan"]] = "plan"
    steps: tuple[PlanStep, ...]


Trigger = Literal[
    "hard_limit", "overflow", "threshold", "milestone", "turn_complete", "manual", "server"
]
"""What caused a compaction."""


class CompactionStarted(Event, tag="compaction_started"):
    """Compaction has begun on a conversation of about `tokens` tokens."""

    type: ClassVar[Literal["compaction_started"]] = "compaction_started"
    trigger: Trigger
    tokens: int


class CompactionFinished(Event, tag="compaction_finished"):
    """Compaction has ended. `before` and `after` are the conversation's size in tokens."""

    type: ClassVar[Literal["compaction_finished"]] = "compaction_finished"
    trigger: Trigger
    method: Literal["stubs", "capsule", "none"]
    """How room was made: `stubs` replaced old tool results with short notes, and `capsule` replaced
    old history with a summary. With `none` the summary freed too little, so nothing changed.
    """
    before: int
    after: int


class UsageReported(Event, tag="usage"):
    """One model request's tokens and cost."""

    type: ClassVar[Literal["usage"]] = "usage"
    usage: Usage
    cost: float | None
    estimated: bool = False
    """Whether these are Soba's estimates, as the request ended with no full report of its usage."""


class Notice(Event, tag="notice"):
    """Information or a warning about the run: a `code` for programs and a `message` for people."""

    type: ClassVar[Literal["notice"]] = "notice"
    code: str
    message: str
    level: Literal["info", "warning"] = "info"
    done: int | None = None
    total: int | None = None
    """The size of a long job, of which `done` is finished, in a notice with code `progress`.

    Each such notice replaces the one before.
    """


class RetryNotice(Notice, tag="notice"):
    """A model request failed and is being sent again, which voids its deltas so far.

    In JSON, and to a program that reads `type` and `code`, it is an ordinary notice.
    """

    code: str = "retry"
    message: str = ""
    level: Literal["info", "warning"] = "warning"


class RunFinished(Event, tag="run_finished", dict=True):
    """The run has ended with `result`. This is always its last event."""

    type: ClassVar[Literal["run_finished"]] = "run_finished"
    result: Result

    def set_plain_result(self, result: Result) -> None:
        """Keep the result as it was before `output` became the app's type, for `to_dict`.

        That type may add defaults, or write a value in another way than the model did.
        """
        self.__dict__["_plain_result"] = result

    def to_dict(self) -> dict[str, Any]:
        """The event as plain JSON values, as a hub and `--json` send it."""
        output = self.__dict__.get("_plain_result", self.result).output
        return Event.to_dict(replace(self, result=replace(self.result, output=output)))


class ChildEvent(Event, tag="child_event"):
    """An event of a sub-agent's run, which the `task` call `call_id` has started."""

    type: ClassVar[Literal["child_event"]] = "child_event"
    call_id: str
    agent: str
    """The sub-agent's name."""
    event: "AnyEvent"


AnyEvent = (
    RunStarted
    | Routed
    | TextDelta
    | ReasoningDelta
    | MessageFinished
    | ToolStarted
    | ToolRequested
    | ToolOutput
    | ToolFinished
    | ApprovalRequested
    | ApprovalResolved
    | HostContacted
    | PlanUpdated
    | CompactionStarted
    | CompactionFinished
    | UsageReported
    | Notice
    | RunFinished
    | ChildEvent
)
"""Every kind of event. To a type checker, this is the public `soba.Event`."""

PREVIEW_EVENTS = (TextDelta, ReasoningDelta, ToolOutput)
"""The kinds of event whose text a later event has too."""

Emit = Callable[[Event], None]
"""A callback that receives events."""
