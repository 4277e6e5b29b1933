"""Turns a run's stored events into the steps that its page shows."""

from contextlib import suppress
from typing import ClassVar, Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from soba.core import events, formatting
from soba.core.child_progress import describe_in_full
from soba.core.messages import PlanStep
from soba.engine.conversation import INTERRUPTED, NOT_STARTED
from soba.hub import event_log, tables
from soba.hub.runs import RunRow

MAX_ANSWER_CHARACTERS = 50_000
MAX_OUTPUT_CHARACTERS = 20_000

_SUBJECT_CHARACTERS = 200
_MAX_PLAN_STEPS = 100
_STEPS_AT_ONCE = 100
_BYTES_AT_ONCE = 1 << 20
_MARKDOWN_AT_ONCE = 50_000
"""In characters, as Markdown takes far longer to render than other text."""
_HARD_LIMIT_FACTOR = 8
"""How far past those three a reading may go, to reach the end of a call or a message."""

Outcome = Literal[
    "running", "waiting", "done", "failed", "denied", "skipped", "interrupted", "unknown"
]
_ShownEvent = (
    events.TextDelta
    | events.MessageFinished
    | events.ToolStarted
    | events.ToolOutput
    | events.ToolFinished
    | events.ApprovalRequested
    | events.ApprovalResolved
    | events.PlanUpdated
    | events.CompactionFinished
    | events.Notice
    | events.Routed
    | events.ChildEvent
)
_decoder: msgspec.json.Decoder[_ShownEvent] = msgspec.json.Decoder(_ShownEvent)


class Excerpt(Struct, frozen=True):
    """The start or the end of a text, and how many characters were left out."""

    text: str = ""
    left_out: int = 0
    is_end: bool = False
    seq: int | None = None
    """The event that holds the whole text, if a single one does."""


class TextStep(Struct):
    """A message from the model, which may still be arriving."""

    kind: ClassVar = "text"
    seq: int
    text: Excerpt = Excerpt()
    cut_short: bool = False


class NoticeStep(Struct):
    """Something that Soba says about the run."""

    kind: ClassVar = "notice"
    seq: int
    text: Excerpt
    is_warning: bool = False


class PlanUpdateStep(Struct):
    """The model's plan, as it stood at one moment."""

    kind: ClassVar = "plan"
    seq: int
    steps: tuple[PlanStep, ...]


class CallStep(Struct):
    """A tool call, with its outcome and its output so far."""

    kind: ClassVar = "call"
    seq: int
    name: str
    subject: str = ""
    """What it acts on, fitted to one line."""
    whole_subject: Excerpt | None = None
    """The same as it was written, if `subject` differs from that."""
    is_command: bool = False
    outcome: Outcome = "running"
    detail: str = ""
    """The exit code, the lines that changed, or how much was read."""
    output: Excerpt = Excerpt()
    is_diff: bool = False
    has_child: bool = False
    """Whether `output` is an account of a sub-agent's work."""


Step = TextStep | NoticeStep | PlanUpdateStep | CallStep


class Steps(Struct, frozen=True):
    """The steps that begin after the event `after`."""

    items: list[Step]
    after: int
    settled: int
    """No step up to this event will change again, so the next reading starts after it."""
    has_more: bool


def latest_start(db: sa.Connection, run: RunRow) -> int:
    """Return the event after which a run's latest steps begin. It is 0 for a short run."""
    starts = sa.select(tables.events.c.seq).filter_by(run_id=run.id)
    starts = starts.where(event_log.has_type(("message", "tool_started")))
    latest = db.scalars(starts.order_by(tables.events.c.seq.desc()).limit(_STEPS_AT_ONCE)).all()
    return int(latest[-1]) - 1 if len(latest) == _STEPS_AT_ONCE else 0


def read_steps(db: sa.Connection, run: RunRow, after: int) -> Steps:
    """Read a bounded number of a run's steps, from the event after `after`."""
    builder, settled, size, markdown = _StepBuilder(), after, 0, 0
    for seq, data, _ in event_log.read_rows(db, run.id, after):
        if event := _decode(data):
            builder.add(seq, event)
        if isinstance(event, events.MessageFinished):
            markdown += min(len(event.text), MAX_ANSWER_CHARACTERS)
        size += len(data)
        share = max(
            len(builder.steps) / _STEPS_AT_ONCE,
            size / _BYTES_AT_ONCE,
            markdown / _MARKDOWN_AT_ONCE,
        )
        if share > _HARD_LIMIT_FACTOR or (run.finished is not None and seq >= run.last_seq):
            builder.end_open_steps()
        if builder.is_settled:
            settled = seq
            if share > 1 and seq < run.last_seq:
                return Steps(builder.steps, after, settled, has_more=True)
    return Steps(builder.steps, after, settled, has_more=False)


def whole_text(db: sa.Connection, run: RunRow, seq: int) -> str | None:
    """Return all of the text that an `Excerpt` with this `seq` is a part of."""
    data = db.scalar(sa.select(tables.events.c.data).filter_by(run_id=run.id, seq=seq))
    match event := _decode(data or b""):
        case events.MessageFinished():
            return event.text
        case events.Notice():
            return event.message
        case events.ToolStarted():
            return formatting.call_subject(event.name, event.arguments)
        case events.ToolFinished():
            return event.diff or event.text
    return None


def start_of(text: str, limit: int, seq: int | None = None) -> Excerpt:
    """Cut a text to its first `limit` characters."""
    return Excerpt(text[:limit], max(0, len(text) - limit), seq=seq)


