"""Executing a run that a hub has routed to this machine."""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from soba.config.providers import env_value
from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.errors import SobaError, StorageError
from soba.core.hub_protocol import StartRun
from soba.core.offers import METERED
from soba.core.results import Result, RunError, RunStatus
from soba.engine.remote.event_buffer import EventBuffer
from soba.engine.remote.tools import REPLY_TIMEOUT_SECONDS, PendingAppReplies, RemoteTool
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.store.journal import AppendOnlyJournal
from soba.worker import grant_policy
from soba.worker.grant_state import GrantState

VERSION = 1

_UNPRICED_DOLLARS = 0.25
"""The charge for a request with no reported cost, when its model has no known price."""
_RUN_FINISHED_PREFIX = b'{"type":"run_finished"'
_BUDGET_SPENT = "The monthly budget that this machine's owner granted is spent."


class RunAttempt:
    """One attempt at a routed run: its session, its buffered events and its journal on disk.

    The journal keeps the attempt from being started twice, even after the worker restarts.
    """

    def __init__(self, folder: Path, run_id: str, number: int, first: int = 0) -> None:
        """`first` is the number of this attempt's events that the hub already has."""
        self.run_id, self.number = run_id, number
        self.replies = PendingAppReplies()
        self.events = EventBuffer(self._write_to_journal, first)
        self.task: asyncio.Task[None] | None = None
        self.awaiting_ack = False
        """Whether a batch has been sent on this connection and is not yet acknowledged."""
        self._journal = AppendOnlyJournal(folder / f"{run_id}.{number}.jsonl")
        self._session: LocalSession | None = None
        self.ended = False
        """Whether the run has emitted its final event."""

    @classmethod
    def recover(cls, path: Path) -> "RunAttempt":
        """Rebuild an attempt from an earlier process's journal, so that its events can be sent.

        A run that had not finished is reported as failed, and is never resumed.
        """
        run_id, _, number = path.stem.rpartition(".")
        header, *lines = path.read_bytes().split(b"\n")[:-1] or [b"{}"]
        first = 0
        with contextlib.suppress(ValueError):
            first = msgspec.json.decode(header, type=dict[str, int]).get("first", 0)
        # Drop an incomplete last line, which was never sent.
        os.truncate(path, sum(len(line) + 1 for line in (header, *lines)) if header != b"{}" else 0)
        attempt = cls(path.parent, run_id, int(number), first)
        attempt.events.unacknowledged += lines
        if header == b"{}":
            attempt._journal.append({"version": VERSION, "first": 0})
        if not (lines and lines[-1].startswith(_RUN_FINISHED_PREFIX)):
            attempt.fail("machine_lost", "The worker stopped in mid-run.")
        return attempt

    def create_journal(self) -> None:
        """Write the journal's header and sync it to disk.

        Raises StorageError if that fails, because a run with no journal could be started again.
        """
        self._journal.append({"version": VERSION, "first": self.events.acknowledged})
        self._journal.flush(sync=True)
        if failure := self._journal.failure:
            raise StorageError(f"The machine cannot write its journal: {failure.strerror}.")

    def fail(self, code: str, message: str, status: RunStatus = "failed") -> None:
        """End the run with an error, unless it has ended already."""
        if not self.ended:
            self.ended = True
            result = Result(status=status, error=RunError(code, message))
            self.events.add(events.RunFinished(result=result))

    def discard(self) -> None:
        """Close and delete the journal, once the hub needs no more of this attempt."""
        self._journal.close()
        self._journal.path.unlink(missing_ok=True)

    def stop_if_metered(self) -> None:
        """Stop the run as over budget, if it is in progress on a metered runtime."""
        session = self._session
        if session and session.cost_class in METERED:
            session.stop_at_limit("budget", _BUDGET_SPENT)

    async def execute(self, state: GrantState, start: StartRun) -> None:
        """Wait for a slot and run the prompt. An error or a cancellation becomes the result."""
        try:
            async with state.limiter.slot(state.grant.id):
                await self._run_session(state, start)
        except asyncio.CancelledError:
            self.fail("cancelled", "The run was cancelled.", "cancelled")
        except SobaError as error:
            self.fail(error.code, state.secrets.scrub(str(error)))
            state.offers_stale.set()
        except Exception as error:
            state.log(f"A run met a fault: {error!r}")
            self.fail("internal", "The worker has a fault.")

    async def _run_session(self, state: GrantState, start: StartRun) -> None:
        grant, request = state.grant, start.request
        choice = grant_policy.confirm_choice(start.choice, request.requirements, state.offers())
        budget_left = state.ledger.remaining if choice.cost_class in METERED else 0
        max_cost = min(filter(None, [budget_left, request.max_cost]), default=0)
        config = grant_policy.config_for(grant, request.user, max_cost)
        approval_timeout = float(env_value("SOBA_QUESTION_SECONDS") or REPLY_TIMEOUT_SECONDS)
        has_log = (config.session_folder / f"{start.session}.jsonl").exists()
        if request.session and not has_log:
            message = "The machine has no log of this session, so it starts afresh."
            self.events.add(events.Notice(code="session_lost", message=message, level="warning"))

        async def ask_owner(question: ApprovalRequest) -> Decision:
            if grant.shared:
                return Decision(False, reason="On a shared machine, there is no owner to ask.")
            return await self.replies.approval(approval_timeout)

        options = SessionOptions(
            tools=[RemoteTool(tool, self.replies) for tool in request.tools],
            approve=ask_owner,
            resume=start.session if has_log else None,
            name=start.session,
            check=request.check,
            requirements=request.requirements,
            offers=state.offers,
            choice=choice,
            handoff=request.handoff,
            access=grant.access,
            charge_estimate=partial(self._charge_estimate, state),
        )
        async with state.keep_model_loaded(config, choice), open_local(config, options) as session:
            self._session = session
            session.stop_jobs_with_each_run()
            # Check the cost class again: only the opened runtime knows it for certain.
            allowed = set(request.accept) & set(
                grant_policy.allowed_cost_classes(grant, state.ledger.remaining)
            )
            if session.cost_class not in allowed:
                raise SobaError(f"{choice.runtime} is now paid for in a way that is not allowed.")
            await session.run(request.prompt, partial(self._on_event, state, session))

    def _on_event(
        self,
        state: GrantState,
        session: LocalSession,
        event: events.Event,
    ) -> None:
        if isinstance(event, events.ApprovalRequested):
            self.replies.approval_call_id = event.call_id
        elif isinstance(event, events.UsageReported):
            if event.cost is not None and session.cost_class in METERED:
                state.spend(event.cost)
        elif isinstance(event, events.RunFinished):
            self.ended = True
            state.update_offers_after(event.result)
            if state.closing and event.result.status == "cancelled":
                error = RunError("machine_lost", "The worker was shut down.")
                event = events.RunFinished(
                    result=replace(event.result, status="failed", error=error)
                )
        self.events.add(event)

    def _charge_estimate(self, state: GrantState, dollars: float | None) -> None:
        """Charge the budget for a metered request whose cost was never reported."""
        if self._session and self._session.cost_class in METERED:
            state.spend(_UNPRICED_DOLLARS if dollars is None else dollars)

    def _write_to_journal(self, line: bytes) -> None:
        """Append an encoded event, and cancel the run if the journal cannot be written."""
        self._journal.append(msgspec.Raw(line))
        if self._journal.failure and self._session:
            self._session.cancel()
