"""The routes that list the models which could answer a user's requests.

The handlers' docstrings are published in the OpenAPI document.
"""

from starlette.requests import Request
from starlette.responses import Response

from soba.core.offers import RejectedRuntime
from soba.hub import billing, machines
from soba.hub.completion_routing import user_and_cost_classes
from soba.hub.http import authenticate_request, get_hub, json_response
from soba.hub.machines import HOSTED


async def list_models(request: Request) -> Response:
    """`auto`, and each `runtime/model` that could serve this user within Soba-Accept.

    `passed_over` lists the hosted runtimes that are left out because a budget is spent.
    """
    hub, caller = get_hub(request), await authenticate_request(request)
    user, accept = user_and_cost_classes(request, None)
    found = await hub.db.run(machines.list_for_user, caller.app_id, user)
    offers = [offer for machine in found if machine.online for offer in machine.offers]
    passed_over = []
    if "hosted" in accept:
        hosted = await hub.db.run(billing.affordable_offers, caller.app_id, user, hub.hosted_offers)
        offers += hosted.offers
        passed_over = [
            RejectedRuntime(one.id, f"{one.reason} Fix: {one.fix}", HOSTED)
            for one in hosted.withheld
        ]
    names = {"auto": "soba"} | {
        f"{offer.id}/{model.id}": cost_class
        for offer in offers
        for model in offer.models
        if offer.family == "model"
        and (cost_class := model.cost_class or offer.cost_class) in accept
    }
    data = [
        {"id": model_id, "object": "model", "created": 0, "owned_by": owner}
        for model_id, owner in names.items()
    ]
    reasons = {"passed_over": passed_over} if passed_over else {}
    return json_response({"object": "list", "data": data, **reasons})
