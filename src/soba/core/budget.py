"""Reserving a model request's cost from a budget before the request is sent."""

from typing import Protocol

from msgspec import Struct

from soba.core.errors import SobaError
from soba.core.models import Pricing
from soba.core.results import Usage

MIN_OUTPUT_TOKENS = 16
"""The lowest that a budget sets an output limit. OpenAI's Responses API refuses less."""
SETTLEMENT_WAIT_SECONDS = 20
"""How long a request waits for a settlement, when requests in flight hold money that it needs."""


class BudgetSpent(SobaError):
    """A budget has too little left for a request. The message says which budget."""

    code = "budget"

    @classmethod
    def reply_cut_off(cls, limit: int) -> "BudgetSpent":
        """The error for a reply that has reached an output limit that a budget lowered."""
        return cls(
            f"The reply was cut off at {limit} tokens, which is all that the monthly budget "
            "could pay for."
        )


class RequestSize(Struct, frozen=True):
    """The most that one model request can use, and its prices."""

    pricing: Pricing
    input_tokens: int
    """A token for every three bytes of the request."""
    max_output: int
    min_output: int = MIN_OUTPUT_TOKENS
    """The lowest output limit with which the request can be sent."""

    def cost(self, max_output: int) -> float:
        """The most that the request can cost with this output limit."""
        plain = Usage(self.input_tokens, max_output)
        cached = Usage(self.input_tokens, max_output, cache_write_tokens=self.input_tokens)
        return max(self.pricing.cost(plain), self.pricing.cost(cached))

    def affordable_output(self, dollars: float) -> int | None:
        """The highest output limit, up to `max_output`, that `dollars` pays for, if any does."""
        low, high = min(self.min_output, self.max_output), self.max_output
        if self.cost(low) > dollars:
            return None
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.cost(middle) <= dollars else (low, middle - 1)
        return low

    def gains_by_waiting(self, free: float, held: float) -> bool:
        """Whether the request could get a higher limit once the requests in flight have settled.

        They hold `held` dollars, and `free` dollars are left besides.
        """
        return self.affordable_output(free) != self.affordable_output(free + held)


class Reservation(Protocol):
    """Dollars that are set aside for one request. They count as spent until it is settled."""

    @property
    def max_output(self) -> int:
        """The output limit to send, which may be lower than the one asked for."""

    def settle(self, dollars: float) -> None:
        """Replace the amount with the request's real cost. Call it exactly once.

        It neither blocks nor raises, so that a cancelled task can call it.
        """


class Budget(Protocol):
    """A monthly allowance that many requests share: an app's on a hub, or a grant's."""

    async def reserve(self, request: RequestSize) -> Reservation:
        """Set a request's greatest cost aside. Raises BudgetSpent."""
