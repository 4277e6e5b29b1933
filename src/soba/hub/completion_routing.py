"""Finds the runtimes that can answer a request to a model."""

from starlette.requests import Request

from soba.config.runtime_registry import RUNTIMES
from soba.core.hub_protocol import DEFAULT_USER, Name
from soba.core.models import CostClass
from soba.core.offers import FORMAT_FEATURES, UNMETERED, RuntimeChoice, RuntimeRequirements
from soba.gateway.inbound_request import InboundRequest
from soba.hub.errors import ApiError
from soba.hub.http import validate
from soba.hub.state import Hub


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
    runtime, _, model = request.model.partition("/")
    if runtime in RUNTIMES:
        message = f"{runtime} has its own loop, and cannot serve here. Use soba.run() or /v1/runs."
        raise ApiError(400, "agent_runtime", message)
    feature = FORMAT_FEATURES.get(request.format)
    requirements = RuntimeRequirements(
        accept=accept,
        runtimes=None if request.model == "auto" else (runtime,),
        model=model or None,
        app_tools=request.has_tools,
        family="model",
        features=(feature,) if feature else (),
        embeddings=request.format == "embeddings",
    )
    route = await hub.offer_refresher.match(app_id, user, requirements, hub.hosted_offers)
    if not route.choices:
        reasons = " ".join(f"{one.runtime}: {one.reason}" for one in route.passed_over)
        raise ApiError(
            409, "no_runtime", f"No runtime matches. {reasons}", passed_over=route.passed_over
        )
    return route.choices
