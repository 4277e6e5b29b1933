"""Accounting for an agent that sends its own model requests, and holding a budget for them."""

from soba.core.accounting import estimate_tokens
from soba.core.budget import Budget, RequestSize, Reservation
from soba.core.events import Event, ReasoningDelta, RetryNotice, TextDelta, UsageReported
from soba.core.models import FREE, Pricing
from soba.core.results import Usage
from soba.engine.run_context import RunContext

_ASSUMED_PRICING = Pricing(5, 25)
"""For a model with no known price, when a budget or a limit needs a figure."""
_OWN_PROMPT_TOKENS = 20_000
"""What is reserved for an agent's own prompt and tools, until it has reported a request."""
_REPLY_TOKENS = 8000
"""What is reserved for a reply. Soba cannot set an agent's output limit for each request."""


class AgentMeter:
    """Follows a metered agent's events, and estimates each request that reports no cost.

    A budget is charged exactly the costs of the `usage` events that pass through `emit`.
    """

    def __init__(self, context: RunContext, pricing: Pricing | None) -> None:
        self._emit = context.emit
        self._budget: Budget | None = context.budget
        needs_figure = context.budget or context.limits.cost
        self._pricing = pricing or (_ASSUMED_PRICING if needs_figure else None)
        self._input_tokens = 0
        self._output_bytes = 0
        self._in_flight = False
        self._reservation: Reservation | None = None
        self._closing_reservation: Reservation | None = None
        """It holds nothing. Through it, `close` pays for what came with no reservation open."""
        self._unsettled = 0.0

    async def before_request(self, input_tokens: int) -> None:
        """Reserve for a request of about this size, which is to follow. Raises BudgetSpent."""
        if self._budget and self._pricing and not self._reservation:
            if not self._closing_reservation:
                self._closing_reservation = await self._budget.reserve(RequestSize(FREE, 0, 0))
            size = RequestSize(self._pricing, max(input_tokens, _OWN_PROMPT_TOKENS), _REPLY_TOKENS)
            reservation = await self._budget.reserve(size)
            self._settle()  # an agent's calls can overlap, and another may have reserved meanwhile
            self._reservation = reservation
        self._input_tokens, self._in_flight = input_tokens, True

    def emit(self, event: Event) -> None:
        """Take one of the agent's events into account, and pass it on."""
        if isinstance(event, TextDelta | ReasoningDelta):
            self._output_bytes += len(event.text.encode(errors="replace"))
        elif isinstance(event, UsageReported):
            if event.cost is None and self._budget and self._pricing:
                event.cost, event.estimated = self._pricing.cost(event.usage), True
            self._output_bytes, self._in_flight = 0, False
            self._unsettled += event.cost or 0
            self._settle()
        elif isinstance(event, RetryNotice) and self._output_bytes:
            self._report_estimate()  # the reservation stays, for the retry
        self._emit(event)

    def close(self, *, cut_short: bool) -> None:
        """Account for the last request. One that was refused before any text came is free."""
        if (cut_short and self._in_flight) or self._output_bytes:
            self._report_estimate()
        self._settle()
        self._reservation, self._closing_reservation = self._closing_reservation, None
        self._settle()

    def _report_estimate(self) -> None:
        usage = Usage(self._input_tokens, estimate_tokens(self._output_bytes))
        self._output_bytes = 0
        if self._pricing:
            cost = self._pricing.cost(usage)
            self._unsettled += cost
            self._emit(UsageReported(usage=usage, cost=cost, estimated=True))
        else:
            self._emit(UsageReported(usage=Usage(), cost=None))

    def _settle(self) -> None:
        if reservation := self._reservation:
            dollars, self._unsettled, self._reservation = self._unsettled, 0.0, None
            reservation.settle(dollars)
