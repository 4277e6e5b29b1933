"""The state that a grant's runs and completions share: offers, spending and secrets."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable

from soba.config.credentials import known_secrets
from soba.config.loader import Config
from soba.config.providers import EMBEDDED
from soba.core.errors import SobaError, StorageError
from soba.core.models import CostClass
from soba.core.offers import MachineOffers, RuntimeChoice, UnavailableRuntime
from soba.core.results import CHECK_FAILED, Result
from soba.runtimes.model_runtime_pool import ModelRuntimePool
from soba.worker import grant_policy
from soba.worker.concurrency import ConcurrencyLimiter
from soba.worker.grant_budget import GrantBudget
from soba.worker.grants import Grant, SpendingLedger
from soba.worker.offer_tracker import OfferTracker

_PLAN_LIMIT_COOLDOWN_SECONDS = 900


class GrantState:
    """What one grant currently offers and has spent, and the resources that its work uses."""

    def __init__(
        self,
        grant: Grant,
        limiter: ConcurrencyLimiter,
        pool: ModelRuntimePool,
        has_shell: bool,
        log: Callable[[str], None],
        on_budget_spent: Callable[[], None],
    ) -> None:
        """`on_budget_spent` is called after each charge that leaves nothing of the budget."""
        self.owner_config = grant_policy.load_owner_config()
        self.grant = grant
        self.limiter = limiter
        self.pool = pool
        self.log = log
        self.ledger = SpendingLedger(self.owner_config.home, grant)
        self.budget = GrantBudget(self.ledger, self.spend)
        self.secrets = known_secrets(self.owner_config)
        self.closing = False
        """Whether the worker is shutting down, and so starts no more runs."""
        self.offers_stale = asyncio.Event()
        """Set when the offers should be detected again."""
        self.send_pending = asyncio.Event()
        """Set when there may be a new status or new events to send to the hub."""
        self.session_locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        """For each session, what its run holds. A run that the hub ended may still be stopping."""
        self.tracker = OfferTracker(grant, has_shell, log, self._on_offers_changed)
        self._on_budget_spent = on_budget_spent
        self._cooldown_until: dict[str, float] = {}

    async def refresh_offers(self) -> None:
        """Detect the runtimes and load the owner's settings again. On an error, offer nothing."""
        self.offers_stale.clear()
        await self.tracker.detect()

    def _on_offers_changed(self) -> None:
        with contextlib.suppress(SobaError):  # detection reports it
            self.owner_config = grant_policy.load_owner_config()
            self.secrets = known_secrets(self.owner_config)
        self.send_pending.set()

    def offers(self) -> MachineOffers:
        """The detected runtimes, less those that their cost or a plan's limit rules out now."""
        allowed = grant_policy.filter_by_cost(
            self.tracker.current(), self.grant, self.ledger.remaining
        )
        cooling = [name for name, until in self._cooldown_until.items() if until > time.monotonic()]
        return MachineOffers(
            tuple(offer for offer in allowed.offers if offer.id not in cooling),
            (
                *allowed.withheld,
                *(
                    UnavailableRuntime(name, "Its plan's limit is reached.", "wait")
                    for name in cooling
                ),
            ),
        )

    def change_grant(self, grant: Grant) -> None:
        """Take the grant's new terms, which hold for all work that has yet to begin."""
        self.grant = grant
        self.budget.set_monthly_budget(grant.monthly_budget)
        self.tracker.change_grant(grant)

    def takes_away(self, before: Grant, runtime_id: str, cost_class: CostClass) -> bool:
        """Whether the change from `before` has ended the grant of a runtime that is at work."""
        grant, left = self.grant, self.ledger.remaining
        if grant.monthly_budget < before.monthly_budget and self.ledger.held > left:
            left = 0  # the requests in flight could cost more than the new budget
        allowed = grant_policy.allowed_cost_classes(grant, runtime_id, left)
        return runtime_id not in self.tracker.granted or cost_class not in allowed

    def spend(self, dollars: float) -> None:
        """Charge the grant's budget. A failure to save the ledger is logged, not raised."""
        try:
            self.ledger.add(dollars)
        except StorageError as error:
            self.log(str(error))
        self.send_pending.set()
        if self.ledger.remaining <= 0:
            self._on_budget_spent()

    def update_offers_after(self, result: Result) -> None:
        """Withhold a runtime that a run found unusable, and detect again after any failure."""
        code = result.error.code if result.error else None
        if code == "plan_limit":
            self._cooldown_until[result.runtime] = time.monotonic() + _PLAN_LIMIT_COOLDOWN_SECONDS
        elif result.status == "failed" and code != CHECK_FAILED:
            self.tracker.after_failure(result.runtime, code or "")
            self.offers_stale.set()

    async def recheck(self, runtime_id: str) -> None:
        """Probe a runtime that would not open, so that the hub learns why before the failure."""
        if self.tracker.is_offered(runtime_id):
            await self.tracker.detect([runtime_id])

    @contextlib.asynccontextmanager
    async def keep_model_loaded(self, config: Config, choice: RuntimeChoice) -> AsyncIterator[None]:
        """Keep the embedded model, which is slow to load, in memory for a while after the block.

        Does nothing if `choice` is another runtime.
        """
        async with contextlib.AsyncExitStack() as stack:
            if choice.runtime == EMBEDDED:
                await stack.enter_async_context(self.pool.borrow(config, EMBEDDED, choice.model))
            yield
