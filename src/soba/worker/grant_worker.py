"""Serving one grant: acting on the hub's messages, which start runs and completions."""

import asyncio
import contextlib
from collections.abc import Callable

from soba.core import hub_protocol
from soba.core.errors import SobaError, StorageError
from soba.core.hub_protocol import (
    CancelCompletion,
    CancelRun,
    DetectOffers,
    EventsAck,
    HubMessage,
    RunsQueued,
    SetDefaultModel,
    StartCompletion,
    StartRun,
    ToolOrApprovalReply,
    WorkerStatus,
)
from soba.core.missed_runs import HISTORY_FEATURE
from soba.core.offers import RuntimeChoice
from soba.gateway.error_chunks import busy_chunk, error_chunk
from soba.runtimes.model_runtime_pool import ModelRuntimePool
from soba.system import tracing
from soba.worker.completion_failures import updating_offers
from soba.worker.completions import serve_completion
from soba.worker.concurrency import ConcurrencyLimiter, RunSlot, Slot, SlotPriority
from soba.worker.default_models import save_default_model
from soba.worker.grant_state import GrantState
from soba.worker.grants import Grant, worker_folder
from soba.worker.hub_socket import HubSocket
from soba.worker.run_attempt import RunAttempt
from soba.worker.run_execution import GRANT_CHANGED, RunExecution
from soba.worker.run_fetcher import RunFetcher

_FEATURES = (hub_protocol.QUEUE_FEATURE, hub_protocol.DETECT_FEATURE, HISTORY_FEATURE)
_MAX_WAITING = 1000
"""How many runs, and how many completions, a hub may have open here beyond the slots."""
_COMPLETION_WAIT_SECONDS = 300


