"""Serving one Chat Completions request within a grant."""

import contextlib
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from soba.core.budget import BudgetSpent
from soba.core.errors import SobaError
from soba.core.hub_protocol import (
    StartCompletion,
    WorkerMessage,
)
from soba.core.offers import METERED, RuntimeRequirements
from soba.gateway.chat_completions import budget_chunk, complete, error_chunk
from soba.gateway.completion_cost import CompletionUsage, reserve_completion
from soba.worker import grant_policy
from soba.worker.grant_state import GrantState

Send = Callable[[WorkerMessage], Awaitable[None]]


async def serve_completion(state: GrantState, message: StartCompletion, send: Send) -> None:
    """Answer a completion, which has its slot already. An error becomes the last chunk."""
    try:
        requirements = RuntimeRequirements(accept=(message.choice.cost_class,), family="model")
        choice = grant_policy.confirm_choice(message.choice, requirements, state.offers())
        async with state.pool.borrow(state.owner_config, choice.runtime, choice.model) as runtime:
            body, usage, reservation = message.body, CompletionUsage(), None
            if choice.cost_class in METERED:
                body, reservation = await reserve_completion(state.budget, runtime, body)
            try:
                async with contextlib.aclosing(
                    complete(message.id, runtime, body, usage)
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
        code, status = ("rejected", 400) if error.code == "rejected" else ("unavailable", 503)
        await send(error_chunk(message.id, state.secrets.scrub(str(error)), code, status))
    except Exception as error:
        state.log(f"A completion met a fault: {error!r}")
        await send(error_chunk(message.id, "The worker has a fault.", "internal", 500))
