"""The routes that describe the models which could answer a user's requests.

The handlers' docstrings are published in the OpenAPI document.
"""

from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import Name
from soba.core.offers import OfferedModel, RejectedRuntime
from soba.hub import model_refusals
from soba.hub.completion_routing import choices_of, match_name, user_and_cost_classes
from soba.hub.errors import ApiError
from soba.hub.http import authenticate_request, get_hub, json_response, validate
from soba.hub.machines import HOSTED
from soba.hub.model_ranking import ModelRanking, model_offers, rank_models
from soba.hub.user_offers import read_user_offers
from soba.routing.match import embedding_models
from soba.routing.model_match import Candidate, ModelQuery
from soba.routing.model_needs import ModelNeeds


async def list_models(request: Request) -> Response:
    """`auto`, and each `runtime/model` that could serve this user within Soba-Accept.

    `model_type` is `chat` or `embedding`. `passed_over` lists the hosted runtimes that are left
    out because they are unavailable or a budget is spent.
    """
    hub, caller = get_hub(request), await authenticate_request(request)
    user, accept = user_and_cost_classes(request, None)
    offers = await hub.db.run(read_user_offers, caller.app_id, user, hub.hosted_offers)
    listed = [
        _describe(f"{offer.id}/{model.id}", cost_class, model, is_embedding)
        for machine, offer in model_offers(offers.machines, offers.hosted)
        if not machine or machine.online
        for is_embedding, models in ((False, offer.models), (True, embedding_models(offer)))
        for model in models
        if (cost_class := model.cost_class or offer.cost_class) in accept
    ]
    entries = {"auto": _describe("auto", "soba")}
    for entry in sorted(listed, key=lambda one: accept.index(one["owned_by"])):
        entries.setdefault(entry["id"], entry)
    passed_over = [
        RejectedRuntime(one.id, f"{one.reason} Fix: {one.fix}", HOSTED)
        for one in offers.hosted.withheld
        if "hosted" in accept
    ]
    body = {"object": "list", "data": list(entries.values())}
    # Anthropic's clients read the list as a page.
    page = {"has_more": False, "first_id": "auto", "last_id": next(reversed(entries))}
    # Codex reads `models` as a catalogue with its own prompts, and reports an error without one.
    codex: dict[str, Any] = {"models": []} if "client_version" in request.query_params else {}
    reasons = {"passed_over": passed_over} if passed_over else {}
    return json_response({**body, **page, **codex, **reasons})


async def get_model(request: Request) -> Response:
    """A model, by any name that a request could give it.

    `resolves_to` is the `runtime/model` that would answer a short text now. For `auto` it is null
    if none would.
    """
    hub, caller = get_hub(request), await authenticate_request(request)
    user, accept = user_and_cost_classes(request, None)
    name = validate(request.path_params["id"], Name, "The model's id")
    ranking = await match_name(hub, caller.app_id, user, name, ModelQuery(accept=accept))
    if not ranking.choices and ranking.query.model:
        query = replace(ranking.query, needs=ModelNeeds(embeddings=True))
        if (as_embedding := rank_models(ranking.offers, query)).choices:
            ranking = as_embedding
    if ranking.choices:
        return json_response(_describe_best(name, ranking))
    if name == "auto":
        return json_response(_describe(name, "soba") | {"resolves_to": None})
    raise ApiError(404, "model_not_found", str(model_refusals.no_match(name, ranking)))


def _describe_best(name: str, ranking: ModelRanking) -> dict[str, Any]:
    best = choices_of(name, ranking)[0]
    model = next(
        one.outcome.model
        for one in ranking.verdicts
        if (one.machine_id, one.offer.id) == (best.machine, best.runtime)
        and isinstance(one.outcome, Candidate)
    )
    if name == "auto":
        entry = _describe(name, "soba")
    else:
        entry = _describe(name, best.cost_class, model, ranking.query.needs.embeddings)
    return entry | {"resolves_to": f"{best.runtime}/{model.id}"}


def _describe(
    model_id: str, owner: str, model: OfferedModel | None = None, is_embedding: bool = False
) -> dict[str, Any]:
    """Describe a model in OpenAI's fields, Anthropic's and Soba's own."""
    return {
        "id": model_id,
        "object": "model",
        "created": 0,
        "owned_by": owner,
        "type": "model",
        "display_name": model_id,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": model and model.context_window,
        "model_type": "embedding" if is_embedding else "chat",
        "tools": model and model.tools,
        "vision": model and model.vision,
    }
