"""Choosing the model with which one runtime would answer a request to the endpoint."""

import math
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from soba.config.provider_traits import traits_of
from soba.core.models import CostClass
from soba.core.offers import FORMAT_FEATURES, METERED, OfferedModel, RuntimeOffer
from soba.core.results import Usage
from soba.models.profiles import find_profile
from soba.routing.match import embedding_models, list_ids
from soba.routing.model_needs import NO_DOUBTS, Lack, ModelNeeds

_OLLAMA = traits_of("ollama")

Cause = Lack | Literal["absent", "kind", "no_default", "old_worker", "cost_class"]


class ModelQuery(Struct, frozen=True, kw_only=True):
    """What a request asks for. With neither `runtime` nor `model`, that is `auto`."""

    runtime: str | None = None
    model: str | None = None
    accept: tuple[CostClass, ...]
    feature: str | None = None
    """The entry of `FORMAT_FEATURES` that an offer must have."""
    needs: ModelNeeds = ModelNeeds()


class Candidate(Struct, frozen=True):
    """The model that a runtime would answer with."""

    name: str
    """What to call it at its provider."""
    model: OfferedModel
    cost_class: CostClass
    is_stand_in: bool = False
    """Whether Soba chose it, because the runtime has no default that will do."""


class Mismatch(Struct, frozen=True):
    """Why a runtime cannot answer."""

    cause: Cause
    reason: str
    model: OfferedModel | None = None


def split_model_name(name: str, runtimes: Collection[str]) -> tuple[str | None, str | None]:
    """Return the runtime and the model that a request's `model` names, or None for either.

    Only the `runtimes` that a user has can begin a name, so that a provider which a later release
    builds in does not take over the models of the maker that it is named after.
    """
    if name == "auto":
        return None, None
    runtime, _, model = name.partition("/")
    return (runtime, model or None) if runtime in runtimes else (None, name)


def find_model(
    offer: RuntimeOffer, models: Sequence[OfferedModel], name: str
) -> OfferedModel | None:
    """Find a model by its id, or else by another spelling of it."""
    # An offer does not give its wire, so any runtime may be an Ollama server.
    for spelling in (*traits_of(offer.id).spellings(name), name + _OLLAMA.implied_tag):
        for model in models:
            if model.id == spelling:
                return model
    return None


def price_of(model: OfferedModel, needs: ModelNeeds) -> float:
    """Return the dollars for a request's input and a reply as long, by which to compare models."""
    if not model.pricing:
        return math.inf
    tokens = max(needs.most_tokens, 1)
    return model.pricing.cost(Usage(tokens, tokens))


def choose_model(offer: RuntimeOffer, query: ModelQuery) -> Candidate | Mismatch:
    """Return the model with which a model runtime would answer, or why it cannot."""
    if FORMAT_FEATURES["messages"] not in (offer.features or ()):
        # An older worker's offer may lack the larger window that its owner has set.
        query = replace(query, needs=replace(query.needs, fewest_tokens=lambda: 0))
    needs = query.needs
    models = embedding_models(offer) if needs.embeddings else offer.models
    name = query.model or (None if needs.embeddings else offer.default_model)
    model = find_model(offer, models, name) if name else None
    if name and not model:
        return _not_listed(offer, models, name, needs)
    if query.feature and query.feature not in (offer.features or ()):
        return _too_old(f"to serve {query.feature}")
    if not (name and model):
        return _without_default(offer, models, query)
    cost_class = model.cost_class or offer.cost_class
    if needs.images and offer.features is UNSET:
        # The first release's worker reports no vision, so only a profile can rule a model out.
        profile = find_profile(offer.id, model.id)
        if profile and profile.vision is False:
            model = replace(model, vision=False)
    lack = needs.lack(model)
    if cost_class not in query.accept:
        if lack:  # accepting the class would not help, and it is no match that is too small
            return Mismatch("absent" if lack == "size" else lack, needs.explain(lack, model))
        return Mismatch("cost_class", f"Its cost class, {cost_class}, is not accepted.", model)
    if not query.model and (lack or needs.doubts(model) != NO_DOUBTS):
        others = _stand_ins(offer, model, query)
        able = [one for one in others if not needs.lack(one)]
        if able and (lack or needs.doubts(able[0]) < needs.doubts(model)):
            return Candidate(able[0].id, able[0], cost_class, is_stand_in=True)
        too_small = [one for one in (model, *others) if needs.lack(one) == "size"]
        if lack and too_small:
            lack, model = "size", max(too_small, key=lambda one: one.context_window or 0)
    if lack:
        return Mismatch(lack, needs.explain(lack, model), model)
    # A spelling that the provider knows is kept, as usage has always been recorded under it.
    is_kept = (query.runtime or not query.model) and model.id in traits_of(offer.id).spellings(name)
    return Candidate(name if is_kept else model.id, model, cost_class)


