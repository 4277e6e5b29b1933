"""The runtimes that a machine offers, a run's requirements, and the result of matching them."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from soba.core.models import CostClass, Pricing, ReasoningSupport
from soba.core.stored_files import StoredFile

Need = Literal["files", "shell", "vision"]
"""A capability that a run can require of a runtime.

`vision` is a model's, and never one of an offer's `capabilities`, where the first release's hub
would refuse it.
"""

CHECK_FEATURE = "check"
"""The feature of a worker that can run a request's `check`."""
WRITE_FEATURE = "write_files"
"""The feature of a worker that puts a run's `files` in its folder. Any other attaches them."""
RUN_FEATURES = (
    *("system", "instructions", "builtin_tools", "max_turns", "messages"),
    *("images", "files", "output_schema", "keep_files"),
)
"""The fields of a run request that the first release's worker would ignore. Each is a feature."""
FORMAT_FEATURES = {
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "embeddings": "/v1/embeddings",
}
"""The feature of each API format that the first release's worker would take for chat."""

Access = Literal["none", "read", "write"]
"""How much of its folder a grant gives to an app."""
METERED: tuple[CostClass, ...] = ("own-key", "hosted")
UNMETERED: tuple[CostClass, ...] = ("local", "subscription")


class OfferedModel(Struct, frozen=True, omit_defaults=True):
    """A model that an offered runtime can serve."""

    id: str
    name: str | None = None
    context_window: int | None = None
    reasoning: ReasoningSupport | None = None
    tools: bool = True
    """False if the model is known to be unable to call tools."""
    cost_class: CostClass | None = None
    """Set only if it differs from the offer's, as for a model that a local Ollama relays."""
    pricing: Pricing | None = None
    vision: bool | None = None
    """Whether the model takes images, if that is known."""


class OfferedEmbeddingModel(Struct, frozen=True, omit_defaults=True):
    """A model that an offered runtime can make embeddings with."""

    id: str
    cost_class: CostClass | None = None
    """Set only if it differs from the offer's."""
    pricing: Pricing | None = None


class RuntimeOffer(Struct, frozen=True, kw_only=True):
    """A runtime that a machine can serve runs with: its models, capabilities and cost class."""

    id: str
    name: str
    version: str | None = None
    family: Literal["agent", "model"]
    models: tuple[OfferedModel, ...] = ()
    default_model: str | None = None
    """The model used when a run names none.

    If it is None, an agent runtime chooses for itself, and a model runtime needs a named model.
    """
    native_tools: tuple[str, ...] = ()
    capabilities: tuple[Need, ...] = ("files", "shell")
    cost_class: CostClass
    pricing: Pricing | None = None
    """The default model's prices, if it is metered."""
    app_tools: bool = True
    signed_in: bool | None = None
    features: tuple[str, ...] | UnsetType = UNSET
    """The optional fields of a run request that a worker honours with this runtime.

    An older worker ignores the fields that it does not know, so it must not get a run that has one.
    """
    embedding_models: tuple[OfferedEmbeddingModel, ...] = ()
    """The models that make embeddings. They cannot serve a run, so none is among `models`."""

    @property
    def only_embeds(self) -> bool:
        """Whether all of its models make embeddings, so that it can serve no run and no chat."""
        return bool(self.embedding_models) and not self.models


class UnavailableRuntime(Struct, frozen=True):
    """A runtime that a machine cannot offer now, with the reason and how to fix it."""

    id: str
    reason: str
    fix: str


class MachineOffers(Struct, frozen=True):
    """The runtimes that one machine offers, and those that are unavailable on it."""

    offers: tuple[RuntimeOffer, ...] = ()
    withheld: tuple[UnavailableRuntime, ...] = ()


class RuntimeRequirements(Struct, frozen=True, kw_only=True):
    """A run's constraints on which runtime and model may serve it.

    `accept` and `runtimes` are in order of preference. If `runtimes` is None, any will do.
    """

    accept: tuple[CostClass, ...] = UNMETERED
    runtimes: tuple[str, ...] | None = None
    model: str | None = None
    needs: tuple[Need, ...] = ()
    app_tools: bool = False
    max_cost: float = 0
    family: Literal["agent", "model"] | None = None
    features: tuple[str, ...] = ()
    has_images: bool = False
    """Unlike the need `vision`, this admits a model of which it is unknown whether it sees them."""
    files: dict[str, StoredFile] = {}
    embeddings: bool = False
    """Whether `model` must be one of an offer's `embedding_models`."""


class RuntimeChoice(Struct, frozen=True, omit_defaults=True):
    """A runtime and model that meet a run's requirements, and the machine that has them."""

    runtime: str
    model: str | None
    cost_class: CostClass
    machine: str = ""


class RejectedRuntime(Struct, frozen=True, omit_defaults=True):
    """A runtime that cannot serve a run, with the reason."""

    runtime: str
    reason: str
    machine: str = ""


class RuntimeMatchResult(Struct, frozen=True):
    """The runtimes that meet a run's requirements, and those that were rejected."""

    choices: tuple[RuntimeChoice, ...]
    """The matches, the best first."""
    passed_over: tuple[RejectedRuntime, ...]
