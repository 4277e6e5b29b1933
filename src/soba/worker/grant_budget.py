"""Reserving the cost of requests from a grant's budget, which its runs and completions share."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from msgspec import Struct

from soba.core.budget import (
    SETTLEMENT_WAIT_SECONDS,
    BudgetReserved,
    BudgetSpent,
    RequestSize,
    Reservation,
)
from soba.worker.grants import SpendingLedger

_LEFTOVER_DOLLARS = 0.01
"""What is left of a mostly spent budget is written off below this, once it fails to pay."""
_SPENT = "The monthly budget that this machine's owner granted has too little left for a request."
_HELD = (
    "The monthly budget that this machine's owner granted is held by other requests, and none of "
    f"them has ended in {SETTLEMENT_WAIT_SECONDS} seconds. Try again later."
)


class GrantReservation(Struct, frozen=True):
    """A `Reservation` from a grant's budget. By default it holds nothing, and charges nothing."""

    max_output: int
    on_settle: Callable[[float], None] = lambda dollars: None

    def settle(self, dollars: float, used: object = None) -> None:
        """Replace what is held with the request's real cost."""
        self.on_settle(dollars)


class GrantBudget:
    """The `Budget` of one grant. Requests that must wait for money are served in order."""

    def __init__(self, ledger: SpendingLedger, spend: Callable[[float], None]) -> None:
        """`spend` adds a cost to the ledger and saves it, without raising."""
        self._ledger = ledger
        self._spend = spend
        self._queue = asyncio.Lock()
        self._settled = asyncio.Event()
        self._last_settlement = float("-inf")

    async def reserve(self, request: RequestSize) -> Reservation:
        """Set a request's greatest cost aside, on disk. Raises BudgetSpent or StorageError."""
        if not request.cost(request.max_output):
            return GrantReservation(request.max_output, self._spend)
        arrived = asyncio.get_running_loop().time()
        async with self._queue:
            limit = await self._wait_for_output_limit(request, arrived)
            self._ledger.hold(dollars := request.cost(limit))
        return GrantReservation(limit, functools.partial(self._settle, dollars))

    def set_monthly_budget(self, dollars: float) -> None:
        """Change the budget, and have a request that waits for money look again."""
        self._ledger.set_budget(dollars)
        self._settled.set()

    async def _wait_for_output_limit(self, request: RequestSize, arrived: float) -> int:
        """Wait while requests in flight hold money that this one needs, and keep ending."""
        with contextlib.suppress(TimeoutError):
            while not (limit := self._output_limit(request, last_try=False)):
                self._settled.clear()
                deadline = max(arrived, self._last_settlement) + SETTLEMENT_WAIT_SECONDS
                async with asyncio.timeout_at(deadline):
                    await self._settled.wait()
        if not (limit := limit or self._output_limit(request, last_try=True)):
            raise BudgetReserved(_HELD)
        return limit

    def _output_limit(self, request: RequestSize, last_try: bool) -> int | None:
        """The limit to send now, or None to wait. Raises BudgetSpent if waiting cannot help."""
        ledger = self._ledger
        if (wanted := request.affordable_output(ledger.remaining)) is None:
            if not ledger.held and ledger.remaining < min(_LEFTOVER_DOLLARS, ledger.spent):
                ledger.close_month()
                self._spend(0)
            raise BudgetSpent(_SPENT)
        return request.output_to_grant(wanted, ledger.remaining - ledger.held, last_try)

    def _settle(self, held: float, dollars: float) -> None:
        self._ledger.release(held)
        self._spend(dollars)
        self._last_settlement = asyncio.get_running_loop().time()
        self._settled.set()
