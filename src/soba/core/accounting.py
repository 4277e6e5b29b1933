"""Counting tokens and cost, and estimating them where a provider reports none."""

from soba.core.models import Pricing
from soba.core.results import Usage

BYTES_PER_TOKEN = 3
"""English and code take nearer four, and Chinese about three, so estimates err on the high side."""


def estimate_tokens(size: int) -> int:
    """The tokens in `size` bytes of UTF-8 text, without a tokenizer."""
    return size // BYTES_PER_TOKEN


def estimate_cost(pricing: Pricing, input_tokens: int, output_bytes: int) -> float:
    """The cost of a request that ended with no report of its usage."""
    return pricing.cost(Usage(input_tokens, estimate_tokens(output_bytes)))
