"""Handlers for the REST API that apps call, and for pairing and unpairing a machine.

The docstrings of the handlers, and of the request and response types, are published in the OpenAPI
document.
"""

import time

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.core.hub_protocol import AppToolResult, Count, Name, RouteRequest, RunRequest
from soba.core.models import CostClass
from soba.core.protocols import find_conflicting_tool_name
from soba.core.results import Result
from soba.hub import bus, dispatch, machines, placement, run_queue, runs, tickets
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
from soba.hub.state import Hub
from soba.hub.tickets import TicketOwner


class PairingLink(Struct):
    """A pairing code for a user's machine, and a sign-in URL for that user's pages."""

    code: str
    url: str
    expires_at: int


class PairMachineRequest(Struct):
    """A pairing code, and the name to give the machine."""

    code: Name
    name: Name


class CreateRunRequest(RunRequest, frozen=True, forbid_unknown_fields=True):
    """A request to start a run.

    Unknown fields are refused, so that a mistyped `max_cost` or `user` is not ignored.
    """


class MachineList(Struct):
    """The machines that can serve a user."""

    data: list[machines.MachineInfo]


class RunState(Struct):
    """A run's progress, and its result once it has ended."""

    id: str
    session_id: str
    user: str
    state: str
    """`queued`, `running`, or the result's status."""
    machine: str | None
    runtime: str
    model: str | None
    cost_class: CostClass
    created_at: int
    last_seq: int
    result: Result | None
    waiting_for: run_queue.WaitingFor | None = None
    """An offline `machine`, a `slot` on a busy one, the app's `tool`, or the owner's `approval`."""


def run_state(db: sa.Connection, run: runs.RunRow) -> RunState:
    """Convert a run's database row to the form that the API returns."""
    return RunState(
        id=run.id,
        session_id=run.session_id,
        user=run.user_id,
        state=run.status or ("running" if run.received else "queued"),
        machine=run.machine_id or None,
        runtime=run.runtime,
        model=run.model,
        cost_class=run.cost_class,
        created_at=int(run.created),
        last_seq=run.last_seq,
        result=msgspec.json.decode(run.result, type=Result) if run.result else None,
        waiting_for=run_queue.waiting_for(db, run),
    )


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
    await require_valid_output_schema(body)
    return json_response(
        await hub.offer_refresher.match(
            caller.app_id, body.user, body.requirements, hub.hosted_offers
        )
    )


async def create_run(request: Request) -> Response:
    """Start a run."""
    hub, caller = get_hub(request), await authenticate_request(request)
    body = await read_json(request, CreateRunRequest)
    if name := find_conflicting_tool_name(tool.name for tool in body.tools):
        raise ApiError(400, "invalid_request", f"The name `{name}` is taken by another tool.")
    await require_valid_output_schema(body)
    key = validate(request.headers.get("idempotency-key"), Name | None, "Idempotency-Key")
    run = await hub.offer_refresher.place(
        caller.app_id,
        body,
        hub.hosted_offers,
        lambda: hub.db.run(placement.create, caller.app_id, body, key, hub.hosted_offers),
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
    run = await hub.db.run(dispatch.cancel_run, _path_param(request, "id"), caller.app_id)
    hub.notify_changed([run])
    return json_response(await hub.db.run(run_state, run))


async def submit_tool_result(request: Request) -> Response:
    """Answer a `tool_requested` event."""
    hub, caller = get_hub(request), await authenticate_request(request)
    body = await read_json(request, AppToolResult)
    run = await hub.db.run(runs.find, _path_param(request, "id"), caller.app_id)
    await hub.db.run(dispatch.store_reply, run, "tool", body.call_id, not body.is_error, body.text)
    hub.notify_changed([run])
    return Response(status_code=204)


async def stream_run_events(request: Request) -> Response:
    """A run's events as server-sent events, from the one after Last-Event-ID."""
    hub, caller = get_hub(request), await authenticate_request(request)
    after = validate(request.headers.get("last-event-id") or 0, Count, "Last-Event-ID")
    run = await hub.db.run(runs.find, _path_param(request, "id"), caller.app_id)
    if not run.has_content:
        raise ApiError(410, "expired", "The run's content has been deleted.")
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        follow_run(hub, caller, run.id, after), 200, headers, "text/event-stream"
    )
