"""The OpenAI-compatible endpoints, which are stateless and store no content.

The handlers' docstrings are published in the OpenAPI document.
"""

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
from soba.gateway.chat_completions import UNSUPPORTED_FIELDS, CompletionUsage, complete, error_chunk
from soba.hub import accounts, billing, completion_relay, machine_leases, machines
from soba.hub.accounts import ApiCaller
from soba.hub.errors import ApiError
from soba.hub.http import authenticate_request, get_hub, json_response, read_json, validate
from soba.hub.machines import HOSTED
from soba.hub.state import Hub
from soba.runtimes.model_runtime import ModelRuntime

_ABORT_CHECK_SECONDS = 1
_MAX_RUNTIMES_TRIED = 3
_CHARGE_WAIT_SECONDS = 5


class ChatCompletionRequest(Struct):
    """The fields of a chat completion that the hub reads. OpenAI's others go to the model."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    model: Name = "auto"
    user: Name | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None


def _user_and_cost_classes(request: Request, user: str | None) -> tuple[str, tuple[CostClass, ...]]:
    header = request.headers.get("soba-accept")
    accept = (
        validate(header.replace(",", " ").split(), tuple[CostClass, ...], "Soba-Accept")
        if header
        else UNMETERED
    )
    return user or validate(
        request.headers.get("soba-user") or DEFAULT_USER, Name, "Soba-User"
    ), accept


async def list_models(request: Request) -> Response:
    """`auto`, and each `runtime/model` that could serve this user within Soba-Accept."""
    hub, caller = get_hub(request), await authenticate_request(request)
    user, accept = _user_and_cost_classes(request, None)
    found = await hub.db.run(machines.list_for_user, caller.app_id, user)
    offers = [offer for machine in found if machine.online for offer in machine.offers]
    if await hub.db.run(billing.budget_left, caller.app_id) > 0:
        offers += hub.hosted_offers.offers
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
    return json_response({"object": "list", "data": data})


async def chat_completions(request: Request) -> Response:
    """One completion, by a model runtime on the user's machine or on the hub."""
    hub, caller = get_hub(request), await authenticate_request(request)
    if hub.refusing_work:
        raise ApiError(503, "draining", "This replica is stopping.", retry_after=1)
    body = await read_json(request, dict[str, Any])
    fields: ChatCompletionRequest = validate(body, ChatCompletionRequest, "The body")
    runtime, _, model = fields.model.partition("/")
    if runtime in RUNTIMES:
        message = f"{runtime} has its own loop, and cannot serve here. Use soba.run() or /v1/runs."
        raise ApiError(400, "agent_runtime", message)
    if field := next((key for key in UNSUPPORTED_FIELDS if body.get(key)), None):
        raise ApiError(400, "invalid_request", f"`{field}` is not served here.")
    user, accept = _user_and_cost_classes(request, fields.user)
    runtimes = None if fields.model == "auto" else (runtime,)
    requirements = RuntimeRequirements(
        accept=accept,
        runtimes=runtimes,
        model=model or None,
        app_tools=bool(fields.tools),
        family="model",
    )
    route = await hub.offer_refresher.match(caller.app_id, user, requirements, hub.hosted_offers)
    if not route.choices:
        reasons = " ".join(f"{one.runtime}: {one.reason}" for one in route.passed_over)
        raise ApiError(
            409, "no_runtime", f"No runtime matches. {reasons}", passed_over=route.passed_over
        )

    for choice in route.choices[:_MAX_RUNTIMES_TRIED]:
        chunks = _run_completion(hub, caller, choice, body)
        first = await _first_chunk(request, chunks)
        if first.status is None:
            break
        await chunks.aclose()
        if first.status < 500:  # try the next runtime only if this one was at fault
            break
    headers = {"Soba-Cost-Class": choice.cost_class, "Cache-Control": "no-store"}
    if first.retry_after is not None:
        headers["Retry-After"] = str(first.retry_after)
    if first.status is not None:
        return Response(b"".join(first.data), first.status, headers, "application/json")
    return StreamingResponse(
        _to_sse(first, chunks), 200, headers | {"X-Accel-Buffering": "no"}, "text/event-stream"
    )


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
    chunk: CompletionChunk, chunks: AsyncGenerator[CompletionChunk, None]
) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(chunks):
        while True:
            # Reformatted, as a line break in a machine's JSON would start an event of its own.
            lines = [b"data: %s\n\n" % msgspec.json.format(data, indent=-1) for data in chunk.data]
            if chunk.last and chunk.status is None:
                lines.append(b"data: [DONE]\n\n")
            yield b"".join(lines)
            if chunk.ends:
                return
            chunk = await anext(chunks)