def _stand_ins(
    offer: RuntimeOffer, default: OfferedModel | None, query: ModelQuery
) -> list[OfferedModel]:
    """List the models that may answer in place of a default, the best first.

    Each has the default's cost class, costs no more, and is known to see any images. The order
    owes nothing to the listing's, in which a local server puts first whatever it has in memory.
    """
    needs = query.needs
    cost_class = (default and default.cost_class) or offer.cost_class
    models = [
        one
        for one in offer.models
        if (one.cost_class or offer.cost_class) == cost_class and (one.vision or not needs.images)
    ]
    is_metered = cost_class in METERED
    if is_metered:
        # A vendor also lists models for speech and the like, which have no window.
        models = [
            one for one in models if one.context_window and _is_no_dearer(one, default, needs)
        ]

    def rank(model: OfferedModel) -> tuple[object, ...]:
        # The nearest in price is the most like the one that the owner chose.
        price = price_of(model, needs) if is_metered else 0
        return needs.doubts(model), not model.tools, -price, -(model.context_window or 0), model.id

    return sorted(models, key=rank)


def _is_no_dearer(model: OfferedModel, default: OfferedModel | None, needs: ModelNeeds) -> bool:
    if not (default and default.pricing and model.pricing):
        return False
    tokens = max(needs.most_tokens, 1)
    uses = (
        Usage(tokens, 0),
        Usage(tokens, 10**9),
        Usage(tokens, 0, cached_tokens=tokens),
        Usage(tokens, 0, cache_write_tokens=tokens),
    )
    return all(model.pricing.cost(one) <= default.pricing.cost(one) for one in uses)


def _without_default(
    offer: RuntimeOffer, models: Sequence[OfferedModel], query: ModelQuery
) -> Candidate | Mismatch:
    """Choose among a runtime's free models. Among metered ones, only a person chooses."""
    needs = query.needs
    if not models:
        kind = "embedding" if needs.embeddings else "chat"
        return Mismatch("absent", f"It has no {kind} model.")
    if (
        not needs.embeddings
        and offer.cost_class not in METERED
        and offer.cost_class in query.accept
    ):
        free = _stand_ins(offer, None, query)
        if best := next((one for one in free if not needs.lack(one)), None):
            return Candidate(best.id, best, offer.cost_class, is_stand_in=True)
        if best := next((one for one in free if needs.lack(one) == "size"), None):
            return Mismatch("size", needs.explain("size", best), best)
    reason = (
        f"It has no default model. Name one, as in `{offer.id}/{models[0].id}`, or have its owner "
        f"set `defaultModels`. It has: {list_ids(models)}."
    )
    if offer.cost_class not in query.accept:
        reason += f" Its cost class, {offer.cost_class}, is not accepted."
    return Mismatch("no_default", reason)


def _not_listed(
    offer: RuntimeOffer, models: Sequence[OfferedModel], name: str, needs: ModelNeeds
) -> Mismatch:
    if needs.embeddings and offer.features is UNSET:  # it lists no embedding model
        return _too_old("to make embeddings")
    if needs.embeddings and find_model(offer, offer.models, name):
        reason = f"`{name}` is a chat model, and makes no embeddings."
        return Mismatch("kind", f"{reason} The embedding models are: {list_ids(models)}.")
    if not needs.embeddings and find_model(offer, embedding_models(offer), name):
        reason = f"`{name}` is an embedding model, and serves only /v1/embeddings."
        return Mismatch("kind", f"{reason} The chat models are: {list_ids(models)}.")
    return Mismatch("absent", f"It does not serve `{name}`. It has: {list_ids(models)}.")


def _too_old(purpose: str) -> Mismatch:
    return Mismatch(
        "old_worker",
        f"Its machine's Soba is too old {purpose}. "
        "Fix: run `soba update` there and restart `soba-worker`.",
    )
