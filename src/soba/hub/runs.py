"""A run's life in the database: accepted, fed with events, and ended exactly once.

Every change to a run holds its row, so its events are numbered with no gap and no repeat.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.events import Event, Routed, RunFinished, RunStarted
from soba.core.hub_protocol import EventBatch, EventsAck, RunRequest
from soba.core.models import CostClass
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.core.results import Result, RunError, RunStatus
from soba.hub import accounts, machines
from soba.hub.database import take_turn
from soba.hub.errors import ApiError, not_found
from soba.hub.machines import HOSTED
from soba.hub.tables import events, runs, sessions, waits
from soba.routing.failover import failover_notice

MAX_RUN_BYTES = 256 << 20

Run = sa.Row[*tuple[Any, ...]]
"""A row of `ROWS`."""

# Without the request, which can be large. `kept` says whether the content is still stored.
ROWS = sa.select(
    *(column for column in runs.c if column.name != "request"),
    runs.c.request.is_not(None).label("kept"),
)
# These are run for each batch of events, and building a statement takes longer than running it.
_FIND = ROWS.where(runs.c.id == sa.bindparam("run"))
_HOLD = _FIND.with_for_update()
_CHANGE = runs.update().where(runs.c.id == sa.bindparam("run"))
_STORE = events.insert()

_PREVIEWS = ("text_delta", "reasoning_delta")
_ACTS = ("message", "tool_started")
_WAITS = {"tool_requested": "tool", "approval_requested": "question"}
_WAIT_ENDS = {"tool_finished": "tool", "approval_resolved": "question"}


class _Seen(Struct):
    """What the hub reads of a worker's event. The rest is passed on as it is."""

    type: str
    call_id: str = ""
    cost: float | None = None
    runtime: str = ""
    model: str = ""
    cost_class: CostClass = "local"
    result: Result | None = None


def find(
    db: sa.Connection,
    run_id: str,
    app_id: str | None = None,
    user: str | None = None,
    *,
    hold: bool = False,
) -> Run:
    run = db.execute(_HOLD if hold else _FIND, {"run": run_id}).first()
    if not run or app_id not in (None, run.app_id) or user not in (None, run.user_id):
        raise not_found("run")
    return run


def request_of(db: sa.Connection, run: Run) -> RunRequest | None:
    stored = db.scalar(sa.select(runs.c.request).filter_by(id=run.id))
    return msgspec.json.decode(stored, type=RunRequest) if stored else None


def accept(
    db: sa.Connection, app_id: str, request: RunRequest, key: str | None, hosted: MachineOffers
) -> Run:
    """Match a request and store its run, or return the run that its idempotency key has."""
    encoded = msgspec.json.encode(request)
    fingerprint = accounts.digest(encoded.decode())
    if key:
        take_turn(db, f"{app_id} {key}")
        earlier = db.execute(ROWS.filter_by(app_id=app_id, idempotency_key=key)).first()
        if earlier and earlier.request_hash != fingerprint:
            raise ApiError(
                409, "idempotency_conflict", "This Idempotency-Key was used for another request."
            )
        if earlier:
            return earlier

    run_id, now = accounts.new_id("run"), time.time()
    session_id = request.session or accounts.new_id("ses")
    choice = _choose(db, app_id, request, hosted)
    place = {"machine_id": choice.machine, "runtime": choice.runtime}
    if request.session:
        db.execute(sessions.update().filter_by(id=session_id).values(active_run=run_id, used=now))
    else:
        whose = {"app_id": app_id, "user_id": request.user}
        db.execute(
            sessions.insert().values(id=session_id, active_run=run_id, used=now, **whose, **place)
        )
    db.execute(
        runs.insert().values(
            id=run_id,
            app_id=app_id,
            user_id=request.user,
            session_id=session_id,
            idempotency_key=key,
            request_hash=fingerprint,
            request=encoded,
            attempt=1,
            tried="",
            acted=False,
            cancelling=False,
            last_seq=0,
            size=0,
            created=now,
            **_placed(choice),
        )
    )
    model = choice.model or "auto"
    started = RunStarted(session_id=session_id, runtime=choice.runtime, model=model, workspace="")
    _append(db, find(db, run_id), [started, _routed(choice)])
    return find(db, run_id)


def _choose(
    db: sa.Connection, app_id: str, request: RunRequest, hosted: MachineOffers
) -> RuntimeChoice:
    session = None
    if request.session:
        whose = {"id": request.session, "app_id": app_id, "user_id": request.user}
        if not (
            session := db.execute(sessions.select().filter_by(**whose).with_for_update()).first()
        ):
            raise not_found("session")
        if session.active_run:
            raise ApiError(409, "session_busy", f"The session is busy with {session.active_run}.")
    route = machines.route(
        db,
        app_id,
        request.user,
        request.requirements,
        hosted,
        session.machine_id if session else None,
    )
    staying = [one for one in route.choices if session and one.runtime == session.runtime]
    if choices := staying or (route.choices if not session or request.handoff else ()):
        return choices[0]
    message = "No runtime matches the request."
    if session and route.choices:
        message = f"The session is on {session.runtime}, and stays there without `handoff`."
    raise ApiError(409, "no_runtime", message, passed_over=route.passed_over)


def _placed(choice: RuntimeChoice) -> dict[str, Any]:
    return {
        "machine_id": choice.machine,
        "runtime": choice.runtime,
        "model": choice.model,
        "cost_class": choice.cost_class,
        "dispatched": False,
        "received": 0,
        "lease": 0,
    }


def _routed(choice: RuntimeChoice) -> Routed:
    return Routed(
        runtime=choice.runtime,
        model=choice.model or "auto",
        cost_class=choice.cost_class,
        profile="hosted" if choice.machine == HOSTED else "machine",
        machine=choice.machine,
    )


