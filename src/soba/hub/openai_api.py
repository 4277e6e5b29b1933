"""The OpenAI-compatible endpoints, which are stateless and store no content.

The handlers' docstrings are published in the OpenAPI document.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.config.runtime_registry import RUNTIMES
from soba.core.hub_protocol import DEFAULT_USER, CompletionChunk, Name
from soba.core.models import CostClass
from soba.core.offers import (
    METERED,
    UNMETERED,
    RejectedRuntime,
    RuntimeChoice,
    RuntimeRequirements,
)
from soba.gateway.chat_completions import UNSUPPORTED_FIELDS
from soba.hub import billing, machines
from soba.hub.completion_attempt import CompletionAttempt, Refusal
from soba.hub.errors import ApiError
from soba.hub.http import authenticate_request, get_hub, json_response, read_json, validate
from soba.hub.machines import HOSTED

_MAX_RUNTIMES_TRIED = 3
_MAX_ITEMS = {"messages": 100_000, "tools": 2048, "stop": 2048, "logit_bias": 2048}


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
    """`auto`, and each `runtime/model` that could serve this user within Soba-Accept.

    `passed_over` lists the hosted runtimes that are left out because a budget is spent.
    """
    hub, caller = get_hub(request), await authenticate_request(request)
    user, accept = _user_and_cost_classes(request, None)
    found = await hub.db.run(machines.list_for_user, caller.app_id, user)
    offers = [offer for machine in found if machine.online for offer in machine.offers]
    passed_over = []
    if "hosted" in accept:
        hosted = await hub.db.run(billing.affordable_offers, caller.app_id, user, hub.hosted_offers)
        offers += hosted.offers
        passed_over = [
            RejectedRuntime(one.id, f"{one.reason} Fix: {one.fix}", HOSTED)
            for one in hosted.withheld
        ]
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
    reasons = {"passed_over": passed_over} if passed_over else {}
    return json_response({"object": "list", "data": data, **reasons})


async def chat_completions(request: Request) -> Response:
    """One completion, by a model runtime on the user's machine or on the hub."""
    hub, caller = get_hub(request), await authenticate_request(request)
    if hub.refusing_work:
        raise ApiError(503, "draining", "This replica is stopping.", retry_after=1)
    body = await read_json(request, dict[str, Any])
    _check_sizes(body)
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

    return await _serve_by_first_able(
        request, [CompletionAttempt(hub, caller, user, one, body) for one in route.choices]
    )


def _check_sizes(body: dict[str, Any]) -> None:
    for field, most in _MAX_ITEMS.items():
        if isinstance(items := body.get(field), list | dict) and len(items) > most:
            raise ApiError(400, "invalid_request", f"`{field}` may have {most:,} items at most.")


async def _serve_by_first_able(request: Request, attempts: Sequence[CompletionAttempt]) -> Response:
    """Answer with the first runtime that serves, or else with the most useful error."""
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
        chunks = attempt.chunks()
        first = await _first_chunk(request, chunks)
        headers = _response_headers(choice, first, attempt.refusal)
        if first.status is None:
            headers["X-Accel-Buffering"] = "no"
            return StreamingResponse(_to_sse(first, chunks), 200, headers, "text/event-stream")
        await chunks.aclose()
        response = Response(b"".join(first.data), first.status, headers, "application/json")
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
    choice: RuntimeChoice, first: CompletionChunk, refusal: Refusal | None
) -> dict[str, str]:
    headers = {"Soba-Cost-Class": choice.cost_class, "Cache-Control": "no-store"}
    if first.retry_after is not None:
        headers["Retry-After"] = str(first.retry_after)
    elif refusal == "budget":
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
