"""Serving one request to a model within a grant."""

import contextlib
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from soba.core.budget import BudgetSpent
from soba.core.errors import ConfigError, SobaError
from soba.core.hub_protocol import StartCompletion, WorkerMessage
from soba.core.offers import METERED, OfferedModel, RuntimeRequirements
from soba.gateway.api_format import load_format
from soba.gateway.completion import complete
from soba.gateway.completion_cost import CompletionUsage, reserve_completion
from soba.gateway.error_chunks import budget_chunk, error_chunk
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.request_needs import request_needs
from soba.runtimes.model_runtime import ModelRuntime
from soba.worker import grant_policy
from soba.worker.grant_state import GrantState

Send = Callable[[WorkerMessage], Awaitable[None]]


async def serve_completion(state: GrantState, message: StartCompletion, send: Send) -> None:
    """Answer a completion, which has its slot already. An error becomes the last chunk."""
    try:
        request = load_format(message.format).check_request(message.body)
        requirements = RuntimeRequirements(
            accept=(message.choice.cost_class,),
            family="model",
            embeddings=request.format == "embeddings",
        )
        choice = grant_policy.confirm_choice(message.choice, requirements, state.offers())
        async with state.pool.borrow(state.owner_config, choice.runtime, choice.model) as runtime:
            _check_abilities(runtime, request)
            usage, reservation = CompletionUsage(), None
            if choice.cost_class in METERED:
                request, reservation = await reserve_completion(state.budget, runtime, request)
            try:
                async with contextlib.aclosing(
                    complete(message.id, runtime, request, usage)
                ) as chunks:
                    async for chunk in chunks:
                        await send(
                            replace(chunk, used=usage.report(runtime)) if chunk.ends else chunk
                        )
            finally:
                if reservation:
                    reservation.settle(usage.dollars(runtime))
    except BudgetSpent as error:
        await send(budget_chunk(message.id, error))
    except SobaError as error:
        is_invalid = error.code in ("rejected", "invalid_request")
        code, status = (error.code, 400) if is_invalid else ("unavailable", 503)
        await send(error_chunk(message.id, state.secrets.scrub(str(error)), code, status))
    except Exception as error:
        state.log(f"A completion met a fault: {error!r}")
        await send(error_chunk(message.id, "The worker has a fault.", "internal", 500))


def _check_abilities(runtime: ModelRuntime, request: InboundRequest) -> None:
    """Raise ConfigError if the model cannot take the request's images or tools.

    An older hub does not match on images. On the resulting 503, any hub tries its next match.
    """
    needs, info = request_needs(request), runtime.info
    model = OfferedModel(info.id, tools=info.tools is not False, vision=runtime.supports_images)
    if lack := needs.lack(model):
        raise ConfigError(needs.explain(lack, model))
