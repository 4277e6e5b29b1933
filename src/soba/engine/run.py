"""One run in progress: its numbered events, its totals, and the single way in which it ends."""

import asyncio
import logging
from collections.abc import Coroutine
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

from msgspec import UNSET, Struct
from msgspec.structs import replace

from soba.core.accounting import UsageTotals
from soba.core.approvals import ApprovalRequest, from_subagent
from soba.core.budget import BudgetSpent
from soba.core.clock import event_time, new_id
from soba.core.errors import SobaError
from soba.core.events import (
    AnyEvent,
    ApprovalRequested,
    ApprovalResolved,
    ChildEvent,
    Emit,
    Event,
    HostContacted,
    MessageFinished,
    Notice,
    RetryNotice,
    Routed,
    RunFinished,
    TextDelta,
    ToolStarted,
    UsageReported,
)
from soba.core.messages import AssistantMessage, ToolEffect, UserMessage
from soba.core.results import Result, RunError, RunStatus, RuntimeReceipt
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.engine.conversation import REPLY_INTERRUPTED, Conversation
from soba.engine.receipt_builder import RunReceiptBuilder

if TYPE_CHECKING:
    from soba.core.output_spec import NativeSchema


class RunOutcome(Struct, frozen=True):
    """How a run ended. The runner makes the `Result` from it."""

    status: RunStatus
    error: RunError | None = None


def stopped(status: RunStatus, code: str, message: str) -> RunOutcome:
    """The outcome of a run that did not complete."""
    return RunOutcome(status, RunError(code, message))


CANCELLED = stopped("cancelled", "cancelled", "The run was cancelled.")
# A reader that ignores `child_event` still pays for a child's requests, answers its questions, and
# learns of the hosts that it contacts.
_SHARED_WITH_PARENT = (UsageReported, ApprovalRequested, ApprovalResolved, HostContacted)


class ParentCall(Struct, frozen=True):
    """The tool call that has started a child run."""

    run: "Run"
    call_id: str
    agent: str
    """The name of the sub-agent that it asked for."""


class FilesNote(Struct, frozen=True):
    """What a run's model is told of the app's files."""

    text: str
    reminder: str
    """The short form, for when a compaction or a hand-off has dropped `text`."""


class OutputRequest(Struct):
    """How a run's model is being asked for typed output."""

    instruction: UserMessage
    """Asks for it in words, which every model gets."""
    native: "NativeSchema | None" = None
    """For the runtime's own mechanism, unless that has refused it."""
    correction: UserMessage | None = None
    """The latest message with the errors of an answer."""


