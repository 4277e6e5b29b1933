"""Matching a run's requirements against the runtimes that machines offer."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from soba.config.provider_traits import traits_of
from soba.config.runtime_registry import RUNTIMES
from soba.core.offers import (
    CHECK_FEATURE,
    METERED,
    WRITE_FEATURE,
    MachineOffers,
    OfferedModel,
    RejectedRuntime,
    RuntimeChoice,
    RuntimeMatchResult,
    RuntimeOffer,
    RuntimeRequirements,
)

_MAX_LISTED_MODELS = 8


def match(
    offers_by_machine: Mapping[str, MachineOffers], requirements: RuntimeRequirements
) -> RuntimeMatchResult:
    """Rank the offers that meet `requirements`, and give the reason for rejecting each other one.

    The ranking is by the order of `accept`, then of `runtimes`, then of the offers as given. For a
    run with images, a model that is known to see them goes before the other offers.
    """
    choices, rejected, may_be_blind = [], [], set()
    for machine, report in offers_by_machine.items():
        unavailable = {one.id for one in report.withheld}
        for offer in report.offers:
            if offer.id not in unavailable:
                verdict = _evaluate_offer(offer, requirements, machine)
                if isinstance(verdict, RuntimeChoice):
                    choices.append(verdict)
                    if requirements.has_images and not _has_vision(offer, verdict.model):
                        may_be_blind.add(verdict)
                else:
                    rejected.append(RejectedRuntime(offer.id, verdict, machine))
        rejected += [
            RejectedRuntime(w.id, f"{w.reason} Fix: {w.fix}", machine) for w in report.withheld
        ]
    seen = {one.runtime for one in choices} | {one.runtime for one in rejected}
    rejected += [
        RejectedRuntime(name, "It is not offered.")
        for name in requirements.runtimes or ()
        if name not in seen
    ]

    def rank(choice: RuntimeChoice) -> tuple[int, int, bool]:
        place = requirements.runtimes.index(choice.runtime) if requirements.runtimes else 0
        return requirements.accept.index(choice.cost_class), place, choice in may_be_blind

    return RuntimeMatchResult(tuple(sorted(choices, key=rank)), tuple(rejected))


def embedding_models(offer: RuntimeOffer) -> tuple[OfferedModel, ...]:
    """Return an offer's embedding models in the form of its other models."""
    return tuple(
        OfferedModel(one.id, tools=False, cost_class=one.cost_class, pricing=one.pricing)
        for one in offer.embedding_models
    )


def list_ids(models: Sequence[OfferedModel]) -> str:
    """List the first few models, for a message."""
    listed = ", ".join(one.id for one in models[:_MAX_LISTED_MODELS])
    return f"{listed}, ..." if len(models) > _MAX_LISTED_MODELS else listed or "none"


def _evaluate_offer(
    offer: RuntimeOffer, requirements: RuntimeRequirements, machine: str
) -> RuntimeChoice | str:
    """Return the choice that an offer gives, or the reason why it is rejected."""
    if requirements.runtimes is not None and offer.id not in requirements.runtimes:
        return "It is not among the runtimes asked for."
    if requirements.family not in (None, offer.family):
        return f"It is not a {requirements.family} runtime."
    if requirements.embeddings:
        offer = replace(offer, models=embedding_models(offer), default_model=None)
    name = requirements.model or offer.default_model
    model = _find_model(offer, name)
    if not model and (requirements.model or offer.family == "model"):
        problem = f"It does not serve `{name}`" if name else "It has no default model"
        return f"{problem}. It has: {list_ids(offer.models)}."
    model = model or OfferedModel("", pricing=offer.pricing)
    cost_class = model.cost_class or offer.cost_class
    if cost_class not in requirements.accept:
        return f"Its cost class, {cost_class}, is not accepted."
    tool_needs = [need for need in requirements.needs if need != "vision"]
    if missing := [need for need in tool_needs if need not in offer.capabilities]:
        return f"It has no {' and no '.join(missing)}."
    features = offer.features or ()
    if missing_features := [one for one in requirements.features if one not in features]:
        fields = " or ".join(f"`{one}`" for one in missing_features)
        other_cause = ", or no sandbox" if CHECK_FEATURE in missing_features else ""
        return f"It cannot take {fields}: its machine has an older Soba{other_cause}."
    if reason := _why_inputs_fail(offer, model, requirements):
        return reason
    if (tool_needs or requirements.app_tools) and not model.tools:
        return f"`{name}` cannot call tools."
    if requirements.app_tools and not offer.app_tools:
        return "It cannot call an app's tools."
    reports_cost = offer.id in RUNTIMES and RUNTIMES[offer.id].reports_cost
    if requirements.max_cost and cost_class in METERED and not (model.pricing or reports_cost):
        return f"The price of `{name or 'auto'}` is unknown, so `max_cost` cannot be kept."
    return RuntimeChoice(offer.id, name, cost_class, machine)


def _why_inputs_fail(
    offer: RuntimeOffer, model: OfferedModel, requirements: RuntimeRequirements
) -> str | None:
    """Why a model cannot take the run's images or files, if it cannot."""
    vision, name = _has_vision(offer, model.id), model.id or "auto"
    if vision is False and (requirements.has_images or "vision" in requirements.needs):
        return f"`{name}` has no vision."
    if vision is None and "vision" in requirements.needs:
        return f"`{name}` is not known to have vision."
    if not requirements.files or WRITE_FEATURE in (offer.features or ()):
        return None
    from soba.core.input_files import why_not_attachable

    reason = why_not_attachable(
        requirements.files, model.context_window, may_see_images=vision is not False
    )
    return reason and f"It cannot write `files`, and they cannot be attached. {reason}"


def _has_vision(offer: RuntimeOffer, name: str | None) -> bool | None:
    # With no model named, an agent uses its default, which it lists first.
    model = _find_model(offer, name) if name else next(iter(offer.models), None)
    return model.vision if model else None


def _find_model(offer: RuntimeOffer, name: str | None) -> OfferedModel | None:
    names = traits_of(offer.id).spellings(name) if name else ()
    return next((model for model in offer.models if model.id in names), None)
