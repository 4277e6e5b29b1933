"""Serving one request in any format, as the chunks that a worker or the hub passes on."""

import contextlib
import math
from collections.abc import AsyncGenerator

import msgspec
from msgspec.structs import replace

from soba.core.budget import FAILURES_AFTER_WORK
from soba.core.errors import SobaError
from soba.core.hub_protocol import CompletionChunk
from soba.gateway.api_format import load_format
from soba.gateway.completion_cost import CompletionUsage
from soba.gateway.error_chunks import error_chunk
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import ModelCall
from soba.models.errors import ProviderError
from soba.runtimes.model_runtime import ModelRuntime

_HTTP_STATUSES = {
    "invalid_request": 400,
    "overflow": 400,
    "rejected": 400,
    "refused": 400,
    "not_found": 404,
    "no_tool_call": 422,  # not a 5xx, which the hub and the app's client would both pay to retry
    "rate_limit": 429,
    "timeout": 504,
}


async def complete(
    completion_id: str, runtime: ModelRuntime, request: InboundRequest, used: CompletionUsage
) -> AsyncGenerator[CompletionChunk, None]:
    """Answer a request as a stream of chunks, keeping `used` up to date.

    Never raises SobaError: a failure is the last chunk. Retrying is left to the app.
    """
    try:
        call = ModelCall(runtime, await runtime.client(lambda event: None), used)
        documents = load_format(request.format).answer(call, request)
        used.sent, used.input_tokens = True, request.input_tokens
        async with contextlib.aclosing(documents):
            async for document, is_whole in documents:
                data = [msgspec.Raw(msgspec.json.encode(document))]
                if is_whole:
                    yield CompletionChunk(
                        completion_id, data, 200, last=True, cost=used.dollars(runtime)
                    )
                    return
                yield CompletionChunk(completion_id, data)
        yield CompletionChunk(completion_id, last=True, cost=used.dollars(runtime))
    except SobaError as error:
        await runtime.recover(error)
        used.awaiting_whole_reply &= error.code == "timeout"
        if not (error.code in FAILURES_AFTER_WORK or (used.reader and used.reader.output_bytes())):
            used.input_tokens = 0
        yield replace(_failure_chunk(completion_id, error, runtime), cost=used.dollars(runtime))


def _failure_chunk(completion_id: str, error: SobaError, runtime: ModelRuntime) -> CompletionChunk:
    """Turn an error into the last chunk, with the provider's status and code if safe."""
    status = _HTTP_STATUSES.get(error.code, 502)
    code = "context_length_exceeded" if error.code == "overflow" else error.code
    cause, wait = error if isinstance(error, ProviderError) else error.__cause__, None
    # A provider's 401 is not passed on: the app would take it to be about the app's own key.
    if isinstance(cause, ProviderError) and error.code != "auth":
        status = cause.status if 400 <= cause.status < 600 else status
        code = (
            code if error.code == "overflow" else runtime.secrets.scrub(cause.provider_code) or code
        )
        wait = None if cause.wait is None else math.ceil(min(cause.wait, 86_400))
    message = runtime.secrets.scrub(str(error))
    return replace(error_chunk(completion_id, message, code, status), retry_after=wait)
