"""The `Budget` of a hosted run or completion: an app's and a user's, shared by every replica."""

import asyncio
import time
import weakref

from soba.core.budget import SETTLEMENT_WAIT_SECONDS, BudgetReserved, RequestSize
from soba.core.request_usage import RequestUsage
from soba.hub import accounts, reservations
from soba.hub.billing import Balance
from soba.hub.bus import MessageBus
from soba.hub.database import Database
from soba.hub.reservations import ReservationRequest

_POLL_SECONDS = 1
_RECOVERY_SECONDS = 3
_SETTLE_SECONDS = 5


class HostedBudgets:
    """One replica's reservations: it makes them, keeps their leases alive and settles them."""

    def __init__(self, database: Database, bus: MessageBus) -> None:
        self._db = database
        self._bus = bus
        self._unsettled: set[str] = set()
        self._queues = weakref.WeakValueDictionary[tuple[str, str | None], asyncio.Lock]()

    async def maintain_leases(self) -> None:
        """Renew this replica's reservations, and charge those of replicas that have died."""
        if ids := list(self._unsettled):
            await self._db.run_autocommit(lambda db: reservations.renew_leases(db, ids))
        # After an outage, the other replicas need a moment to renew theirs.
        if self._db.healthy_seconds > _RECOVERY_SECONDS:
            await self._db.run(reservations.charge_expired)

    async def reserve(self, request: ReservationRequest) -> int:
        """Reserve a request's cost, and return its output limit. Raises BudgetSpent."""
        deadline = time.monotonic() + SETTLEMENT_WAIT_SECONDS
        outcome: int | Balance | None = await self._try_to_reserve(request)
        while isinstance(outcome, Balance):
            outcome = await self._wait_in_queue(request, outcome.user, deadline)
        if outcome is None:
            outcome = await self._try_to_reserve(request, last_try=True)
        if isinstance(outcome, Balance):
            raise BudgetReserved(
                f"What is left of the {outcome.owner}'s monthly budget on this hub is reserved by "
                f"requests in flight, and too little came free in {SETTLEMENT_WAIT_SECONDS} "
                "seconds. Try again."
            )
        return outcome

    def settle(
        self, request: ReservationRequest, used: RequestUsage | None
    ) -> "asyncio.Task[None]":
        """Start storing a request's cost. None is a request that does not count."""

        def settled(task: object) -> None:
            self._unsettled.discard(request.id)
            self._bus.notify(_settlement_subject(request.app_id))

        task = self._db.run_in_background(reservations.settle, request.id, used)
        task.add_done_callback(settled)
        return task

    async def _wait_in_queue(
        self, request: ReservationRequest, user: str | None, deadline: float
    ) -> int | Balance | None:
        """Try after each settlement, until the other budget is what lacks. None is a timeout.

        Only the first in a budget's queue tries, or a settlement would cost a query for each.
        """
        queue = self._queues.setdefault((request.app_id, user), asyncio.Lock())
        async with queue:  # those ahead leave it by their own deadlines
            with self._bus.subscribe(_settlement_subject(request.app_id)) as settlements:
                while (seconds_left := deadline - time.monotonic()) > 0:
                    outcome = await self._try_to_reserve(request)
                    if not isinstance(outcome, Balance) or outcome.user != user:
                        return outcome
                    await settlements.receive(min(_POLL_SECONDS, seconds_left))
        return None

    async def _try_to_reserve(
        self, request: ReservationRequest, last_try: bool = False
    ) -> int | Balance:
        attempt = self._db.run_in_background(reservations.reserve, request, last_try)
        try:
            outcome = await asyncio.shield(attempt)
        except asyncio.CancelledError:
            # The transaction goes on, and what it reserves would be charged when the lease ends.
            attempt.add_done_callback(lambda _: self._release(attempt, request))
            raise
        if not isinstance(outcome, Balance):
            self._unsettled.add(request.id)
        return outcome

    def _release(self, attempt: "asyncio.Task[int | Balance]", request: ReservationRequest) -> None:
        if not (attempt.cancelled() or attempt.exception()):
            self.settle(request, None)


class HostedBudget:
    """The budget that one hosted run or completion reserves from."""

    def __init__(self, budgets: HostedBudgets, app_id: str, user: str, model: str | None) -> None:
        self._model = model
        self._budgets = budgets
        self._app_id = app_id
        self._user = user
        self._settlements: set[asyncio.Task[None]] = set()

    async def reserve(self, request: RequestSize) -> "HostedReservation":
        """Set a request's greatest cost aside, waiting if need be. Raises BudgetSpent."""
        await self.wait_for_settlements()  # or its own last request would lower this one's limit
        wanted = ReservationRequest(
            accounts.new_id("res"), self._app_id, self._user, request, self._model
        )
        return HostedReservation(self, wanted, await self._budgets.reserve(wanted))

    def settle(self, request: ReservationRequest, used: RequestUsage | None) -> None:
        """Start storing the cost of a request that `reserve` admitted."""
        self._settlements.add(task := self._budgets.settle(request, used))
        task.add_done_callback(self._settlements.discard)

    async def wait_for_settlements(self) -> None:
        """Wait until the costs so far are stored, but only a few seconds for the database."""
        if self._settlements:
            await asyncio.wait(self._settlements, timeout=_SETTLE_SECONDS)


class HostedReservation:
    """The dollars that are set aside for one hosted request."""

    def __init__(self, budget: HostedBudget, request: ReservationRequest, max_output: int) -> None:
        self._budget = budget
        self._request = request
        self.max_output = max_output

    def settle(self, dollars: float, used: RequestUsage | None = None) -> None:
        """Replace the amount with the request's cost. With no cost and no `used`, none counts."""
        if dollars and not used:
            used = RequestUsage(cost=dollars)
        self._budget.settle(self._request, used)

    def release(self) -> None:
        """Give the amount back, because the request does not count."""
        self._budget.settle(self._request, None)


def _settlement_subject(app_id: str) -> str:
    return f"budget.{app_id}"
