"""One attempt at a routed run. Its journal is what keeps it from ever being begun twice."""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from soba.config.providers import env_value
from soba.core import events
from soba.core.approvals import ApprovalRequest, Decision
from soba.core.errors import SobaError, StorageError
from soba.core.hub_protocol import StartRun
from soba.core.offers import METERED
from soba.core.results import Result, RunError, RunStatus, Usage
from soba.engine.remote.event_buffer import EventBuffer
from soba.engine.remote.tools import ANSWER_SECONDS, PendingReplies, RemoteTool
from soba.engine.run import stopped
from soba.engine.usage_estimator import BYTES_PER_TOKEN, UsageEstimator
from soba.session.local import LocalSession, open_local
from soba.session.options import SessionOptions
from soba.store.journal import Journal
from soba.worker import grant_policy

if TYPE_CHECKING:
    from soba.worker.grant_worker import GrantWorker

VERSION = 1

_UNPRICED_DOLLARS = 0.25
_FINAL = b'{"type":"run_finished"'
_SPENT = stopped(
    "limit", "budget", "The monthly budget that this machine's owner granted is spent."
)


class Attempt:
    def __init__(self, folder: Path, run: str, number: int, first: int = 0) -> None:
        self.run, self.number = run, number
        self.inbox = PendingReplies()
        self.outbox = EventBuffer(self._keep, first)
        self.task: asyncio.Task[None] | None = None
        self.in_flight = False
        """A batch has been sent on this connection, and is not yet acknowledged."""
        self._journal = Journal(folder / f"{run}.{number}.jsonl")
        self._session: LocalSession | None = None
        self.ended = False

    @classmethod
    def recover(cls, path: Path) -> "Attempt":
        """What an earlier process left. It is reported, and not gone on with."""
        run, _, number = path.stem.rpartition(".")
        header, *lines = path.read_bytes().split(b"\n")[:-1] or [b"{}"]
        first = 0
        with contextlib.suppress(ValueError):
            first = msgspec.json.decode(header, type=dict[str, int]).get("first", 0)
        # Less a line that was cut short, which was never sent.
        os.truncate(path, sum(len(line) + 1 for line in (header, *lines)) if header != b"{}" else 0)
        attempt = cls(path.parent, run, int(number), first)
        attempt.outbox.waiting += lines
        if header == b"{}":
            attempt._journal.append({"version": VERSION, "first": 0})
        if not (lines and lines[-1].startswith(_FINAL)):
            attempt.fail("machine_lost", "The worker stopped in mid-run.")
        return attempt

    def begin(self) -> None:
        """Raises StorageError, as a run that is not on disk could be begun again."""
        self._journal.append({"version": VERSION, "first": self.outbox.acknowledged})
        self._journal.flush(sync=True)
        if failure := self._journal.failure:
            raise StorageError(f"The machine cannot write its journal: {failure.strerror}.")

    def fail(self, code: str, message: str, status: RunStatus = "failed") -> None:
        if not self.ended:
            self.ended = True
            result = Result(status=status, error=RunError(code, message))
            self.outbox.add(events.RunFinished(result=result))

    def discard(self) -> None:
        self._journal.close()
        self._journal.path.unlink(missing_ok=True)

    def stop_for_budget(self) -> None:
        session = self._session
        if session and session.current and session.runtime.cost_class in METERED:
            session.current.stop(_SPENT)

    async def work(self, post: "GrantWorker", start: StartRun) -> None:
        try:
            async with post.slots.one_for(post.grant.id):
                await self._work(post, start)
        except asyncio.CancelledError:
            self.fail("cancelled", "The run was cancelled.", "cancelled")
        except SobaError as error:
            self.fail(error.code, post.secrets.scrub(str(error)))
            post.stale.set()
        except Exception as error:
            post.log(f"A run met a fault: {error!r}")
            self.fail("internal", "The worker has a fault.")

    async def _work(self, post: "GrantWorker", start: StartRun) -> None:
        grant, request = post.grant, start.request
        choice = grant_policy.confirm(start.choice, request.requirements, post.offers())
        left = post.ledger.left if choice.cost_class in METERED else 0
        most = min(filter(None, [left, request.max_cost]), default=0)
        config = grant_policy.config_for(grant, request.user, most)
        patience = float(env_value("SOBA_QUESTION_SECONDS") or ANSWER_SECONDS)
        known = (config.session_folder / f"{start.session}.jsonl").exists()
        if request.session and not known:
            message = "The machine has no log of this session, so it starts afresh."
            self.outbox.add(events.Notice(code="session_lost", message=message, level="warning"))

        async def ask_owner(question: ApprovalRequest) -> Decision:
            if grant.shared:
                return Decision(False, reason="On a shared machine, there is no owner to ask.")
            return await self.inbox.approval(patience)

        options = SessionOptions(
            tools=[RemoteTool(tool, self.inbox) for tool in request.tools],
            approve=ask_owner,
            resume=start.session if known else None,
            name=start.session,
            requirements=request.requirements,
            offers=post.offers,
            choice=choice,
            handoff=request.handoff,
            access=grant.access,
        )
        async with post.keeping_warm(config, choice), open_local(config, options) as session:
            self._session = session
            # Who pays is known for certain only now, from the runtime itself.
            allowed = set(request.accept) & set(grant_policy.classes(grant, post.ledger.left))
            if session.runtime.cost_class not in allowed:
                raise SobaError(f"{choice.runtime} is now paid for in a way that is not allowed.")
            unreported = UsageEstimator(partial(_charge_by_estimate, post, session))
            await session.run(request.prompt, partial(self._hear, post, session, unreported))

    def _hear(
        self,
        post: "GrantWorker",
        session: LocalSession,
        unreported: UsageEstimator,
        event: events.Event,
    ) -> None:
        unreported.observe(event)
        if isinstance(event, events.ApprovalRequested):
            self.inbox.asking = event.call_id
        elif isinstance(event, events.UsageReported):
            if event.cost is not None and session.runtime.cost_class in METERED:
                post.spend(event.cost)
        elif isinstance(event, events.RunFinished):
            self.ended = True
            unreported.end(cut_short=event.result.status == "cancelled")
            post.learn_from(event.result)
            if post.closing and event.result.status == "cancelled":
                error = RunError("machine_lost", "The worker was shut down.")
                event = events.RunFinished(
                    result=replace(event.result, status="failed", error=error)
                )
        self.outbox.add(event)

    def _keep(self, line: bytes) -> None:
        self._journal.append(msgspec.Raw(line))
        if self._journal.failure and self._session:
            self._session.cancel()


def _charge_by_estimate(post: "GrantWorker", session: LocalSession, received_bytes: int) -> None:
    if session.runtime.cost_class not in METERED:
        return
    offer = next((one for one in post.offers().offers if one.id == session.runtime.id), None)
    models = (model for model in offer.models if model.id == session.runtime.model) if offer else ()
    pricing = next((model.pricing for model in models), None) or (offer and offer.pricing)
    guess = Usage(session.standing().tokens, received_bytes // BYTES_PER_TOKEN)
    post.spend(pricing.cost(guess) if pricing else _UNPRICED_DOLLARS)
