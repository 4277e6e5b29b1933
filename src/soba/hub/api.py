"""The routes that apps call, and the two that pair and unpair a machine."""

import time
from collections.abc import AsyncIterator

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.core.hub_protocol import Count, Name, RouteRequest, RunRequest, ToolAnswer
from soba.core.models import CostClass
from soba.core.protocols import taken_name
from soba.core.results import Result
from soba.hub import accounts, bus, dispatch, machines, runs, tables
from soba.hub.accounts import Caller, Holder
from soba.hub.database import DatabaseUnavailable
from soba.hub.errors import ApiError
from soba.hub.http import answer, body_of, caller_of, checked, hub_of, key_of
from soba.hub.state import Hub
from soba.hub.tables import events, keys

_PAGE_EVENTS = 200
_PAGE_BYTES = 1 << 20
# How soon a reader hears of a key that another process revoked, or of a nudge that was lost.
_LOOK_SECONDS = 1
_PING_SECONDS = 10


class Link(Struct):
    code: str
    url: str
    expires_at: int


class Pairing(Struct):
    code: Name
    name: Name


class NewRun(RunRequest, frozen=True, forbid_unknown_fields=True):
    """A mistyped `max_cost` or `user` must not be passed over."""


class Machines(Struct):
    data: list[machines.Machine]


class RunState(Struct):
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


def state_of(run: runs.Run) -> RunState:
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
    )


def _part(request: Request, name: str) -> str:
    return str(checked(request.path_params[name], Name, f"`{name}`"))


async def link(request: Request) -> Response:
    """A pairing code for a user's machine, and a sign-in link to that user's pages."""
    hub, caller = hub_of(request), await caller_of(request)
    holder = Holder(caller.app_id, _part(request, "user"), caller.key_id)
    expires = int(time.time()) + accounts.LIFETIMES["pairing"]
    code, token = await hub.db.run(
        lambda db: [accounts.issue(db, kind, holder) for kind in ("pairing", "link")]
    )
    return answer(Link(code, f"{hub.policy.url}/sign-in/{token}", expires))


async def pair(request: Request) -> Response:
    """Trade a pairing code for a machine's token."""
    given = await body_of(request, Pairing, 4096)
    return answer(await hub_of(request).db.run(machines.pair, given.code, given.name), 201)


async def unpair(request: Request) -> Response:
    """Forget the machine whose token this is."""
    hub = hub_of(request)
    if not (machine := await hub.db.run(machines.by_token, key_of(request))):
        raise ApiError(401, "invalid_token", "The machine's token is missing, wrong or revoked.")
    await revoke_machine(hub, machine.id)
    return Response(status_code=204)


async def list_machines(request: Request) -> Response:
    """The machines that can serve a user, with their offers."""
    caller = await caller_of(request)
    return answer(
        Machines(
            await hub_of(request).db.run(machines.serving, caller.app_id, _part(request, "user"))
        )
    )


async def delete_machine(request: Request) -> Response:
    """Revoke a machine, and drop its connection."""
    hub, caller = hub_of(request), await caller_of(request)
    machine = await hub.db.run(machines.owned, _part(request, "id"), caller.app_id)
    await revoke_machine(hub, machine.id)
    return Response(status_code=204)


async def revoke_machine(hub: Hub, machine_id: str) -> None:
    lost = await hub.db.run(dispatch.revoke, machine_id, hub.hosted)
    hub.announce(lost)
    hub.count_endings(lost)
    hub.bus.nudge(bus.of_machine(machine_id))


async def route(request: Request) -> Response:
    """The match for a request, explained. Nothing is run."""
    hub, caller = hub_of(request), await caller_of(request)
    given = await body_of(request, RouteRequest)
    return answer(
        await hub.db.run(machines.route, caller.app_id, given.user, given.requirements, hub.hosted)
    )


async def create_run(request: Request) -> Response:
    """Start a run."""
    hub, caller = hub_of(request), await caller_of(request)
    given = await body_of(request, NewRun)
    if name := taken_name(tool.name for tool in given.tools):
        raise ApiError(400, "invalid_request", f"The name `{name}` is taken by another tool.")
    key = checked(request.headers.get("idempotency-key"), Name | None, "Idempotency-Key")
    run = await hub.db.run(runs.accept, caller.app_id, given, key, hub.hosted)
    hub.announce([run])
    return answer(state_of(run), 201)


