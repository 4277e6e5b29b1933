"""Finds the runtimes that can answer a request to a model."""

from msgspec.structs import replace
from starlette.requests import Request

from soba.config.runtime_registry import RUNTIMES
from soba.core.hub_protocol import DEFAULT_USER, Name
from soba.core.models import CostClass
from soba.core.offers import FORMAT_FEATURES, UNMETERED, RuntimeChoice, RuntimeRequirements
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.request_needs import request_needs
from soba.hub import model_refusals
from soba.hub.http import validate
from soba.hub.model_ranking import ModelRanking, rank_models
from soba.hub.state import Hub
from soba.hub.user_offers import read_user_offers
from soba.routing.match import embedding_models
from soba.routing.model_match import ModelQuery, find_model, split_model_name


def user_and_cost_classes(request: Request, user: str | None) -> tuple[str, tuple[CostClass, ...]]:
    """Return whose request this is, given the user in its body, and what it accepts."""
    header = request.headers.get("soba-accept")
    accept = (
        validate(header.replace(",", " ").split(), tuple[CostClass, ...], "Soba-Accept")
        if header
        else UNMETERED
    )
    return user or validate(
        request.headers.get("soba-user") or DEFAULT_USER, Name, "Soba-User"
    ), accept


async def find_choices(
    hub: Hub, app_id: str, user: str, accept: tuple[CostClass, ...], request: InboundRequest
) -> tuple[RuntimeChoice, ...]:
    """Return the runtimes to try, the best first. Raises ApiError if there is none."""
    query = ModelQuery(
        accept=accept, feature=FORMAT_FEATURES.get(request.format), needs=request_needs(request)
    )
    return choices_of(request.model, await match_name(hub, app_id, user, request.model, query))


async def match_name(
    hub: Hub, app_id: str, user: str, name: str, query: ModelQuery
) -> ModelRanking:
    """Rank the models that `name` stands for, after any wait for fresh offers.

    Raises ApiError if it names an agent runtime.
    """
    if (prefix := name.partition("/")[0]) in RUNTIMES:
        raise model_refusals.agent_runtime(prefix)

    async def look() -> ModelRanking:
        offers = await hub.db.run(read_user_offers, app_id, user, hub.hosted_offers)
        runtime, model = split_model_name(name, offers.runtime_ids())
        return rank_models(offers, replace(query, runtime=runtime, model=model))

    ranking = await look()
    # Only a machine knows the ids of its ACP agents, and another may have a provider of that id.
    offered = (offer for machine in ranking.offers.machines for offer in machine.offers)
    named = (offer for offer in (*offered, *ranking.offers.hosted.offers) if offer.id == prefix)
    if {offer.family for offer in named} == {"agent"}:
        raise model_refusals.agent_runtime(prefix)
    if not any(machine.online for machine in ranking.offers.machines):
        return ranking
    runtime = ranking.query.runtime
    question = RuntimeRequirements(
        accept=query.accept,
        runtimes=(runtime,) if runtime else None,
        model=ranking.query.model,
        family="model",
    )
    return await hub.offer_refresher.settle(app_id, user, question, ranking, look)


def choices_of(name: str, ranking: ModelRanking) -> tuple[RuntimeChoice, ...]:
    """Return the runtimes to try for the name that was ranked, or raise the ApiError for it."""
    query = ranking.query
    if query.needs.embeddings and not query.model:
        raise model_refusals.unnamed_embedding_model(ranking)
    is_bare = query.needs.embeddings and not query.runtime
    if is_bare and len(full_names := _embedding_models_named(name, ranking)) > 1:
        raise model_refusals.ambiguous_embedding_model(name, full_names)
    if not ranking.choices:
        raise model_refusals.no_match(name, ranking)
    return ranking.choices


def _embedding_models_named(name: str, ranking: ModelRanking) -> list[str]:
    """List each `RUNTIME/MODEL` of an accepted cost class that a bare name could stand for.

    Offline machines and spent budgets count, or the name's meaning would change between requests.
    """
    machines, hosted = ranking.offers.machines, ranking.offers.all_hosted
    return sorted(
        {
            f"{offer.id}/{model.id}"
            for offer in (*(one for machine in machines for one in machine.offers), *hosted)
            if (model := find_model(offer, embedding_models(offer), name))
            and (model.cost_class or offer.cost_class) in ranking.query.accept
        }
    )