async def _run_completion(
    hub: Hub, caller: ApiCaller, choice: RuntimeChoice, body: dict[str, Any]
) -> AsyncGenerator[CompletionChunk, None]:
    """Yield a completion's chunks, from a hosted runtime or from a machine.

    The last chunk always has `ends` set. The cost is recorded however the completion ends.
    """
    completion_id, usage, last_check = accounts.new_id("cmp"), CompletionUsage(), time.monotonic()
    runtime: ModelRuntime | None = None
    connection: str | None = None
    # A separate task, so that the stream never waits for the database.
    abort_check: asyncio.Task[CompletionChunk | None] | None = None
    charged = False

    def charge(dollars: float) -> "asyncio.Task[None]":
        nonlocal charged
        charged = True
        return hub.db.run_in_background(
            billing.record_request, caller.app_id, choice.cost_class, dollars
        )

    def finish() -> None:
        hub.active_completions -= 1
        if abort_check:
            abort_check.cancel()
        if not charged:
            charge(usage.dollars(runtime) if runtime else 0)

    async with contextlib.AsyncExitStack() as stack:
        hub.active_completions += 1
        stack.callback(finish)
        if choice.machine == HOSTED:
            try:
                runtime = await stack.enter_async_context(
                    hub.pool.borrow(hub.config, choice.runtime, choice.model)
                )
            except SobaError:
                yield error_chunk(
                    completion_id, f"The hub cannot open {choice.runtime}.", "runtime", 502
                )
                return
            source = complete(completion_id, runtime, body, usage)
        elif connection := await hub.db.run(machine_leases.live_connection, choice.machine):
            start = StartCompletion(completion_id, replace(choice, machine=""), body)
            source = completion_relay.request_completion(hub.bus, connection, start)
        else:
            yield completion_relay.machine_lost_chunk(completion_id)
            return
        async for chunk in await stack.enter_async_context(contextlib.aclosing(source)):
            if chunk.ends:
                charging = charge(chunk.cost)
                if runtime and chunk.cost:  # the app's next request must find the budget smaller
                    await asyncio.wait([charging], timeout=_CHARGE_WAIT_SECONDS)
            elif abort_check and abort_check.done():
                chunk = abort_check.result() or chunk
                abort_check, last_check = None, time.monotonic()
            elif not abort_check and time.monotonic() - last_check > _ABORT_CHECK_SECONDS:
                abort_check = asyncio.create_task(
                    hub.db.run_with_retry(_abort_reason, caller, completion_id, choice, connection)
                )
            if chunk.data or chunk.ends:
                yield chunk


def _abort_reason(
    db: sa.Connection,
    caller: ApiCaller,
    completion_id: str,
    choice: RuntimeChoice,
    connection: str | None,
) -> CompletionChunk | None:
    """Return the error that should end a completion now, or None if it may continue."""
    if not accounts.is_key_active(db, caller):
        return error_chunk(completion_id, "The key was revoked.", "invalid_api_key", 401)
    if connection and connection != machine_leases.live_connection(db, choice.machine):
        return completion_relay.machine_lost_chunk(completion_id)
    return None
