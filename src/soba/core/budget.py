"""Reserving a model request's cost from a budget before the request is sent."""

from typing import Protocol

from msgspec import Struct

from soba.core.errors import SobaError
from soba.core.models import Pricing
from soba.core.request_usage import RequestUsage
from soba.core.results import Usage

MIN_OUTPUT_TOKENS = 16
"""The lowest that a budget sets an output limit. OpenAI's Responses API refuses less."""
IMAGE_TOKENS = 5000
"""What is reserved for an image. It is billed by its pixels, so its bytes say nothing."""
FAILURES_AFTER_WORK = ("timeout", "cut_off", "bad_response")
"""After these, the provider may bill the request though no output has come."""
SETTLEMENT_WAIT_SECONDS = 20
"""How long a request waits for a settlement, when requests in flight hold money that it needs."""
_AMPLE_OUTPUT = 4096
_USEFUL_OUTPUT = 1024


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


class BudgetReserved(BudgetSpent):
    """Requests in flight still hold what is left of a budget, so a later try may succeed."""


class RequestSize(Struct, frozen=True):
    """The most that one model request can use, and its prices."""

    pricing: Pricing
    input_tokens: int
    """A token for every three bytes of the request."""
    max_output: int
    min_output: int = MIN_OUTPUT_TOKENS
    """The lowest output limit with which the request can be sent."""
    tries: int = 1
    """How many times it may be sent, and billed."""

    def cost(self, max_output: int) -> float:
        """The most that the request can cost with this output limit."""
        plain = Usage(self.input_tokens, max_output)
        cached = Usage(self.input_tokens, max_output, cache_write_tokens=self.input_tokens)
        return self.tries * max(self.pricing.cost(plain), self.pricing.cost(cached))

    def affordable_output(self, dollars: float) -> int | None:
        """The highest output limit, up to `max_output`, that `dollars` pays for, if any does."""
        low, high = min(self.min_output, self.max_output), self.max_output
        if self.cost(high) <= dollars:
            return high
        if self.cost(low) > dollars:
            return None
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.cost(middle) <= dollars else (low, middle - 1)
        return low

    def output_to_grant(self, wanted: int, free: float, last_try: bool) -> int | None:
        """The output limit to send now, or None to wait for requests in flight to settle.

        The unspent money pays for `wanted`, and they have reserved all but `free` dollars of it.
        That lowers the limit only a little, or on the `last_try` to what is still useful.
        """
        limit = self.affordable_output(max(0, free))
        enough = _USEFUL_OUTPUT if last_try else max(wanted // 2, _AMPLE_OUTPUT)
        return None if limit is None or limit < min(wanted, enough) else limit


class Reservation(Protocol):
    """Dollars that are set aside for one request. They count as spent until it is settled."""

    @property
    def max_output(self) -> int:
        """The output limit to send, which may be lower than the one asked for."""

    def settle(self, dollars: float, used: RequestUsage | None = None) -> None:
        """Replace the amount with the request's real cost. Call it exactly once.

        It neither blocks nor raises, so that a cancelled task can call it. `used` has the same
        cost, or None for an unknown one, and the tokens for a hub's daily usage. It is left
        out for a request that got no answer and was free, which a hub does not count.
        """


class Budget(Protocol):
    """A monthly allowance that many requests share: an app's on a hub, or a grant's."""

    async def reserve(self, request: RequestSize) -> Reservation:
        """Set a request's greatest cost aside. Raises BudgetSpent."""
