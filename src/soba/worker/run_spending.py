"""Charging a run's metered requests to its grant's budget."""

from soba.core.budget import RequestSize, Reservation
from soba.core.models import CostClass
from soba.core.offers import METERED
from soba.session.local import LocalSession
from soba.worker.grant_budget import GrantReservation
from soba.worker.grant_state import GrantState


class RunSpending:
    """One run's `Budget`: its grant's, for as long as a metered runtime serves the run."""

    def __init__(self, state: GrantState) -> None:
        self.session: LocalSession | None = None
        """The run's session, once it is open."""
        self._state = state

    def max_cost(self, cost_class: CostClass, requested: float | None = None) -> float:
        """The limit on the run's cost, or 0 for none.

        A metered run always has one, which refuses a model that has no price, ends a run whose
        provider reports no usage, and stops an agent between the requests that Soba sees. It is
        the reservations that share the budget between runs.
        """
        budget = self._state.ledger.remaining if cost_class in METERED else 0
        return min(filter(None, [budget, requested]), default=0)

    async def reserve(self, request: RequestSize) -> Reservation:
        """Reserve from the grant's budget, if the owner pays. Raises BudgetSpent."""
        assert self.session
        if self.session.cost_class in METERED:
            return await self._state.budget.reserve(request)
        return GrantReservation(request.max_output)
