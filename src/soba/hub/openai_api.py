"""The OpenAI-compatible endpoint. It is stateless, and stores no content."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.config.runtime_registry import RUNTIMES
from soba.core.errors import SobaError
from soba.core.hub_protocol import DEFAULT_USER, CompletionChunk, Name, StartCompletion
from soba.core.models import CostClass
from soba.core.offers import UNMETERED, RuntimeChoice, RuntimeRequirements
from soba.gateway.chat_completions import NOT_SERVED, CompletionUsage, complete, error_chunk
from soba.hub import accounts, machines, relay
from soba.hub.accounts import Caller
from soba.hub.errors import ApiError
from soba.hub.http import answer, body_of, caller_of, checked, hub_of
from soba.hub.machines import HOSTED
from soba.hub.state import Hub
from soba.runtimes.model_runtime import ModelRuntime

_LOOK_SECONDS = 1
_MOST_TRIED = 3
_COUNT_SECONDS = 5


class ChatRequest(Struct):
    """The fields that the hub itself reads. OpenAI's others go to the model."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    model: Name = "auto"
    user: Name | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None


def _asked(request: Request, user: str | None) -> tuple[str, tuple[CostClass, ...]]:
    header = request.headers.get("soba-accept")
    accept = (
        checked(header.replace(",", " ").split(), tuple[CostClass, ...], "Soba-Accept")
        if header
        else UNMETERED
    )
    return user or checked(
        request.headers.get("soba-user") or DEFAULT_USER, Name, "Soba-User"
    ), accept


async def list_models(request: Request) -> Response:
    """`auto`, and each `runtime/model` that could serve this user within Soba-Accept."""
    hub, caller = hub_of(request), await caller_of(request)
    user, accept = _asked(request, None)
    found = await hub.db.run(machines.serving, caller.app_id, user)
    offers = [offer for machine in found if machine.online for offer in machine.offers]
    if await hub.db.run(accounts.budget_left, caller.app_id) > 0:
        offers += hub.hosted.offers
    names = {"auto": "soba"} | {
        f"{offer.id}/{model.id}": cost_class
        for offer in offers
        for model in offer.models
        if offer.family == "model"
        and (cost_class := model.cost_class or offer.cost_class) in accept
    }
    data = [
        {"id": name, "object": "model", "created": 0, "owned_by": owner}
        for name, owner in names.items()
    ]
    return answer({"object": "list", "data": data})


async def chat_completions(request: Request) -> Response:
    """One completion, by a model runtime on the user's machine or on the hub."""
    hub, caller = hub_of(request), await caller_of(request)
    if hub.leaving:
        raise ApiError(503, "draining", "This replica is stopping.", wait=1)
    body = await body_of(request, dict[str, Any])
    given: ChatRequest = checked(body, ChatRequest, "The body")
    runtime, _, model = given.model.partition("/")
    if runtime in RUNTIMES:
        message = f"{runtime} has its own loop, and cannot serve here. Use soba.run() or /v1/runs."
        raise ApiError(400, "agent_runtime", message)
    if field := next((name for name in NOT_SERVED if body.get(name)), None):
        raise ApiError(400, "invalid_request", f"`{field}` is not served here.")
    user, accept = _asked(request, given.user)
    runtimes = None if given.model == "auto" else (runtime,)
    wish = RuntimeRequirements(
        accept=accept,
        runtimes=runtimes,
        model=model or None,
        app_tools=bool(given.tools),
        family="model",
    )
    route = await hub.db.run(machines.route, caller.app_id, user, wish, hub.hosted)
    if not route.choices:
        reasons = " ".join(f"{one.runtime}: {one.reason}" for one in route.passed_over)
        raise ApiError(
            409, "no_runtime", f"No runtime matches. {reasons}", passed_over=route.passed_over
        )

    for choice in route.choices[:_MOST_TRIED]:
        pieces = _pieces(hub, caller, choice, body)
        first = await _unless_gone(request, pieces)
        if first.status is None:
            break
        await pieces.aclose()
        if first.status < 500:  # only a failure of the runtime is worth trying the next for
            break
    headers = {"Soba-Cost-Class": choice.cost_class, "Cache-Control": "no-store"}
    if first.retry_after is not None:
        headers["Retry-After"] = str(first.retry_after)
    if first.status is not None:
        return Response(b"".join(first.data), first.status, headers, "application/json")
    return StreamingResponse(
        _stream(first, pieces), 200, headers | {"X-Accel-Buffering": "no"}, "text/event-stream"
    )


