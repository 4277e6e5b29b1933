"""Tries a request's matches in turn, and turns the answer into an HTTP response."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.core.hub_protocol import CompletionChunk
from soba.core.offers import METERED
from soba.gateway.api_format import StreamEncoder, load_format
from soba.gateway.error_chunks import read_error
from soba.gateway.inbound_request import InboundRequest
from soba.hub.completion_attempt import CompletionAttempt
from soba.hub.embeddings_response import EmbeddingsCollector
from soba.hub.errors import ApiError

_MAX_RUNTIMES_TRIED = 3


async def serve_by_first_able(
    request: Request, inbound: InboundRequest, attempts: Sequence[CompletionAttempt]
) -> Response:
    """Answer with the first runtime that serves, or else with the most useful error."""
    api = load_format(inbound.format)
    tries, unable_machines = 0, set[str]()
    short_of_money = set[str]()
    busy: Response | None = None
    for attempt in attempts:
        choice = attempt.choice
        if choice.machine in unable_machines:
            continue
        # Waiting for a slot never leads to a bill.
        if choice.cost_class in METERED and (busy or choice.machine in short_of_money):
            continue
        vectors = EmbeddingsCollector(inbound) if inbound.format == "embeddings" else None
        chunks = vectors.collect(attempt.chunks()) if vectors else attempt.chunks()
        first = await _first_chunk(request, chunks)
        headers = _response_headers(inbound, attempt, first)
        if first.status is None:
            headers["X-Accel-Buffering"] = "no"
            events = _to_sse(api.StreamEncoder(inbound), first, chunks)
            return StreamingResponse(events, 200, headers, "text/event-stream")
        await chunks.aclose()
        if vectors and first.status < 400:
            return vectors.response(headers)
        if first.status < 400:
            return Response(b"".join(first.data), first.status, headers, "application/json")
        error = msgspec.json.encode(api.error_body(*read_error(first), first.status))
        response = Response(error, first.status, headers, "application/json")
        if attempt.refusal == "budget":
            short_of_money.add(choice.machine)
        elif attempt.refusal:  # it holds for all of the machine's runtimes, and uses up no try
            unable_machines.add(choice.machine)
            busy = response if attempt.refusal == "busy" else busy
        elif first.status < 500:  # try the next runtime only if this one was at fault
            return response
        elif (tries := tries + 1) == _MAX_RUNTIMES_TRIED:
            break
    return busy or response


def _response_headers(
    inbound: InboundRequest, attempt: CompletionAttempt, first: CompletionChunk
) -> dict[str, str]:
    headers = {"Soba-Cost-Class": attempt.choice.cost_class, "Cache-Control": "no-store"}
    if inbound.ignored_tools:
        headers["Soba-Ignored-Tools"] = ", ".join(map(quote, inbound.ignored_tools))
    if first.retry_after is not None:
        headers["Retry-After"] = str(first.retry_after)
    elif attempt.refusal == "budget":
        headers["X-Should-Retry"] = "false"  # OpenAI's clients otherwise retry every 429
    return headers


async def _first_chunk(
    request: Request, chunks: AsyncGenerator[CompletionChunk, None]
) -> CompletionChunk:
    """Wait for the first chunk, cancelling the completion if the app disconnects first."""
    first = asyncio.ensure_future(anext(chunks))
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([first, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if first.done():
            return first.result()
        raise ApiError(400, "invalid_request", "The request was cut short.")
    finally:
        disconnect.cancel()
        first.cancel()


async def _to_sse(
    encoder: StreamEncoder, chunk: CompletionChunk, chunks: AsyncGenerator[CompletionChunk, None]
) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(chunks):
        while True:
            if chunk.status and chunk.status >= 400:
                yield encoder.encode_error(*read_error(chunk), chunk.status)
                return
            # Reformatted, as a line break in a machine's JSON would start an event of its own.
            lines = [encoder.encode(msgspec.json.format(data, indent=-1)) for data in chunk.data]
            if chunk.last and chunk.status is None:
                lines.append(encoder.encode_end())
            yield b"".join(lines)
            if chunk.ends:
                return
            chunk = await anext(chunks)
