"""One account of a model, put together from every source in order of authority."""

from typing import Any

from msgspec import Struct

from soba.config.endpoint import Endpoint
from soba.config.settings import Compatibility, ModelDefinition
from soba.core.formatting import tokens
from soba.core.models import FREE, Pricing, ReasoningSupport
from soba.models.listing import ModelListing
from soba.models.profiles import profile
from soba.models.reasoning import controls

ASSUMED_WINDOW = 32_768
_ASSUMED_OUTPUT = 8192
_MOST_OUTPUT = 32_000


class ModelInfo(Struct, frozen=True, kw_only=True):
    provider: str
    id: str
    name: str | None = None
    context_window: int
    max_output: int | None = None
    """The most that the model can write, if any source says."""
    assumed: bool = False
    """No source gave the window."""
    reasoning: ReasoningSupport | None = None
    pricing: Pricing | None = None
    compatibility: tuple[Compatibility, ...] = ()
    tools: bool | None = None
    vision: bool | None = None
    remote: bool = False

    @property
    def sensible_output(self) -> int:
        """Some servers count the requested output against the window, so the most is too much."""
        wanted = min(self.max_output or _ASSUMED_OUTPUT, _MOST_OUTPUT)
        return max(1, min(wanted, self.context_window // 4))

    def columns(self) -> tuple[str, str, str, str]:
        """The window, the output limit, the price and the reasoning, as people are shown them."""
        price = "unknown"
        if self.pricing:
            price = f"{self.pricing.input:g}, {self.pricing.output:g}"
        return (
            "~" * self.assumed + tokens(self.context_window),
            tokens(self.max_output) if self.max_output else "-",
            "free" if self.pricing == FREE else price,
            " ".join(controls(self.reasoning)) or "-",
        )


def defined(endpoint: Endpoint, model: str) -> ModelDefinition | None:
    return next((entry for entry in endpoint.provider.models if entry.id == model), None)


def find_listed(endpoint: Endpoint, model: str, listing: list[ModelListing]) -> ModelListing | None:
    names = (model, f"{model}:latest") if endpoint.provider.adapter == "ollama" else (model,)
    return next((entry for entry in listing if entry.id in names), None)


def describe(
    endpoint: Endpoint, model: str, listing: list[ModelListing], window: int | None = None
) -> ModelInfo:
    """`window` is the user's explicit value. Only the exact id is looked up, never a part of it."""
    own, listed = defined(endpoint, model), find_listed(endpoint, model, listing)
    sources = [own, listed, profile(endpoint.provider.id, model)]

    def first(field: str) -> Any:
        values = (getattr(source, field, None) for source in sources)
        return next((value for value in values if value is not None), None)

    explicit = window or (own and own.context_window)
    window = window or first("context_window")
    metered = endpoint.cost_class in ("own-key", "hosted") or first("remote")
    return ModelInfo(
        provider=endpoint.provider.id,
        id=model,
        name=first("name"),
        context_window=window or ASSUMED_WINDOW,
        max_output=first("max_output"),
        assumed=not explicit and (not window or bool(first("guessed"))),
        reasoning=first("reasoning"),
        pricing=first("pricing") or (None if metered else FREE),
        compatibility=own.compatibility if own else (),
        tools=first("tools"),
        vision=first("vision"),
        remote=bool(first("remote")),
    )