class Run:
    """The state of one run, from its first event to its last."""

    def __init__(self, listener: Emit | None, secrets: Secrets, caller: ParentCall | None) -> None:
        self.id = new_id()
        self.parent = parent = caller.run if caller else None
        self.agent = caller.agent if caller else ""
        """The name of the sub-agent, if this is a child run."""
        self._caller = caller
        self.ancestors: tuple[Run, ...] = (parent, *parent.ancestors) if parent else ()
        """The parent first, and the run that a user started last."""
        self.secrets = secrets
        self.inputs: RunInputs = NO_INPUTS
        self.totals = UsageTotals()
        """Its own requests and those of its children."""
        self.runtime_totals = UsageTotals()
        """The requests to its current runtime, with those of the children that share it."""
        self.other_runtimes: list[RuntimeReceipt] = []
        """The parts of the runtimes that have handed it off, or have served only a child."""
        self.receipt = RunReceiptBuilder()
        self.text = ""
        """The last thing that the model said."""
        self.answer = ""
        """The same if it was final, until it has been validated as output."""
        self.output_request: OutputRequest | None = None
        self.files_note: FilesNote | None = None
        self.agent_models: dict[str, str] = {}
        """For each agent runtime that has answered in this run, the model that it last used."""
        self.has_acted = False
        """Whether its current runtime has said or called anything."""
        self.stopping: RunOutcome | None = None
        self.stopped_by_hook: RunOutcome | None = None
        """The outcome that a hook has asked for. It applies once the turn's calls have results."""
        self.listener_error: BaseException | None = None
        self.finished = asyncio.Event()
        self.recorder: Emit | None = None
        """Gets every event but text deltas, whatever becomes of the listener."""
        self.side_tasks: set[asyncio.Task[Any]] = set()
        """Tasks outside the run's work that emit in it. They are cancelled when the work ends."""
        self._listener = listener
        self._partial_reply: list[str] = []
        """The deltas of the message that is still arriving."""
        self._recorded_result: Result | None = None
        self._seq = 0
        self._time, self._time_expires = "", 0.0
        self._work: asyncio.Task[RunOutcome] | None = None
        self._loop = asyncio.get_running_loop()

    @property
    def is_working(self) -> bool:
        """Whether the run's work has begun, and has neither ended nor been told to stop."""
        return bool(self._work and not self._work.done() and not self.stopping)

    def emit(self, event: Event, *, is_from_child: bool = False) -> None:
        """Number an event and pass it to the listener, or wrap it for the parent's.

        It never raises. A listener that does is dropped, and the run is cancelled.
        """
        if self.finished.is_set():
            return
        # There may be thousands of text deltas a second, so those of one millisecond share a time.
        is_text_delta = type(event) is TextDelta
        if not is_text_delta or monotonic() > self._time_expires:
            self._time, self._time_expires = event_time(), monotonic() + 0.001
        self._seq += 1
        event.run_id = self.id
        event.seq = self._seq
        event.time = self._time
        if is_text_delta:
            self._partial_reply.append(event.text)  # type: ignore[attr-defined]
        else:
            if isinstance(event, UsageReported) and not is_from_child:
                self.runtime_totals.add(event)
            self._observe(event)
        if self._caller:
            self._pass_to_parent(event, self._caller)
        try:
            if self._listener:
                self._listener(event)
        except Exception as error:
            self._listener, self.listener_error = None, error
            self.stop()

    def emit_result(self, result: Result, recorded: Result) -> None:
        """Emit the last event. The recorder gets `recorded`, whose `output` is plain JSON."""
        self._recorded_result = recorded
        event = RunFinished(result=result)
        if recorded is not result:
            event.set_plain_result(recorded)
        self.emit(event)

    def record_effect(self, effect: ToolEffect) -> None:
        """Add what a tool call did to the receipt of this run, and of those above it."""
        for run in (self, *self.ancestors):
            run.receipt.add(effect)

    def change_runtime(self, leaving: RuntimeReceipt) -> None:
        """Keep the part of the runtime that has handed the run off, and start the next one's."""
        if self.has_acted or self.other_runtimes or self.runtime_totals.cost != 0:
            self.other_runtimes.append(leaving)
        self.runtime_totals, self.has_acted = UsageTotals(), False

    def handoff_note(self, *texts: str) -> UserMessage:
        """The message for a runtime that takes over. Of Soba's own, a hand-off keeps the last."""
        files = self.files_note.reminder if self.files_note else ""
        output = self.output_request.instruction.text if self.output_request else ""
        return UserMessage("\n".join(filter(None, [*texts, files, output])), author="soba")

    def keep_partial_reply(self, conversation: Conversation) -> None:
        """Save and report the text of a reply that was arriving when the run was stopped.

        Its reasoning has no signature yet and its calls may be incomplete, so neither is kept.
        """
        if not (self.stopping and (text := self.mask("".join(self._partial_reply))).strip()):
            return
        marked = f"{text.rstrip()}\n\n{REPLY_INTERRUPTED}"
        conversation.add(AssistantMessage(marked, interim=True, interrupted=True))
        self.emit(MessageFinished(text=text, interrupted=True))
        self.emit(Notice(code="interrupted", message=REPLY_INTERRUPTED))

    def report_undelivered(self, messages: list[str]) -> None:
        """Hand back the user's messages that the run has ended without giving to the model."""
        for text in messages:
            self.emit(Notice(code="not_steered", message=text, level="warning"))
            if not self._listener:
                logging.getLogger("soba").warning("The run ended before the model got: %r", text)

    def as_asked(self, request: ApprovalRequest) -> ApprovalRequest:
        """A question as the user is to get it: with no secret, and with a sub-agent's name."""
        fields = "subject", "host", "reason", "diff", "scope"
        request = replace(request, **{name: self.mask(getattr(request, name)) for name in fields})
        if self.mask(request.prefix) != request.prefix:
            request = replace(request, prefix="", can_save=False)
        if self.agent:
            reason = from_subagent(self.agent, request.reason)
            request = replace(request, reason=reason, agent=self.agent)
        return request

    def mask(self, text: str) -> str:
        """`text` as it may be shown or stored: with no secret, and valid as Unicode."""
        return replace_surrogates(self.secrets.scrub(text))

    def stop(self, outcome: RunOutcome = CANCELLED) -> None:
        """End the run early, from any thread.

        The work is cancelled only once, so that it can clean up undisturbed.
        """
        if self.stopping or self.finished.is_set():
            return
        self.stopping = outcome
        if self._work and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._work.cancel)

    async def execute(self, work: Coroutine[Any, Any, RunOutcome], minutes: float) -> RunOutcome:
        """Do `work` within the time limit. Every failure and cancellation becomes an outcome."""
        if self.stopping:
            work.close()
            return self.stopping
        self._work = task = asyncio.create_task(work)
        message = f"Stopped at the limit of {minutes:g} minutes (--max-run-minutes)."
        late = stopped("limit", "max_run_minutes", message)
        timer = self._loop.call_later(minutes * 60, self.stop, late) if minutes else None
        await self.wait_uncancellable(task)
        if timer:
            timer.cancel()
        for side_task in list(self.side_tasks):
            side_task.cancel()
            await self.wait_uncancellable(side_task)
        if task.cancelled():
            return self.stopping or CANCELLED
        if not (error := task.exception()):
            return task.result()
        if isinstance(error, BudgetSpent):
            return stopped("limit", error.code, str(error))
        logging.getLogger("soba").debug("The run failed", exc_info=error)
        if isinstance(error, SobaError):
            return stopped("failed", error.code, self.mask(str(error)))
        message = f"Soba has a fault: {error!r}. Run with --debug to see where."
        return stopped("failed", "internal", self.mask(message))

    async def wait_uncancellable(self, task: asyncio.Task[Any]) -> None:
        """Wait for `task`. Cancelling the waiter stops the run, but does not cut the wait short."""
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                self.stop()

    def _pass_to_parent(self, event: Event, caller: ParentCall) -> None:
        event.parent_run_id = caller.run.id
        caller.run.emit(ChildEvent(caller.call_id, caller.agent, cast(AnyEvent, event)))
        if isinstance(event, _SHARED_WITH_PARENT):
            shared = replace(event, _parent_run_id=UNSET)
            if not isinstance(shared, UsageReported):
                shared.call_id = caller.call_id  # the only call that the parent's reader knows
            caller.run.emit(shared, is_from_child=True)

    def _observe(self, event: Event) -> None:
        self.has_acted |= isinstance(event, MessageFinished | ToolStarted)
        if isinstance(event, MessageFinished | ToolStarted | RetryNotice | Routed):
            self._partial_reply.clear()
        if isinstance(event, UsageReported):
            self.totals.add(event)
        elif isinstance(event, MessageFinished) and event.text.strip() and not event.interrupted:
            self.text, self.answer = event.text, event.text if event.final else ""
        elif isinstance(event, HostContacted):
            event.host = self.mask(event.host)
        elif isinstance(event, Notice):
            event.message = self.mask(event.message)
        elif isinstance(event, RunFinished) and self._recorded_result:
            event = replace(event, result=self._recorded_result)
        if self.recorder:
            self.recorder(event)
