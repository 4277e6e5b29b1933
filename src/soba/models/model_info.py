"""Merging the user's definition, the endpoint's listing and the profile of a model."""

from typing import Any

from msgspec import Struct

from soba.config.endpoint import ProviderEndpoint
from soba.config.presets import built_in_id
from soba.config.provider_traits import traits_of
from soba.config.settings import Compatibility, EmbeddingModelDefinition, ModelDefinition
from soba.core.formatting import tokens
from soba.core.models import (
    FREE,
    EditToolName,
    Pricing,
    Reasoning,
    ReasoningEffort,
    ReasoningSupport,
)
from soba.models.listing import ListedModel
from soba.models.profiles import find_profile
from soba.models.reasoning import control_names

ASSUMED_WINDOW = 32_768
_ASSUMED_OUTPUT = 8192
_MAX_DEFAULT_OUTPUT = 32_000
# Thinking counts against the output limit, and at these levels it can use up the usual one.
_OUTPUT_BY_EFFORT = {"high": 64_000, "xhigh": 128_000, "max": 128_000}


class ModelInfo(Struct, frozen=True, kw_only=True):
    """A model's limits, price and capabilities, merged from every source."""

    provider: str
    id: str
    name: str | None = None
    context_window: int
    max_output: int | None = None
    """The model's limit on output tokens, if any source gives it."""
    assumed: bool = False
    """The context window is an assumption, as no source gave it."""
    reasoning: ReasoningSupport | None = None
    pricing: Pricing | None = None
    cheaper_off_peak: bool = False
    """The prices are those of the peak hours, so a cost is an upper bound."""
    compatibility: tuple[Compatibility, ...] = ()
    thinks_by_default: bool = False
    tools: bool | None = None
    may_ignore_tools: bool = False
    vision: bool | None = None
    edit_tool: EditToolName = "edit"
    remote: bool = False
    embeds: bool = False
    """The model makes embeddings, and so cannot chat."""

    def default_max_output(self, reasoning: Reasoning) -> int:
        """The output limit to request when the user sets none, with room for the effort.

        It can be below the model's maximum, as some servers count the requested output against the
        context window.
        """
        wanted = min(self.max_output or _ASSUMED_OUTPUT, _MAX_DEFAULT_OUTPUT)
        usual = max(1, min(wanted, self.context_window // 4))
        if not (isinstance(reasoning, ReasoningEffort) and self.max_output):
            return usual
        raised = _OUTPUT_BY_EFFORT.get(reasoning.effort, 0)
        return max(usual, min(raised, self.max_output, self.context_window // 3))

    def columns(self) -> tuple[str, str, str, str]:
        """Format the window, output limit, price and reasoning controls for a table."""
        price = "unknown"
        if self.pricing:
            price = f"{self.pricing.input:g}, {self.pricing.output:g}"
        if self.cheaper_off_peak:
            price += " at peak"
        window = tokens(self.context_window)
        return (
            f"~{window}" if self.assumed else window,
            tokens(self.max_output) if self.max_output else "-",
            "free" if self.pricing == FREE else price,
            " ".join(control_names(self.reasoning)) or "-",
        )


def find_definition(endpoint: ProviderEndpoint, model: str) -> ModelDefinition | None:
    """Return the model's entry in the provider's definition, if it has one."""
    if embedder := find_embedding_definition(endpoint, model):
        pricing = Pricing(embedder.pricing.input, 0) if embedder.pricing else None
        return ModelDefinition(id=model, context_window=embedder.context_window, pricing=pricing)
    return next((entry for entry in endpoint.provider.models if entry.id == model), None)


def find_embedding_definition(
    endpoint: ProviderEndpoint, model: str
) -> EmbeddingModelDefinition | None:
    """Return the model's entry in `embeddingModels`. On Ollama, either may leave out `:latest`."""
    provider = endpoint.provider
    for entry in provider.embedding_models:
        spellings = traits_of(provider.id, provider.adapter).spellings
        if model in spellings(entry.id) or entry.id in spellings(model):
            return entry
    return None


def find_listing(
    endpoint: ProviderEndpoint, model: str, listing: list[ListedModel]
) -> ListedModel | None:
    """Find a model in an endpoint's listing. On Ollama, the `:latest` tag may be left out."""
    names = traits_of(endpoint.provider.id, endpoint.provider.adapter).spellings(model)
    return next((entry for entry in listing if entry.id in names), None)


def resolve_model_info(
    endpoint: ProviderEndpoint, model: str, listing: list[ListedModel], window: int | None = None
) -> ModelInfo:
    """Merge what is known about a model: first its definition, then `listing`, then its profile.

    `window` is the user's explicit value, and overrides them all. Only the exact id is looked up,
    never a part of it.
    """
    definition, listed = find_definition(endpoint, model), find_listing(endpoint, model, listing)
    profile = find_profile(endpoint.provider.cloud or built_in_id(endpoint.provider) or None, model)
    # What the user has put in `models` is meant for runs, whatever else is known of it.
    if definition:
        embeds = bool(find_embedding_definition(endpoint, model))
    else:
        embeds = any(source and source.embeds for source in (listed, profile))
    if profile and profile.embeds and not embeds:
        profile = None
    sources = [definition, listed, profile]

    def first(field: str) -> Any:
        values = (getattr(source, field, None) for source in sources)
        return next((value for value in values if value is not None), None)

    explicit = window or (definition and definition.context_window)
    window = window or first("context_window")
    metered = endpoint.cost_class in ("own-key", "hosted") or first("remote")
    features = (name for one in (endpoint.provider, *sources) if one for name in one.compatibility)
    return ModelInfo(
        provider=endpoint.provider.id,
        id=model,
        name=first("name"),
        context_window=window or ASSUMED_WINDOW,
        max_output=first("max_output"),
        assumed=not explicit and (not window or bool(first("guessed"))),
        reasoning=first("reasoning"),
        pricing=first("pricing") or (None if metered else FREE),
        cheaper_off_peak=bool(
            profile and profile.cheaper_off_peak and first("pricing") is profile.pricing
        ),
        compatibility=tuple(dict.fromkeys(features)),
        thinks_by_default=bool(first("thinks_by_default")),
        tools=first("tools"),
        may_ignore_tools=bool(listed and listed.may_ignore_tools),
        vision=first("vision"),
        edit_tool=first("edit_tool") or "edit",
        remote=bool(first("remote")),
        embeds=embeds,
    )
