"""Serving one Chat Completions request within a grant."""

import contextlib
from collections.abc import Awaitable, Callable

from soba.core.errors import SobaError
from soba.core.hub_protocol import (
    StartCompletion,
    WorkerMessage,
)
from soba.core.offers import METERED, RuntimeRequirements
from soba.gateway.chat_completions import CompletionUsage, complete, error_chunk, with_output_limit
from soba.worker import grant_policy
from soba.worker.grant_state import GrantState

Send = Callable[[WorkerMessage], Awaitable[None]]


async def serve_completion(state: GrantState, message: StartCompletion, send: Send) -> None:
    """Answer a completion, which has its slot already. An error becomes the last chunk."""
    try:
        requirements = RuntimeRequirements(accept=(message.choice.cost_class,), family="model")
        choice = grant_policy.confirm_choice(message.choice, requirements, state.offers())
        async with state.pool.borrow(state.owner_config, choice.runtime, choice.model) as runtime:
            body, usage, reserved = message.body, CompletionUsage(), 0.0
            metered = choice.cost_class in METERED
            if metered and (pricing := runtime.info.pricing):
                # Reserve the worst-case cost now, and settle the difference afterwards.
                body, worst = with_output_limit(body, runtime.request_settings.max_output)
                if (reserved := pricing.cost(worst)) > state.ledger.remaining:
                    raise SobaError(
                        "The request could cost more than is left of the owner's budget."
                    )
                state.ledger.add(reserved)
            try:
                async with contextlib.aclosing(
                    complete(message.id, runtime, body, usage)
                ) as chunks:
                    async for chunk in chunks:
                        await send(chunk)
            finally:
                if metered:
                    state.spend(usage.dollars(runtime) - reserved)
    except SobaError as error:
        code, status = ("rejected", 400) if error.code == "rejected" else ("unavailable", 503)
        await send(error_chunk(message.id, state.secrets.scrub(str(error)), code, status))
    except Exception as error:
        state.log(f"A completion met a fault: {error!r}")
        await send(error_chunk(message.id, "The worker has a fault.", "internal", 500))