async def get_run(request: Request) -> Response:
    """A run's state, and its result once it has ended."""
    caller = await caller_of(request)
    return answer(
        state_of(await hub_of(request).db.run(runs.find, _part(request, "id"), caller.app_id))
    )


async def cancel_run(request: Request) -> Response:
    """Ask for a run to end. Its events say when it has. No rate limit stands in the way."""
    hub, caller = hub_of(request), await caller_of(request, counted=False)
    run = await hub.db.run(dispatch.cancel, _part(request, "id"), caller.app_id)
    hub.announce([run])
    return answer(state_of(run))


async def tool_results(request: Request) -> Response:
    """Answer a `tool_requested` event."""
    hub, caller = hub_of(request), await caller_of(request)
    given = await body_of(request, ToolAnswer)
    run = await hub.db.run(runs.find, _part(request, "id"), caller.app_id)
    await hub.db.run(dispatch.reply, run, "tool", given.call_id, not given.is_error, given.text)
    hub.announce([run])
    return Response(status_code=204)


async def run_events(request: Request) -> Response:
    """A run's events as server-sent events, from the one after Last-Event-ID."""
    hub, caller = hub_of(request), await caller_of(request)
    after = checked(request.headers.get("last-event-id") or 0, Count, "Last-Event-ID")
    run = await hub.db.run(runs.find, _part(request, "id"), caller.app_id)
    if not run.kept:
        raise ApiError(410, "expired", "The run's content has been deleted.")
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(_follow(hub, caller, run.id, after), 200, headers, "text/event-stream")


async def _follow(hub: Hub, caller: Caller, run_id: str, after: int) -> AsyncIterator[bytes]:
    """Each page is read only once the last is sent, so a slow reader holds one page at most."""
    with hub.bus.subscribe(bus.of_run(run_id)) as news, hub.streams.track_inprogress():
        spoke = time.monotonic()
        while not (hub.closing.is_set() or hub.db.lost):
            try:
                page, last, over = await hub.db.run(_page, caller, run_id, after)
            except DatabaseUnavailable:
                page, last, over = [], after, False
            if page or time.monotonic() - spoke > _PING_SECONDS:
                yield b"".join(b"id: %d\ndata: %s\n\n" % event for event in page) or b": ping\n\n"
                spoke = time.monotonic()
            if page and (after := page[-1][0]) < last:
                continue
            if over:
                return
            await news.take(_LOOK_SECONDS)


_PROGRESS = sa.select(tables.runs.c.last_seq, tables.runs.c.finished).where(
    tables.runs.c.id == sa.bindparam("run"),
    sa.exists().where(keys.c.id == sa.bindparam("key"), keys.c.revoked.is_(None)),
)
_AFTER = events.c.run_id == sa.bindparam("run"), events.c.seq > sa.bindparam("after")
_SIZES = (
    sa.select(events.c.seq, sa.func.length(events.c.data))
    .where(*_AFTER)
    .order_by(events.c.seq)
    .limit(_PAGE_EVENTS)
)
_EVENTS = (
    sa.select(events.c.seq, events.c.data)
    .where(*_AFTER, events.c.seq <= sa.bindparam("until"))
    .order_by(events.c.seq)
)


def _page(
    db: sa.Connection, caller: Caller, run_id: str, after: int
) -> tuple[list[tuple[int, bytes]], int, bool]:
    """The next events, the number of the run's latest, and whether no more will follow it."""
    if not (run := db.execute(_PROGRESS, {"run": run_id, "key": caller.key_id}).first()):
        return [], after, True
    page: list[tuple[int, bytes]] = []
    if run.last_seq > after:
        where, until, size = {"run": run_id, "after": after}, after + 1, 0
        # The sizes come first, as PostgreSQL's driver takes in all the rows of a query at once.
        for seq, length in db.execute(_SIZES, where).all() if run.last_seq > until else ():
            if (size := size + length) > _PAGE_BYTES:
                break
            until = seq
        page = [(seq, data) for seq, data in db.execute(_EVENTS, where | {"until": until})]
    return page, run.last_seq, run.finished is not None
