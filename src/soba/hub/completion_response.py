"""Tries a request's matches in turn, and turns the answer into an HTTP response."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from urllib.parse import quote

import msgspec
from msgspec import Struct
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response

from soba.core.hub_protocol import CompletionChunk
from soba.core.offers import METERED
from soba.gateway.api_format import StreamEncoder, load_format
from soba.gateway.error_chunks import read_error
from soba.gateway.inbound_request import InboundRequest
from soba.hub.completion_attempt import CompletionAttempt
from soba.hub.embeddings_response import EmbeddingsCollector
from soba.hub.ending_causes import Ending
from soba.hub.errors import ApiError
from soba.hub.event_stream_response import EventStreamResponse

FIRST_CHUNK_SECONDS = 45.0
"""How long a stream's status waits for its first chunk. Proxies commonly give up after 60 s."""

_MAX_RUNTIMES_TRIED = 3


class _Answer(Struct, frozen=True):
    """How an attempt began. `rest` is closed, unless `first` begins a stream."""

    attempt: CompletionAttempt
    first: CompletionChunk
    rest: AsyncGenerator[CompletionChunk, None]
    vectors: EmbeddingsCollector | None


class _FallbackSearch:
    """A task that finds the first runtime that serves, or else the most useful error."""

    def __init__(self, inbound: InboundRequest, attempts: Sequence[CompletionAttempt]) -> None:
        self.current = attempts[0]
        self.has_sent_headers = False
        """If so, they name a cost class, and only a runtime of that class may answer."""
        self._inbound = inbound
        self.task = asyncio.create_task(self._run(attempts))

    async def aclose(self) -> None:
        """Cancel the completion, if it has not ended."""
        self.current.count_ending(None)
        if not self.task.cancel() and not self.task.cancelled() and not self.task.exception():
            await self.task.result().rest.aclose()

    async def _run(self, attempts: Sequence[CompletionAttempt]) -> _Answer:
        tries, unable_machines = 0, set[str]()
        short_of_money = set[str]()
        busy: _Answer | None = None
        for attempt in attempts:
            choice = attempt.choice
            if choice.machine in unable_machines:
                continue
            # Waiting for a slot never leads to a bill.
            if choice.cost_class in METERED and (busy or choice.machine in short_of_money):
                continue
            if self.has_sent_headers and choice.cost_class != self.current.choice.cost_class:
                continue
            answer = await self._begin(attempt)
            if (status := answer.first.status) is None or status < 400:
                return answer
            if attempt.refusal == "budget":
                short_of_money.add(choice.machine)
            elif attempt.refusal:  # it holds for all of the machine's runtimes, and uses up no try
                unable_machines.add(choice.machine)
                busy = answer if attempt.refusal == "busy" else busy
            elif status < 500:  # try the next runtime only if this one was at fault
                return answer
            elif (tries := tries + 1) == _MAX_RUNTIMES_TRIED:
                break
        answer = busy or answer
        self.current = answer.attempt
        return answer

    async def _begin(self, attempt: CompletionAttempt) -> _Answer:
        self.current, inbound = attempt, self._inbound
        vectors = EmbeddingsCollector(inbound) if inbound.format == "embeddings" else None
        chunks = vectors.collect(attempt.chunks()) if vectors else attempt.chunks()
        first = await anext(chunks)
        if first.status is not None:
            await chunks.aclose()
        return _Answer(attempt, first, chunks, vectors)


async def serve_by_first_able(
    request: Request, inbound: InboundRequest, attempts: Sequence[CompletionAttempt]
) -> Response:
    """Answer with the first runtime that serves, or else with the most useful error.

    The completion is cancelled if the app disconnects. Where the format allows, a stream that is
    slow to begin is opened without its first chunk, so that keep-alives can hold it.
    """
    api = load_format(inbound.format)
    search = _FallbackSearch(inbound, attempts)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        done, _ = await asyncio.wait(
            [search.task, disconnect],
            timeout=FIRST_CHUNK_SECONDS if inbound.stream and api.opens_slow_streams else None,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if search.task.done():
            return _response(inbound, search.task.result())
        if done:
            message = "The request was cut short."
            raise ApiError(400, "invalid_request", message, ending=Ending("cancelled"))
    except BaseException:
        search.task.cancel()
        raise
    finally:
        disconnect.cancel()
    search.has_sent_headers = True
    events = _late_events(_encoder(inbound), search)
    response = EventStreamResponse(events, _headers(inbound, search.current), api.keep_alive)
    response.background = BackgroundTask(search.aclose)  # the app may leave before any is read
    return response


def overflow_as_stream(inbound: InboundRequest, message: str, code: str) -> Response | None:
    """Return an error as a stream, if it is an overflow and the format reports those so."""
    build = load_format(inbound.format).overflow_stream
    if not (build and inbound.stream and code == "context_length_exceeded"):
        return None
    return Response(build(inbound, message, code, 400), media_type="text/event-stream")


def _response(inbound: InboundRequest, answer: _Answer) -> Response:
    api, first = load_format(inbound.format), answer.first
    headers = _headers(inbound, answer.attempt)
    if first.status is None:
        return EventStreamResponse(_events(_encoder(inbound), answer), headers, api.keep_alive)
    answer.attempt.count_ending(first)
    if first.status < 400:
        if answer.vectors:
            return answer.vectors.response(headers)
        return Response(b"".join(first.data), first.status, headers, "application/json")
    message, code = read_error(first)
    if response := overflow_as_stream(inbound, message, code):
        response.headers.update(headers)
        return response
    if first.retry_after is not None:
        headers["Retry-After"] = str(first.retry_after)
    elif answer.attempt.refusal == "budget":
        headers["X-Should-Retry"] = "false"  # the vendors' clients otherwise retry every 429
    error = msgspec.json.encode(api.error_body(message, code, first.status))
    return Response(error, first.status, headers, "application/json")


def _encoder(inbound: InboundRequest) -> StreamEncoder:
    create = load_format(inbound.format).stream_encoder
    assert create  # an answer in a format with no streams is collected whole
    return create(inbound)


def _headers(inbound: InboundRequest, attempt: CompletionAttempt) -> dict[str, str]:
    headers = {"Soba-Cost-Class": attempt.choice.cost_class, "Cache-Control": "no-store"}
    if inbound.ignored_tools:
        headers["Soba-Ignored-Tools"] = ", ".join(map(quote, inbound.ignored_tools))
    return headers


async def _late_events(encoder: StreamEncoder, search: _FallbackSearch) -> AsyncIterator[bytes]:
    try:
        answer = await search.task
    except ApiError as error:
        yield encoder.encode_error(str(error), error.code, error.status)
        return
    async with contextlib.aclosing(_events(encoder, answer)) as events:
        async for event in events:
            yield event


async def _events(encoder: StreamEncoder, answer: _Answer) -> AsyncGenerator[bytes, None]:
    chunk, chunks = answer.first, answer.rest
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(chunks.aclose)
        stack.callback(answer.attempt.count_ending, None)
        while True:
            if chunk.ends:
                answer.attempt.count_ending(chunk)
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
