"""Charging a run's metered requests to its grant's budget."""

from soba.core import events
from soba.core.offers import METERED, RuntimeChoice
from soba.session.local import LocalSession
from soba.worker.grant_state import GrantState

_UNPRICED_DOLLARS = 0.25
"""The charge for a request with no reported cost, when its model has no known price."""


class RunSpending:
    """One run's use of its grant's budget."""

    def __init__(self, state: GrantState) -> None:
        self.session: LocalSession | None = None
        """The run's session, once it is open."""
        self._state = state

    def max_cost(self, choice: RuntimeChoice, requested: float | None) -> float:
        """The limit on the run's cost, or 0 for none."""
        budget_left = self._state.ledger.remaining if choice.cost_class in METERED else 0
        return min(filter(None, [budget_left, requested]), default=0)

    def observe(self, event: events.Event) -> None:
        """Charge the cost that an event reports."""
        if isinstance(event, events.UsageReported) and event.cost is not None:
            self.charge_estimate(event.cost)

    def charge_estimate(self, dollars: float | None) -> None:
        """Charge the budget for a metered request whose cost was never reported."""
        if self.session and self.session.cost_class in METERED:
            self._state.spend(_UNPRICED_DOLLARS if dollars is None else dollars)
