"""One grant at work: its offers, its runs and its completions, which outlive any connection."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.config.providers import EMBEDDED
from soba.config.user_file import editing_settings, set_setting
from soba.core import hub_protocol
from soba.core.errors import SobaError, StorageError
from soba.core.hub_protocol import (
    CallReply,
    CancelCompletion,
    CancelRun,
    EventsAck,
    HubMessage,
    SetDefaultModel,
    StartCompletion,
    StartRun,
    WorkerMessage,
    WorkerStatus,
)
from soba.core.offers import (
    METERED,
    MachineOffers,
    RuntimeChoice,
    RuntimeRequirements,
    UnavailableRuntime,
)
from soba.core.results import Result
from soba.gateway.chat_completions import CompletionUsage, complete, error_chunk, with_output_limit
from soba.runtimes.pool import RuntimePool
from soba.worker import grant_policy
from soba.worker.attempt import Attempt
from soba.worker.grants import Grant, SpendingLedger, folder_of
from soba.worker.slots import Slots

_MOST_WAITING = 100
_PLAN_LIMIT_SECONDS = 900


class GrantWorker:
    def __init__(
        self,
        grant: Grant,
        slots: Slots,
        pool: RuntimePool,
        has_shell: bool,
        log: Callable[[str], None],
    ) -> None:
        config = grant_policy.owners_config()
        self._config = config
        self.grant = grant
        self.slots = slots
        self.log = log
        self.ledger = SpendingLedger(config.home, grant)
        self.secrets = known_secrets(config)
        self.closing = False
        self.attempts: dict[tuple[str, int], Attempt] = {}
        self.stale = asyncio.Event()
        """The offers are worth finding out afresh."""
        self.news = asyncio.Event()
        """There is something to send."""
        self._pool = pool
        self._has_shell = has_shell
        self._report = MachineOffers()
        self._resting: dict[str, float] = {}
        self._journals = folder_of(config.home) / grant.id / "runs"
        self._completions: dict[str, asyncio.Task[None]] = {}
        for path in self._journals.glob("*.jsonl"):
            self._adopt(Attempt.recover(path))

    async def survey(self) -> None:
        self.stale.clear()
        try:
            self._report = await grant_policy.survey(self.grant, self._has_shell)
            self._config = grant_policy.owners_config()
            self.secrets = known_secrets(self._config)
        except SobaError as error:
            self.log(f"Nothing is offered: {error}")
            self._report = MachineOffers()
        self.news.set()

    def offers(self) -> MachineOffers:
        report = grant_policy.offered(self._report, self.grant, self.ledger.left)
        resting = [name for name, until in self._resting.items() if until > time.monotonic()]
        return MachineOffers(
            tuple(offer for offer in report.offers if offer.id not in resting),
            (
                *report.withheld,
                *(
                    UnavailableRuntime(name, "Its plan's limit is reached.", "wait")
                    for name in resting
                ),
            ),
        )

    def status(self) -> WorkerStatus:
        grant = self.grant
        summary = hub_protocol.GrantSummary(
            grant.access, grant.runtimes, grant.monthly_budget, round(self.ledger.spent, 2)
        )
        return WorkerStatus(hub_protocol.VERSION, self.offers(), summary)

    def obey(self, order: HubMessage, send: Callable[[WorkerMessage], Awaitable[None]]) -> None:
        match order:
            case StartRun():
                self._start(order)
            case EventsAck() if attempt := self.attempts.get((order.run, order.attempt)):
                attempt.outbox.acknowledge(order.received)
                attempt.in_flight = False
                if order.over:
                    self._retire(attempt)
            case CancelRun() | CallReply():
                for attempt in [one for one in self.attempts.values() if one.run == order.run]:
                    if isinstance(order, CallReply):
                        attempt.inbox.deliver(order)
                    elif attempt.task and not attempt.task.cancelling():
                        attempt.task.cancel()
            case SetDefaultModel():
                self._set_default(order)
            case StartCompletion() if order.id not in self._completions:
                task = self._completions[order.id] = asyncio.create_task(
                    self._complete(order, send)
                )
                task.add_done_callback(lambda _: self._completions.pop(order.id))
            case CancelCompletion() if order.id in self._completions:
                self._completions[order.id].cancel()
        self.news.set()

    def disconnected(self) -> None:
        for task in self._completions.values():
            task.cancel()
        for attempt in self.attempts.values():
            attempt.in_flight = False

    async def stop(self) -> None:
        """End all work. What the runs still have to say stays in their outboxes."""
        self.closing = True
        tasks = [
            *self._completions.values(),
            *filter(None, (one.task for one in self.attempts.values())),
        ]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def spend(self, dollars: float) -> None:
        try:
            self.ledger.add(dollars)
        except StorageError as error:
            self.log(str(error))
        self.news.set()
        if self.ledger.left <= 0:
            for attempt in self.attempts.values():
                attempt.stop_for_budget()

    def learn_from(self, result: Result) -> None:
        if result.error and result.error.code == "plan_limit":
            self._resting[result.runtime] = time.monotonic() + _PLAN_LIMIT_SECONDS
        elif result.status == "failed":
            self.stale.set()

    @contextlib.asynccontextmanager
    async def keeping_warm(self, config: Config, choice: RuntimeChoice) -> AsyncIterator[None]:
        """The embedded model takes long to load, so it stays loaded for a while after a run."""
        async with contextlib.AsyncExitStack() as stack:
            if choice.runtime == EMBEDDED:
                await stack.enter_async_context(self._pool.borrowed(config, EMBEDDED, choice.model))
            yield

    def _adopt(self, attempt: Attempt) -> None:
        self.attempts[attempt.run, attempt.number] = attempt
        attempt.outbox.news = self.news

    def _start(self, start: StartRun) -> None:
        if (start.run, start.attempt) in self.attempts or self.closing:
            return
        attempt = Attempt(self._journals, start.run, start.attempt, start.received)
        self._adopt(attempt)
        try:
            attempt.begin()
        except StorageError as error:
            attempt.fail(error.code, str(error))
            return
        if start.received:
            attempt.fail("machine_lost", "The machine has lost its journal of this run.")
        elif len(self.attempts) > _MOST_WAITING:
            attempt.fail("busy", "The machine has too many runs waiting.")
        else:
            self.log(f"Run {start.run} on {start.choice.runtime}")
            attempt.task = asyncio.create_task(attempt.work(self, start))
            attempt.task.add_done_callback(
                lambda _: attempt.fail("cancelled", "The run was cancelled.", "cancelled")
            )

    def _retire(self, attempt: Attempt) -> None:
        def forget(_: object = None) -> None:
            self.attempts.pop((attempt.run, attempt.number), None)
            attempt.discard()

        attempt.in_flight = True  # nothing more of it is sent
        if attempt.task and not attempt.task.done():
            if not attempt.ended:
                attempt.task.cancel()
            attempt.task.add_done_callback(forget)
        else:
            forget()

    def _set_default(self, order: SetDefaultModel) -> None:
        """Only among what this grant offers, and never to a model that is paid for differently."""
        offer = next((one for one in self.offers().offers if one.id == order.runtime), None)
        if offer and order.model in (None, *(m.id for m in offer.models if not m.cost_class)):
            try:
                with editing_settings(grant_policy.owners_config().home) as content:
                    chosen = {**content.get("defaultModels", {}), offer.id: order.model}
                    set_setting(
                        content, "defaultModels", {k: v for k, v in chosen.items() if v}, "The hub"
                    )
            except SobaError as error:
                self.log(str(error))
            self.stale.set()

    async def _complete(
        self, order: StartCompletion, send: Callable[[WorkerMessage], Awaitable[None]]
    ) -> None:
        try:
            if len(self._completions) > _MOST_WAITING:
                raise SobaError("The machine has too many completions waiting.")
            async with self.slots.one_for(self.grant.id):
                wish = RuntimeRequirements(accept=(order.choice.cost_class,), family="model")
                choice = grant_policy.confirm(order.choice, wish, self.offers())
                async with self._pool.borrowed(
                    self._config, choice.runtime, choice.model
                ) as runtime:
                    body, tally, held = order.body, CompletionUsage(), 0.0
                    metered = choice.cost_class in METERED
                    if metered and (pricing := runtime.info.pricing):
                        # The most that it can cost is held back first, and settled afterwards.
                        body, worst = with_output_limit(body, runtime.target.max_output)
                        if (held := pricing.cost(worst)) > self.ledger.left:
                            raise SobaError(
                                "The request could cost more than is left of the owner's budget."
                            )
                        self.ledger.add(held)
                    try:
                        async with contextlib.aclosing(
                            complete(order.id, runtime, body, tally)
                        ) as pieces:
                            async for piece in pieces:
                                await send(piece)
                    finally:
                        if metered:
                            self.spend(tally.dollars(runtime) - held)
        except SobaError as error:
            code, status = ("rejected", 400) if error.code == "rejected" else ("unavailable", 503)
            await send(error_chunk(order.id, self.secrets.scrub(str(error)), code, status))
        except Exception as error:
            self.log(f"A completion met a fault: {error!r}")
            await send(error_chunk(order.id, "The worker has a fault.", "internal", 500))
