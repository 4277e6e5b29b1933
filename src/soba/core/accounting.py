"""Counting tokens and cost, and estimating them where a provider reports none."""

from soba.core.events import UsageReported
from soba.core.models import Pricing
from soba.core.results import Result, Usage

BYTES_PER_TOKEN = 3
"""A cautious ratio, about that of Chinese, for windows and budgets, where a low count does harm."""
TYPICAL_BYTES_PER_TOKEN = 4
"""The ratio of typical English and code, for usage that is reported to the user."""


def estimate_tokens(size: int, bytes_per_token: int = BYTES_PER_TOKEN) -> int:
    """The tokens in `size` bytes of UTF-8 text, without a tokenizer."""
    return size // bytes_per_token


def estimate_cost(pricing: Pricing, input_tokens: int, output_bytes: int) -> float:
    """The cost of a request that ended with no report of its usage."""
    return pricing.cost(Usage(input_tokens, estimate_tokens(output_bytes)))


class UsageTotals:
    """Tokens and cost added up. One request of unknown cost makes the total unknown."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.cost: float | None = 0.0

    def add(self, report: UsageReported | Result) -> None:
        """Count one request, or one whole run."""
        self.usage += report.usage
        self.cost = None if self.cost is None or report.cost is None else self.cost + report.cost
