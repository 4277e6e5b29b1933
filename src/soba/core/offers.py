"""What a machine can serve, and what a run asks for."""

from typing import Literal

from msgspec import Struct

from soba.core.models import CostClass, Pricing, ReasoningSupport

Need = Literal["files", "shell"]

METERED: tuple[CostClass, ...] = ("own-key", "hosted")
UNMETERED: tuple[CostClass, ...] = ("local", "subscription")


class OfferedModel(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str | None = None
    context_window: int | None = None
    reasoning: ReasoningSupport | None = None
    tools: bool = True
    """False if it is known not to call any."""
    cost_class: CostClass | None = None
    """Only where it is not the offer's, as for a model that a local Ollama relays."""
    pricing: Pricing | None = None


class Offer(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    version: str | None = None
    family: Literal["agent", "model"]
    models: tuple[OfferedModel, ...] = ()
    default_model: str | None = None
    """None is Auto for an agent runtime. A model runtime then needs a model to be named."""
    native_tools: tuple[str, ...] = ()
    capabilities: tuple[Need, ...] = ("files", "shell")
    cost_class: CostClass
    pricing: Pricing | None = None
    """The default model's, if it is metered."""
    app_tools: bool = True
    signed_in: bool | None = None


class UnavailableRuntime(Struct, frozen=True):
    id: str
    reason: str
    fix: str


class MachineOffers(Struct, frozen=True):
    offers: tuple[Offer, ...] = ()
    withheld: tuple[UnavailableRuntime, ...] = ()


class RuntimeRequirements(Struct, frozen=True, kw_only=True):
    """Both lists are in order of preference. With no `runtimes`, any will do."""

    accept: tuple[CostClass, ...] = UNMETERED
    runtimes: tuple[str, ...] | None = None
    model: str | None = None
    needs: tuple[Need, ...] = ()
    app_tools: bool = False
    max_cost: float = 0
    family: Literal["agent", "model"] | None = None


class RuntimeChoice(Struct, frozen=True, omit_defaults=True):
    runtime: str
    model: str | None
    cost_class: CostClass
    machine: str = ""


class RejectedRuntime(Struct, frozen=True, omit_defaults=True):
    runtime: str
    reason: str
    machine: str = ""


class MatchResult(Struct, frozen=True):
    choices: tuple[RuntimeChoice, ...]
    """The best first."""
    passed_over: tuple[RejectedRuntime, ...]