def _append(
    db: sa.Connection, run: Run, new: Sequence[Event | dict[str, Any]], **changes: Any
) -> None:
    rows = []
    for seq, event in enumerate(new, run.last_seq + 1):
        fields = event if isinstance(event, dict) else msgspec.to_builtins(event)
        data = msgspec.json.encode(fields | {"run_id": run.id, "seq": seq})
        rows.append({"run_id": run.id, "seq": seq, "data": data})
    if rows:
        db.execute(_STORE, rows)
    size = run.size + sum(len(row["data"]) for row in rows)
    db.execute(
        _CHANGE, {"run": run.id, "last_seq": run.last_seq + len(rows), "size": size, **changes}
    )


def ingest(
    db: sa.Connection, machine_id: str, batch: EventBatch, hosted: MachineOffers
) -> tuple[EventsAck, Run | None]:
    """Store what is new in a batch. Returns the run too, unless the attempt is stale."""
    run = db.execute(_HOLD, {"run": batch.run}).first()
    if not run or (run.machine_id, run.attempt, run.finished) != (machine_id, batch.attempt, None):
        return EventsAck(batch.run, batch.attempt, 0, over=True), None
    try:
        if batch.first > run.received:
            raise ValueError("some are missing")
        fresh = [
            msgspec.json.decode(raw, type=dict[str, Any])
            for raw in batch.events[run.received - batch.first :]
        ]
        seen = [msgspec.convert(event, _Seen) for event in fresh]
        if run.size > MAX_RUN_BYTES:
            raise ValueError(f"they are over {MAX_RUN_BYTES >> 20} MiB")
        if any("\0" in one.call_id + one.runtime + one.model for one in seen):
            raise ValueError("one holds a NUL character")
    except (ValueError, RecursionError) as error:
        end(db, run, "failed", "bad_events", f"The machine's events cannot be stored: {error}.")
        return EventsAck(run.id, run.attempt, 0, over=True), find(db, run.id)

    changes: dict[str, Any] = {"received": run.received + len(fresh)}
    kept: list[dict[str, Any]] = []
    result = None
    for event, one in zip(fresh, seen, strict=True):
        if one.type == "run_finished":
            result = one.result or Result(status="failed")
            break
        if one.type == "run_started" or (
            one.type == "routed" and one.runtime == changes.get("runtime", run.runtime)
        ):
            continue  # the hub has said both already
        if one.type in _PREVIEWS and kept and kept[-1]["type"] == one.type:
            # The busier the hub, the longer the batches, and the fewer rows they need.
            kept[-1]["text"] = f"{kept[-1].get('text', '')}{event.get('text', '')}"
            continue
        kept.append(event)
        changes |= _take_note(
            db, run, one, run.last_seq + len(kept), changes.get("cost_class", run.cost_class)
        )
    _append(db, run, kept, **changes)
    if result:
        conclude(db, find(db, run.id), result, hosted)
    ack = EventsAck(run.id, run.attempt, changes["received"], over=result is not None)
    return ack, find(db, run.id) if result else run


def _take_note(
    db: sa.Connection, run: Run, event: _Seen, seq: int, cost_class: str
) -> dict[str, Any]:
    """Do what one event calls for, and return what it changes in the run's row."""
    if kind := _WAITS.get(event.type):
        db.execute(waits.insert().values(run_id=run.id, seq=seq, kind=kind, call_id=event.call_id))
    elif kind := _WAIT_ENDS.get(event.type):
        db.execute(waits.delete().filter_by(run_id=run.id, kind=kind, call_id=event.call_id))
    elif event.type == "usage":
        accounts.spend(db, run.app_id, cost_class, max(0, min(event.cost or 0, 1e6)))
    elif event.type == "routed" and (event.cost_class == "hosted") == (run.machine_id == HOSTED):
        return {"runtime": event.runtime, "model": event.model, "cost_class": event.cost_class}
    return {"acted": True} if event.type in _ACTS else {}


def conclude(db: sa.Connection, run: Run, result: Result, hosted: MachineOffers) -> None:
    """End the run, unless it failed having done nothing and can start on the next offer."""
    may_move = result.status == "failed" and not (run.acted or run.cancelling)
    if may_move and (request := request_of(db, run)) and not request.session:
        tried = f"{run.tried} {run.machine_id}/{run.runtime}"
        route = machines.route(db, run.app_id, run.user_id, request.requirements, hosted)
        for choice in route.choices:
            if f"{choice.machine}/{choice.runtime}" not in tried.split():
                why = result.error.message if result.error else "It failed."
                moved = {"attempt": run.attempt + 1, "tried": tried, **_placed(choice)}
                _append(
                    db, run, [failover_notice(choice, run.runtime, why), _routed(choice)], **moved
                )
                return
    _finish(db, run, result)


def failed(run: Run, code: str, message: str, status: RunStatus = "failed") -> Result:
    error = RunError(code, message)
    return Result(status=status, error=error, runtime=run.runtime, model=run.model or "auto")


def end(db: sa.Connection, run: Run, status: RunStatus, code: str, message: str) -> None:
    """End a run whose machine cannot be asked to."""
    _finish(db, run, failed(run, code, message, status))


def _finish(db: sa.Connection, run: Run, result: Result) -> None:
    result, now = replace(result, session_id=run.session_id), time.time()
    ending = {"status": result.status, "result": msgspec.json.encode(result), "finished": now}
    _append(db, run, [RunFinished(result=result)], **ending)
    db.execute(waits.delete().filter_by(run_id=run.id))
    place = {"machine_id": run.machine_id, "runtime": run.runtime}
    db.execute(
        sessions.update().filter_by(id=run.session_id).values(active_run=None, used=now, **place)
    )
