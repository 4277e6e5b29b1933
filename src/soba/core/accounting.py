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
        self.lacks_usage = False
        """Whether a whole reply came with no usage, so that a limit on cost cannot be kept."""
        self._has_estimate = False

    @property
    def estimated(self) -> bool:
        """Whether there is a cost, and part of it is an estimate."""
        return self._has_estimate and self.cost is not None

    def add(self, report: UsageReported | Result) -> None:
        """Count one request, or one whole run."""
        self.usage += report.usage
        self._has_estimate |= (
            report.cost_estimated if isinstance(report, Result) else report.estimated
        )
        self.cost = None if self.cost is None or report.cost is None else self.cost + report.cost