class GrantWorker:
    """Runs the work that a hub sends under one grant.

    It outlives any one connection, and so do its runs. Completions end with their connection.
    """

    def __init__(
        self,
        grant: Grant,
        limiter: ConcurrencyLimiter,
        pool: ModelRuntimePool,
        has_shell: bool,
        log: Callable[[str], None],
    ) -> None:
        self.state = GrantState(grant, limiter, pool, has_shell, log, self._stop_metered_runs)
        self.attempts: dict[tuple[str, int], RunAttempt] = {}
        """Every attempt that the hub has not yet finished with, by run id and attempt number."""
        self.fetcher = RunFetcher(limiter, grant.id)
        self._max_open = limiter.max_slots + _MAX_WAITING
        self._journal_folder = worker_folder(self.state.owner_config.home) / grant.id / "runs"
        self._completions: dict[str, asyncio.Task[None]] = {}
        self._executions: set[RunExecution] = set()
        self._being_served: dict[str, RuntimeChoice] = {}
        """The completions that have reached their runtime, and are still granted."""
        for path in self._journal_folder.glob("*.jsonl"):
            self._register(RunAttempt.recover(path))

    def status(self) -> WorkerStatus:
        """The message that tells the hub the current offers, the grant's terms and its spending."""
        grant, report = self.state.grant, self.state.offers()
        runtimes = self.state.tracker.granted if grant.plus_local else grant.runtimes
        summary = hub_protocol.GrantSummary(
            grant.access, runtimes, grant.monthly_budget, round(self.state.ledger.spent, 9)
        )
        return WorkerStatus(
            hub_protocol.VERSION,
            report,
            summary,
            _FEATURES,
            self.state.tracker.answered,
            self.state.tracker.chosen_models(report.offers),
        )

    def handle_message(self, message: HubMessage, socket: HubSocket) -> None:
        """Act on one message that came over `socket`, without waiting."""
        match message:
            case StartRun():
                self._start_run(message, socket)
            case RunsQueued() if not self.state.closing:
                self.fetcher.update(message)
            case EventsAck() if attempt := self.attempts.get((message.run, message.attempt)):
                attempt.on_ack(message)
                if message.over:
                    self._remove_attempt(attempt)
            case CancelRun() | ToolOrApprovalReply():
                for attempt in [one for one in self.attempts.values() if one.run_id == message.run]:
                    if isinstance(message, ToolOrApprovalReply):
                        attempt.replies.deliver(message)
                    elif attempt.task and not attempt.task.cancelling():
                        attempt.task.cancel()
            case DetectOffers():
                self.state.tracker.answer(message)
            case SetDefaultModel():
                self._set_default_model(message)
            case StartCompletion() if message.id not in self._completions:
                task = self._completions[message.id] = asyncio.create_task(
                    self._serve_completion(message, socket)
                )
                task.add_done_callback(lambda _: self._completions.pop(message.id))
            case CancelCompletion() if message.id in self._completions:
                self._completions[message.id].cancel()
        self.state.send_pending.set()

    def change_grant(self, grant: Grant) -> None:
        """Apply the grant's new terms, and end the work that uses something they take away."""
        before = self.state.grant
        self.state.change_grant(grant)
        self.state.log("The grant was changed.")
        for execution in self._executions:
            execution.stop_if_not_granted(before)
        for completion_id, choice in list(self._being_served.items()):
            if self.state.takes_away(before, choice.runtime, choice.cost_class):
                del self._being_served[completion_id]
                self._completions[completion_id].cancel()

    def on_disconnect(self) -> None:
        """Cancel the completions, and mark unacknowledged events to be sent again."""
        for task in self._completions.values():
            task.cancel()
        for attempt in self.attempts.values():
            attempt.on_disconnect()

    async def stop(self) -> None:
        """Cancel all runs and completions, and wait for them. Unsent events stay buffered."""
        self.state.closing = True
        self.fetcher.update(RunsQueued(is_answer=True))
        tasks = [
            *self._completions.values(),
            *filter(None, (one.task for one in self.attempts.values())),
        ]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.state.tracker.aclose()

    def _stop_metered_runs(self) -> None:
        for attempt in self.attempts.values():
            attempt.stop_if_metered()

    def _register(self, attempt: RunAttempt) -> None:
        self.attempts[attempt.run_id, attempt.number] = attempt
        attempt.grant = self.state.grant
        attempt.events.has_events = self.state.send_pending

    def _start_run(self, start: StartRun, socket: HubSocket) -> None:
        if (start.run, start.attempt) in self.attempts or self.state.closing:
            return
        attempt = RunAttempt(self._journal_folder, start.run, start.attempt, start.received)
        if start.grace_seconds is not None:
            attempt.confirmation.grace_seconds = start.grace_seconds
        elif not socket.may_be_stale:  # an older hub expects a run to start on receipt
            attempt.confirmation.grant()
        self._register(attempt)
        try:
            attempt.create_journal()
        except StorageError as error:
            attempt.fail(error.code, str(error))
            return
        if start.received:
            attempt.fail("machine_lost", "The machine has lost its journal of this run.")
        elif len(self.attempts) > self._max_open:
            attempt.fail("busy", "The machine has too many runs waiting.")
        else:
            self.state.log(f"Run {start.run} on {start.choice.runtime}")
            priority = start.request.priority
            slot = RunSlot(self.state.limiter, self.fetcher.slot_for(priority), priority)
            self._executions.add(execution := RunExecution(attempt, self.state, start, slot))
            with tracing.continuing(start.traceparent):
                attempt.task = asyncio.create_task(execution.execute())
            attempt.task.add_done_callback(lambda _: self._executions.discard(execution))
            attempt.task.add_done_callback(lambda _: slot.close())
            attempt.task.add_done_callback(
                lambda _: attempt.fail("cancelled", "The run was cancelled.", "cancelled")
            )

    def _remove_attempt(self, attempt: RunAttempt) -> None:
        """Cancel an attempt if it has not ended, and delete it once its task is done."""

        def remove(_: object = None) -> None:
            self.attempts.pop((attempt.run_id, attempt.number), None)
            attempt.discard()

        attempt.awaiting_ack = True  # so that no more of its events are sent
        if attempt.task and not attempt.task.done():
            if not attempt.ended:
                attempt.task.cancel()
            attempt.task.add_done_callback(remove)
        else:
            remove()

    def _set_default_model(self, message: SetDefaultModel) -> None:
        """Save a runtime's default model in the owner's settings.

        Only a model that this grant offers is accepted, and never one that is paid for differently
        from its runtime.
        """
        offer = next((one for one in self.state.offers().offers if one.id == message.runtime), None)
        if offer and message.model in (None, *(m.id for m in offer.models if not m.cost_class)):
            try:
                save_default_model(self.state.owner_config.home, offer.id, message.model)
            except SobaError as error:
                self.state.log(str(error))
            self.state.tracker.start_detecting(offer.id)

    async def _serve_completion(self, message: StartCompletion, socket: HubSocket) -> None:
        limiter, slot = self.state.limiter, Slot(self.state.grant.id, SlotPriority.COMPLETION)
        if len(self._completions) > self._max_open:
            return await socket.send(busy_chunk(message.id, "It has too many completions waiting."))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_COMPLETION_WAIT_SECONDS):
                    await limiter.acquire(slot)
            if not slot.held:
                reason = f"It had no free slot for {_COMPLETION_WAIT_SECONDS} s."
                await socket.send(busy_chunk(message.id, reason))
            # A hub that gave up on the connection during a sleep has had it served elsewhere.
            elif await socket.confirm_open():
                await self._serve_while_granted(message, socket)
        finally:
            limiter.release(slot)

    async def _serve_while_granted(self, message: StartCompletion, socket: HubSocket) -> None:
        self._being_served[message.id] = message.choice
        try:
            send = updating_offers(self.state, message.choice, socket.send)
            await serve_completion(self.state, message, send)
        except asyncio.CancelledError:
            if message.id not in self._being_served:  # the hub is still waiting for it
                await socket.send(
                    error_chunk(message.id, GRANT_CHANGED.message, GRANT_CHANGED.code, 503)
                )
            raise
        finally:
            self._being_served.pop(message.id, None)