async def _unless_gone(
    request: Request, pieces: AsyncGenerator[CompletionChunk, None]
) -> CompletionChunk:
    """The first piece. If the app hangs up first, the model is not left to work for nobody."""
    first = asyncio.ensure_future(anext(pieces))
    gone = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([first, gone], return_when=asyncio.FIRST_COMPLETED)
        if first.done():
            return first.result()
        raise ApiError(400, "invalid_request", "The request was cut short.")
    finally:
        gone.cancel()
        first.cancel()


async def _stream(
    piece: CompletionChunk, pieces: AsyncGenerator[CompletionChunk, None]
) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(pieces):
        while True:
            # Written afresh, as a line break in a machine's JSON would start an event of its own.
            lines = [b"data: %s\n\n" % msgspec.json.format(data, indent=-1) for data in piece.data]
            yield b"".join([*lines, b"data: [DONE]\n\n" * (piece.last and piece.status is None)])
            if piece.ends:
                return
            piece = await anext(pieces)


async def _pieces(
    hub: Hub, caller: Caller, choice: RuntimeChoice, body: dict[str, Any]
) -> AsyncGenerator[CompletionChunk, None]:
    """Always ends with a piece that is `last`. What it cost is counted however it ends."""
    name, tally, looked = accounts.new_id("cmp"), CompletionUsage(), time.monotonic()
    runtime: ModelRuntime | None = None
    connection: str | None = None
    looking: asyncio.Task[CompletionChunk | None] | None = (
        None  # beside the stream, which must not wait
    )
    counted = False

    def count(dollars: float) -> "asyncio.Task[None]":
        nonlocal counted
        counted = True
        return hub.db.soon(accounts.spend, caller.app_id, choice.cost_class, dollars)

    def finish() -> None:
        hub.completions -= 1
        if looking:
            looking.cancel()
        if not counted:
            count(tally.dollars(runtime) if runtime else 0)

    async with contextlib.AsyncExitStack() as stack:
        hub.completions += 1
        stack.callback(finish)
        if choice.machine == HOSTED:
            try:
                runtime = await stack.enter_async_context(
                    hub.pool.borrowed(hub.config, choice.runtime, choice.model)
                )
            except SobaError:
                yield error_chunk(name, f"The hub cannot open {choice.runtime}.", "runtime", 502)
                return
            source = complete(name, runtime, body, tally)
        elif connection := await hub.db.run(machines.connection_of, choice.machine):
            order = StartCompletion(name, replace(choice, machine=""), body)
            source = relay.relayed(hub.bus, connection, order)
        else:
            yield relay.gone(name)
            return
        async for piece in await stack.enter_async_context(contextlib.aclosing(source)):
            if piece.ends:
                counting = count(piece.cost)
                if runtime and piece.cost:  # the app's next request must find the budget smaller
                    await asyncio.wait([counting], timeout=_COUNT_SECONDS)
            elif looking and looking.done():
                piece, looking, looked = looking.result() or piece, None, time.monotonic()
            elif not looking and time.monotonic() - looked > _LOOK_SECONDS:
                looking = asyncio.create_task(hub.db.insist(_end, caller, name, choice, connection))
            if piece.data or piece.ends:
                yield piece


def _end(
    db: sa.Connection, caller: Caller, name: str, choice: RuntimeChoice, connection: str | None
) -> CompletionChunk | None:
    """Why a completion must not go on, if it must not."""
    if not accounts.still_admitted(db, caller):
        return error_chunk(name, "The key was revoked.", "invalid_api_key", 401)
    if connection and connection != machines.connection_of(db, choice.machine):
        return relay.gone(name)
    return None