def _end_of(output: str, left_out: int = 0, seq: int | None = None) -> Excerpt:
    left_out += max(0, len(output) - MAX_OUTPUT_CHARACTERS)
    return Excerpt(output[-MAX_OUTPUT_CHARACTERS:], left_out, is_end=True, seq=seq)


def _decode(data: bytes) -> _ShownEvent | None:
    with suppress(ValueError, RecursionError):  # of another kind, or a worker's unchecked event
        return _decoder.decode(data)
    return None


class _StepBuilder:
    """Builds steps from events, which it is given in order."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._text: TextStep | None = None
        self._calls: dict[str, CallStep] = {}
        self._denied: set[str] = set()

    @property
    def is_settled(self) -> bool:
        """Whether no later event can change a step."""
        return not (self._text or self._calls)

    def add(self, seq: int, event: _ShownEvent) -> None:
        """Apply the next event."""
        match event:
            case events.TextDelta():
                step = self._open_text(seq)
                text = start_of(step.text.text + event.text, MAX_ANSWER_CHARACTERS)
                step.text = Excerpt(text.text, step.text.left_out + text.left_out)
            case events.MessageFinished() if self._text or event.text.strip():
                step, self._text = self._open_text(seq), None
                step.text = start_of(event.text, MAX_ANSWER_CHARACTERS, seq)
                step.cut_short = event.interrupted
            case events.ToolStarted():
                self._start_call(seq, event)
            case events.ToolOutput() if call := self._calls.get(event.call_id):
                call.output = _end_of(call.output.text + event.text, call.output.left_out)
            case events.ChildEvent() if call := self._calls.get(event.call_id):
                steps = call.output.text + describe_in_full(event.event)
                call.output, call.has_child = _end_of(steps, call.output.left_out), True
            case events.ApprovalRequested() if call := self._calls.get(event.call_id):
                call.outcome = "waiting"
                if event.request.host:  # its answer is about one connection, and not the call
                    call.outcome = "running"
            case events.ApprovalResolved() if call := self._calls.get(event.call_id):
                if call.outcome == "waiting" and not event.allowed:
                    self._denied.add(event.call_id)
                call.outcome = "running"
            case events.ToolFinished():
                self._finish_call(seq, event)
            case events.PlanUpdated():
                self.steps.append(PlanUpdateStep(seq, event.steps[:_MAX_PLAN_STEPS]))
            case events.CompactionFinished() if event.method != "none":
                before, after = map(formatting.tokens, (event.before, event.after))
                text = Excerpt(f"Compacted from {before} to {after} tokens.")
                self.steps.append(NoticeStep(seq, text))
            # An interrupted answer has its own mark.
            case events.Notice() if event.code not in ("progress", "interrupted"):
                if event.code == "retry" and self._text:  # which voids the deltas so far
                    self.steps.remove(self._text)
                    self._text = None
                text = start_of(event.message, MAX_OUTPUT_CHARACTERS, seq)
                self.steps.append(NoticeStep(seq, text, event.level == "warning"))
            case events.Routed():
                self.end_open_steps()

    def end_open_steps(self) -> None:
        """Keep what has arrived of the message and the calls whose end will not be seen."""
        if self._text:
            self._text.cut_short, self._text = True, None
        while self._calls:
            self._calls.popitem()[1].outcome = "unknown"

    def _open_text(self, seq: int) -> TextStep:
        if not self._text:
            self._text = TextStep(seq)
            self.steps.append(self._text)
        return self._text

    def _start_call(self, seq: int, event: events.ToolStarted) -> None:
        if earlier := self._calls.get(event.call_id):
            earlier.outcome = "unknown"
        subject = formatting.call_subject(event.name, event.arguments)
        call = self._calls[event.call_id] = CallStep(
            seq,
            formatting.one_line(event.name, _SUBJECT_CHARACTERS),
            formatting.one_line(subject, _SUBJECT_CHARACTERS),
            is_command="command" in event.arguments,
        )
        if call.subject != subject.strip():
            call.whole_subject = start_of(subject, MAX_OUTPUT_CHARACTERS, seq)
        self.steps.append(call)

    def _finish_call(self, seq: int, event: events.ToolFinished) -> None:
        if not (call := self._calls.pop(event.call_id, None)):  # it began before this reading
            call = CallStep(seq, formatting.one_line(event.name, _SUBJECT_CHARACTERS))
            self.steps.append(call)
        # An older worker does not set `denied`.
        call.outcome = _outcome(event, event.denied or event.call_id in self._denied)
        self._denied.discard(event.call_id)
        if event.diff:
            call.detail = "+{} −{}".format(*formatting.count_changed_lines(event.diff))
            call.output = start_of(formatting.diff_body(event.diff), MAX_OUTPUT_CHARACTERS, seq)
            call.is_diff = True
        elif call.has_child:
            call.output = _end_of(f"{call.output.text}\n{event.text}", call.output.left_out)
        elif call.is_command:
            call.detail = f"exit {event.exit_code}" if event.exit_code else ""
            call.output = _end_of(event.text, seq=seq)
        else:
            call.detail = formatting.describe_extent(event.extent)
            call.output = start_of(event.text, MAX_OUTPUT_CHARACTERS, seq)


def _outcome(event: events.ToolFinished, denied: bool) -> Outcome:
    if event.skipped or (event.is_error and event.text == NOT_STARTED):
        return "skipped"
    if event.interrupted or event.text == INTERRUPTED:  # only a command has the flag
        return "interrupted"
    if not event.is_error:
        return "done"
    return "denied" if denied else "failed"
