"""Keeps a grant's offers true after a completion fails, as they are after a run does."""

import msgspec
from msgspec.structs import replace

from soba.config.provider_traits import traits_of
from soba.core.hub_protocol import CompletionChunk, WorkerMessage
from soba.core.offers import RuntimeChoice
from soba.worker.completions import Send
from soba.worker.grant_state import GrantState


def updating_offers(state: GrantState, choice: RuntimeChoice, send: Send) -> Send:
    """Wrap a completion's `send`, so that the offers change before a failure is reported."""

    async def send_after_updating(message: WorkerMessage) -> None:
        if isinstance(message, CompletionChunk) and (message.status or 0) >= 400:
            message = await _after_failure(state, choice, message)
        await send(message)

    return send_after_updating


async def _after_failure(
    state: GrantState, choice: RuntimeChoice, failure: CompletionChunk
) -> CompletionChunk:
    code = msgspec.json.decode(failure.data[0])["error"]["code"]
    if code == "auth":
        state.tracker.after_failure(choice.runtime, code)
    elif code in ("connection", "unavailable") or failure.status == 404:
        await state.recheck(choice.runtime)
        ids = traits_of(choice.runtime).spellings(choice.model or "")
        offers = [one for one in state.offers().offers if one.id == choice.runtime]
        listed = {m.id for one in offers for m in one.models} | {
            m.id for one in offers for m in one.embedding_models
        }
        if failure.status == 404 and listed.isdisjoint(ids):
            return replace(failure, status=503)  # so that the hub tries the next match
    return failure
