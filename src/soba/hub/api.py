"""Handlers for the REST API that apps call, and for pairing and unpairing a machine.

The docstrings of the handlers, and of the request and response types, are published in the OpenAPI
document.
"""

import time

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.core.app_options import validate_app_options
from soba.core.errors import ConfigError
from soba.core.hub_protocol import AppToolResult, Count, Name, RouteRequest, RunRequest
from soba.core.hub_responses import MachineList, PairingLink
from soba.core.protocols import find_conflicting_tool_name
from soba.hub import bus, dispatch, event_pages, machines, run_inputs, runs, tickets
from soba.hub.errors import ApiError
from soba.hub.event_stream import follow_run
from soba.hub.http import (
    authenticate_request,
    bearer_token,
    get_hub,
    json_response,
    read_json,
    validate,
)
from soba.hub.output_schemas import require_valid_output_schema
from soba.hub.run_states import run_state
from soba.hub.state import Hub
from soba.hub.tickets import TicketOwner
from soba.system import tracing


class PairMachineRequest(Struct):
    """A pairing code, and the name to give the machine."""

    code: Name
    name: Name


class CreateRunRequest(RunRequest, frozen=True, forbid_unknown_fields=True):
    """A request to start a run.

    Unknown fields are refused, so that a mistyped `max_cost` or `user` is not ignored.
    """


def _path_param(request: Request, name: str) -> str:
    return str(validate(request.path_params[name], Name, f"`{name}`"))


async def create_link(request: Request) -> Response:
    """A pairing code for a user's machine, and a sign-in link to that user's pages."""
    hub, caller = get_hub(request), await authenticate_request(request)
    owner = TicketOwner(caller.app_id, _path_param(request, "user"), caller.key_id)
    expires = int(time.time()) + tickets.LIFETIME_SECONDS["pairing"]
    code, token = await hub.db.run(
        lambda db: [tickets.issue(db, kind, owner) for kind in ("pairing", "link")]
    )
    return json_response(PairingLink(code, f"{hub.options.url}/sign-in/{token}", expires))


async def pair_machine(request: Request) -> Response:
    """Trade a pairing code for a machine's token."""
    body = await read_json(request, PairMachineRequest, 4096)
    return json_response(await get_hub(request).db.run(machines.pair, body.code, body.name), 201)


async def unpair_machine(request: Request) -> Response:
    """Forget the machine whose token this is."""
    hub = get_hub(request)
    if not (machine := await hub.db.run(machines.find_by_token, bearer_token(request))):
        raise ApiError(401, "invalid_token", "The machine's token is missing, wrong or revoked.")
    await revoke_machine(hub, machine.id)
    return Response(status_code=204)


async def list_machines(request: Request) -> Response:
    """The machines that can serve a user, with their offers."""
    caller = await authenticate_request(request)
    return json_response(
        MachineList(
            await get_hub(request).db.run(
                machines.list_for_user, caller.app_id, _path_param(request, "user")
            )
        )
    )


async def delete_machine(request: Request) -> Response:
    """Revoke a machine, and drop its connection."""
    hub, caller = get_hub(request), await authenticate_request(request)
    machine = await hub.db.run(machines.find_owned, _path_param(request, "id"), caller.app_id)
    await revoke_machine(hub, machine.id)
    return Response(status_code=204)


async def revoke_machine(hub: Hub, machine_id: str) -> None:
    """Delete a machine, end or move its runs, and close its connection on any replica."""
    await hub.previews.release_machine(machine_id)
    lost_runs = await hub.db.run(dispatch.remove_machine, machine_id, hub.hosted_offers)
    hub.notify_changed(lost_runs)
    hub.count_finished(lost_runs)
    hub.bus.notify(bus.machine_subject(machine_id))


async def explain_route(request: Request) -> Response:
    """The match for a request, explained. Nothing is run."""
    hub, caller = get_hub(request), await authenticate_request(request)
    body = await read_json(request, RouteRequest)
    _validate_app_options(body, None)
    await require_valid_output_schema(body)
    return json_response(
        await hub.offer_refresher.match(
            caller.app_id, body.user, body.requirements, hub.hosted_offers
        )
    )


