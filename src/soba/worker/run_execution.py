"""Executing a run that a hub has routed to this machine."""

import asyncio

from msgspec.structs import replace

from soba.config.providers import env_value
from soba.config.runtime_registry import runtime_entries
from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.errors import SobaError
from soba.core.hub_protocol import StartRun
from soba.core.results import RunError
from soba.engine.remote.event_guard import EventSizeGuard
from soba.engine.remote.tools import REPLY_TIMEOUT_SECONDS, RemoteTool
from soba.models.reply_limits import limited_replies
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.worker import grant_policy
from soba.worker.concurrency import RunSlot
from soba.worker.grant_state import GrantState
from soba.worker.grants import Grant
from soba.worker.run_attempt import RunAttempt
from soba.worker.run_files import fetch_attachments
from soba.worker.run_spending import RunSpending

GRANT_CHANGED = RunError("grant_changed", "The machine's owner has taken away what this was using.")


class RunExecution:
    """Runs an attempt's prompt in a local session, within its grant."""

    def __init__(
        self, attempt: RunAttempt, state: GrantState, start: StartRun, slot: RunSlot
    ) -> None:
        self._attempt = attempt
        self._state = state
        self._start = start
        self._slot = slot
        attempt.replies.while_waiting = slot.released
        self._spending = RunSpending(state)
        self._guard = EventSizeGuard(attempt.events.add, lambda _: self._cancel_session())
        self._began_under: Grant | None = None
        self._is_withdrawn = False

    def stop_if_not_granted(self, before: Grant) -> None:
        """End the run if the change from `before` takes away its files, runtime or money."""
        state, attempt, choice = self._state, self._attempt, self._start.choice
        # A run that has not begun will get the new terms.
        if not (self._began_under and attempt.task) or attempt.ended or attempt.task.cancelling():
            return
        if session := attempt.session:  # it may have moved to another runtime
            choice = replace(choice, runtime=session.runtime_id, cost_class=session.cost_class)
        if grant_policy.takes_files_away(self._began_under, state.grant) or state.takes_away(
            before, choice.runtime, choice.cost_class
        ):
            self._is_withdrawn = True
            attempt.task.cancel()

    async def execute(self) -> None:
        """Wait for a slot and run the prompt. An error or a cancellation becomes the result."""
        state = self._state
        try:
            await self._slot.acquire()
            async with state.session_locks.setdefault(self._start.session, asyncio.Lock()):
                await self._attempt.confirm()
                with limited_replies():
                    await self._run_session()
        except asyncio.CancelledError:
            if self._is_withdrawn:
                self._attempt.fail(GRANT_CHANGED.code, GRANT_CHANGED.message, "limit")
            self._attempt.fail("cancelled", "The run was cancelled.", "cancelled")
        except SobaError as error:
            await state.recheck(self._start.choice.runtime)
            self._attempt.fail(error.code, state.secrets.scrub(str(error)))
        except Exception as error:
            state.log(f"A run met a fault: {error!r}")
            self._attempt.fail("internal", "The worker has a fault.")

    async def _run_session(self) -> None:
        state, start = self._state, self._start
        grant, request = state.grant, start.request
        self._began_under = grant
        choice = grant_policy.confirm_choice(start.choice, request.requirements, state.offers())
        max_cost = self._spending.max_cost(choice.cost_class, request.max_cost)
        config = grant_policy.config_for(grant, request.user, max_cost)
        is_agent = choice.runtime in runtime_entries(config.settings)
        self._slot.family = "agent" if is_agent else "model"
        approval_timeout = float(env_value("SOBA_QUESTION_SECONDS") or REPLY_TIMEOUT_SECONDS)
        has_log = (config.session_folder / f"{start.session}.jsonl").exists()
        is_new_here = start.missed and not start.missed.returning
        if request.session and not (has_log or is_new_here or request.messages):
            message = "The machine has no log of this session, so it starts afresh."
            self._attempt.events.add(
                events.Notice(code="session_lost", message=message, level="warning")
            )

        async def ask_owner(question: ApprovalRequest) -> Decision:
            if grant.shared:
                return Decision(False, reason="On a shared machine, there is no owner to ask.")
            return await self._attempt.replies.approval(approval_timeout)

        options = SessionOptions(
            tools=[RemoteTool(tool, self._attempt.replies) for tool in request.tools],
            approve=ask_owner,
            resume=start.session if has_log else None,
            name=start.session,
            check=request.check,
            requirements=request.requirements,
            offers=state.offers,
            choice=choice,
            handoff=request.handoff,
            access=grant.access,
            system=request.system,
            instructions=request.instructions,
            builtin_tools=request.builtin_tools,
            max_turns=request.max_turns,
            messages=request.messages or (),
            budget=self._spending,
            cost_limit=self._spending.max_cost,
            before_step=self._before_step,
        )
        async with state.keep_model_loaded(config, choice), open_local(config, options) as session:
            self._attempt.session = self._spending.session = session
            session.stop_jobs_with_each_run()
            session.catch_up(start.missed)
            # Check the cost class again: only the opened runtime knows it for certain.
            allowed = set(request.accept) & set(
                grant_policy.allowed_cost_classes(
                    state.grant, session.runtime_id, state.ledger.remaining
                )
            )
            if session.cost_class not in allowed:
                raise SobaError(f"{choice.runtime} is now paid for in a way that is not allowed.")
            async with fetch_attachments(grant, start) as (images, files):
                await session.run(
                    request.prompt, self._on_event, images, None, request.inputs(files)
                )

    def _on_event(self, event: events.Event) -> None:
        state = self._state
        if isinstance(event, events.ApprovalRequested):
            self._attempt.replies.approval_call_id = event.call_id
        elif isinstance(event, events.RunFinished):
            self._attempt.ended = True
            self._attempt.take_files(event.result)
            state.update_offers_after(event.result)
            if self._is_withdrawn and event.result.status == "cancelled":
                event = events.RunFinished(
                    result=replace(event.result, status="limit", error=GRANT_CHANGED)
                )
            elif state.closing and event.result.status == "cancelled":
                error = RunError("machine_lost", "The worker was shut down.")
                event = events.RunFinished(
                    result=replace(event.result, status="failed", error=error)
                )
        self._guard.add(event)

    def _cancel_session(self) -> None:
        if session := self._attempt.session:
            session.cancel()

    async def _before_step(self) -> None:
        await self._slot.yield_if_batch()
        await self._attempt.confirm()
