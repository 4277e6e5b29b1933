"""What is known about a model: its limits, its price and how its reasoning is controlled."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from soba.core.usage import Usage

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
CostClass = Literal["local", "subscription", "own-key", "hosted"]
EditToolName = Literal["edit", "apply_patch"]
Price = Annotated[float, Meta(ge=0)]

_SMALL_WINDOW = 32_768


def is_small_window(window: int) -> bool:
    """Whether a model with a window of this many tokens gets shorter tools and a brief prompt."""
    return window <= _SMALL_WINDOW


class PriceTier(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The prices that apply to a whole request whose input is more than `above` tokens."""

    above: int
    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None


class Pricing(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A model's prices in US dollars per million tokens. A missing cache price is the input's."""

    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None
    tiers: tuple[PriceTier, ...] = ()

    def cost(self, usage: Usage) -> float:
        """The cost of one request in US dollars, at the highest tier that its input exceeds."""
        reached = [tier for tier in self.tiers if usage.input_tokens > tier.above]
        rates = max(reached, key=lambda tier: tier.above, default=None) or self
        uncached = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        read = rates.input if rates.cache_read is None else rates.cache_read
        write = rates.input if rates.cache_write is None else rates.cache_write
        return (
            uncached * rates.input
            + usage.cached_tokens * read
            + usage.cache_write_tokens * write
            + usage.output_tokens * rates.output
        ) / 1e6


FREE = Pricing(0, 0)


class ReasoningSupport(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The reasoning controls that a model declares."""

    control: Literal["none", "effort", "budget", "toggle"]
    """The main control. `none` is a model that has no control, whether it reasons or not."""
    supported_efforts: tuple[Effort, ...] = ()
    supports_budget: bool = False
    supports_toggle: bool = False


class DefaultReasoning(Struct, frozen=True, tag_field="mode", tag="provider_default"):
    """A reasoning setting that leaves the choice to the provider."""

    def __str__(self) -> str:
        return "default"


class ReasoningEffort(Struct, frozen=True, tag_field="mode", tag="effort"):
    """A reasoning setting given as a named level of effort."""

    effort: Effort

    def __str__(self) -> str:
        return self.effort


class ReasoningBudget(Struct, frozen=True, rename="camel", tag_field="mode", tag="budget"):
    """A reasoning setting given as a limit on reasoning tokens."""

    max_tokens: Annotated[int, Meta(gt=0)]

    def __str__(self) -> str:
        return str(self.max_tokens)


class ReasoningToggle(Struct, frozen=True, tag_field="mode", tag="toggle"):
    """A reasoning setting that turns reasoning on or off."""

    enabled: bool

    def __str__(self) -> str:
        return "on" if self.enabled else "off"


Reasoning = DefaultReasoning | ReasoningEffort | ReasoningBudget | ReasoningToggle
"""A request for reasoning. `str()` gives the short form that users type."""