def _validate_app_options(body: RouteRequest, session: str | None) -> None:
    try:
        validate_app_options(body, session)
    except ConfigError as error:
        raise ApiError(400, "invalid_request", str(error)) from None


async def create_run(request: Request) -> Response:
    """Start a run."""
    hub, caller = get_hub(request), await authenticate_request(request)
    body = await read_json(request, CreateRunRequest)
    _validate_app_options(body, body.session)
    if name := find_conflicting_tool_name(tool.name for tool in body.tools):
        raise ApiError(400, "invalid_request", f"The name `{name}` is taken by another tool.")
    await require_valid_output_schema(body)
    key = validate(request.headers.get("idempotency-key"), Name | None, "Idempotency-Key")
    # A hub that exports no spans still passes the caller's trace on.
    traceparent = tracing.current_traceparent() or request.headers.get("traceparent")
    async with run_inputs.staged(hub.db, caller.app_id, body) as staged:
        run = await hub.offer_refresher.place(
            caller.app_id,
            staged.request,
            hub.hosted_offers,
            lambda: hub.db.run(staged.create, caller.app_id, key, hub.hosted_offers, traceparent),
        )
    hub.notify_changed([run])
    return json_response(await hub.db.run(run_state, run), 201)


async def get_run(request: Request) -> Response:
    """A run's state, and its result once it has ended."""
    caller = await authenticate_request(request)
    run_id = _path_param(request, "id")
    return json_response(
        await get_hub(request).db.run(
            lambda db: run_state(db, runs.find(db, run_id, caller.app_id))
        )
    )


async def cancel_run(request: Request) -> Response:
    """Ask for a run to end. Its events say when it has. No rate limit stands in the way."""
    hub, caller = get_hub(request), await authenticate_request(request, rate_limited=False)
    run = await request_cancellation(hub, _path_param(request, "id"), caller.app_id)
    return json_response(await hub.db.run(run_state, run))


async def request_cancellation(hub: Hub, run_id: str, app_id: str | None) -> runs.RunRow:
    """Cancel a run, tell its machine and its readers, and return its row."""
    asked = time.time()
    run = await hub.db.run(dispatch.cancel_run, run_id, app_id)
    hub.notify_changed([run])
    if run.finished and run.finished >= asked:  # or else it was counted when it ended
        hub.count_finished([run])
    return run


async def submit_tool_result(request: Request) -> Response:
    """Answer a `tool_requested` event."""
    hub, caller = get_hub(request), await authenticate_request(request)
    body = await read_json(request, AppToolResult)
    run = await hub.db.run(runs.find, _path_param(request, "id"), caller.app_id)
    await hub.db.run(
        dispatch.store_reply,
        run,
        "tool",
        body.call_id,
        not body.is_error,
        body.text,
        body.images or (),
    )
    hub.notify_changed([run])
    return Response(status_code=204)


async def stream_run_events(request: Request) -> Response:
    """A run's events after `after` or Last-Event-ID, as server-sent events.

    With `Accept: application/json`, the answer is a page of the events so far, and comes at once.
    """
    hub, caller = get_hub(request), await authenticate_request(request)
    run_id, query = _path_param(request, "id"), request.query_params
    # An EventSource that reconnects repeats its address, and adds the header.
    after = max(
        validate(query.get("after", 0), Count, "`after`"),
        validate(request.headers.get("last-event-id") or 0, Count, "Last-Event-ID"),
    )
    if event_pages.prefers_json(request.headers.get("accept", ""), has_after="after" in query):
        page = await hub.db.run(event_pages.read_page, run_id, caller.app_id, after)
        return json_response(page, headers={"Cache-Control": "no-store"})
    run = await hub.db.run(runs.find, run_id, caller.app_id)
    event_pages.require_content(run)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        follow_run(hub, caller, run.id, after), 200, headers, "text/event-stream"
    )
