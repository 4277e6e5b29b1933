"""Stores runs: creates each one, appends its events, and ends it exactly once.

Every change to a run locks its row, so its events are numbered with no gap and no repeat.
"""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.clock import event_time
from soba.core.errors import NoRuntime
from soba.core.events import Event, Routed, RunFinished, RunStarted
from soba.core.hub_protocol import EventBatch, EventsAck, RunRequest
from soba.core.models import CostClass
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.core.results import CHECK_FAILED, Result, RunError, RunStatus
from soba.hub import accounts, billing, matching
from soba.hub.database import advisory_lock
from soba.hub.errors import ApiError, not_found
from soba.hub.machines import HOSTED
from soba.hub.tables import events, runs, sessions, waits
from soba.routing.failover import (
    choose_runtime,
    failover_notice,
    may_fail_over,
    runtime_key,
    untried_choices,
)

MAX_RUN_BYTES = 256 << 20

RunRow = sa.Row[*tuple[Any, ...]]
"""A row of `SELECT_RUNS`."""

# Without the request, which can be large. `has_content` says whether the content is still stored.
SELECT_RUNS = sa.select(
    *(column for column in runs.c if column.name != "request"),
    runs.c.request.is_not(None).label("has_content"),
)
# These are run for each batch of events, and building a statement takes longer than running it.
_FIND = SELECT_RUNS.where(runs.c.id == sa.bindparam("run"))
_FIND_AND_LOCK = _FIND.with_for_update()
_UPDATE_RUN = runs.update().where(runs.c.id == sa.bindparam("run"))
_INSERT_EVENTS = events.insert()

_DELTA_EVENTS = ("text_delta", "reasoning_delta")
_ACTION_EVENTS = ("message", "tool_started")
_WAIT_START_EVENTS = {"tool_requested": "tool", "approval_requested": "question"}
_WAIT_END_EVENTS = {"tool_finished": "tool", "approval_resolved": "question"}


class _EventFields(Struct):
    """The fields that the hub reads in a worker's event. The others are stored unchanged."""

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
    lock: bool = False,
) -> RunRow:
    """Return a run's row, failing with 404 unless it belongs to that app and user.

    None matches any app or any user. `lock` holds the row until the transaction ends.
    """
    run = db.execute(_FIND_AND_LOCK if lock else _FIND, {"run": run_id}).first()
    if not run or app_id not in (None, run.app_id) or user not in (None, run.user_id):
        raise not_found("run")
    return run


def load_request(db: sa.Connection, run: RunRow) -> RunRequest | None:
    """Return the request that started a run, or None if its content has been deleted."""
    stored = db.scalar(sa.select(runs.c.request).filter_by(id=run.id))
    return msgspec.json.decode(stored, type=RunRequest) if stored else None


def create(
    db: sa.Connection,
    app_id: str,
    request: RunRequest,
    idempotency_key: str | None,
    hosted: MachineOffers,
) -> RunRow:
    """Choose a runtime and store a new run, or return the run that has this idempotency key."""
    encoded = msgspec.json.encode(request)
    fingerprint = accounts.sha256_hex(encoded.decode())
    if idempotency_key:
        advisory_lock(db, f"{app_id} {idempotency_key}")
        earlier = db.execute(
            SELECT_RUNS.filter_by(app_id=app_id, idempotency_key=idempotency_key)
        ).first()
        if earlier and earlier.request_hash != fingerprint:
            raise ApiError(
                409, "idempotency_conflict", "This Idempotency-Key was used for another request."
            )
        if earlier:
            return earlier

    run_id, now = accounts.new_id("run"), time.time()
    session_id = request.session or accounts.new_id("ses")
    choice = _choose_runtime(db, app_id, request, hosted)
    location = {"machine_id": choice.machine, "runtime": choice.runtime}
    if request.session:
        db.execute(sessions.update().filter_by(id=session_id).values(active_run=run_id, used=now))
    else:
        owner = {"app_id": app_id, "user_id": request.user}
        db.execute(
            sessions.insert().values(
                id=session_id, active_run=run_id, used=now, **owner, **location
            )
        )
    db.execute(
        runs.insert().values(
            id=run_id,
            app_id=app_id,
            user_id=request.user,
            session_id=session_id,
            idempotency_key=idempotency_key,
            request_hash=fingerprint,
            request=encoded,
            attempt=1,
            tried="",
            acted=False,
            cancelling=False,
            last_seq=0,
            size=0,
            created=now,
            **_assignment_columns(choice),
        )
    )
    model = choice.model or "auto"
    started = RunStarted(session_id=session_id, runtime=choice.runtime, model=model, workspace="")
    _append_events(db, find(db, run_id), [started, _routed_event(choice)])
    return find(db, run_id)


def _choose_runtime(
    db: sa.Connection, app_id: str, request: RunRequest, hosted: MachineOffers
) -> RuntimeChoice:
    session = None
    if request.session:
        owner = {"id": request.session, "app_id": app_id, "user_id": request.user}
        if not (
            session := db.execute(sessions.select().filter_by(**owner).with_for_update()).first()
        ):
            raise not_found("session")
        if session.active_run:
            raise ApiError(409, "session_busy", f"The session is busy with {session.active_run}.")
    route = matching.match_runtimes(
        db,
        app_id,
        request.user,
        request.requirements,
        hosted,
        session.machine_id if session else None,
    )
    try:
        return choose_runtime(route, session.runtime if session else None, handoff=request.handoff)
    except NoRuntime as error:
        raise ApiError(409, "no_runtime", error.headline, passed_over=error.passed_over) from None


def _assignment_columns(choice: RuntimeChoice) -> dict[str, Any]:
    return {
        "machine_id": choice.machine,
        "runtime": choice.runtime,
        "model": choice.model,
        "cost_class": choice.cost_class,
        "dispatched": False,
        "received": 0,
        "lease": 0,
    }


def _routed_event(choice: RuntimeChoice) -> Routed:
    return Routed(
        runtime=choice.runtime,
        model=choice.model or "auto",
        cost_class=choice.cost_class,
        profile="hosted" if choice.machine == HOSTED else "machine",
        machine=choice.machine,
    )


def _append_events(
    db: sa.Connection, run: RunRow, new: Sequence[Event | dict[str, Any]], **changes: Any
) -> None:
    rows = []
    for seq, event in enumerate(new, run.last_seq + 1):
        fields = event if isinstance(event, dict) else msgspec.to_builtins(event)
        # The hub's own events, and those of an older worker, come without a time.
        stamps = {"run_id": run.id, "seq": seq, "time": fields.get("time") or event_time()}
        data = msgspec.json.encode(fields | stamps)
        rows.append({"run_id": run.id, "seq": seq, "data": data})
    if rows:
        db.execute(_INSERT_EVENTS, rows)
    size = run.size + sum(len(row["data"]) for row in rows)
    db.execute(
        _UPDATE_RUN, {"run": run.id, "last_seq": run.last_seq + len(rows), "size": size, **changes}
    )


def store_events(
    db: sa.Connection, machine_id: str, batch: EventBatch, hosted: MachineOffers
) -> tuple[EventsAck, RunRow | None]:
    """Store the events in a batch that are new, and end the run if they say so.

    Returns the acknowledgement and the run's row, which is None if the attempt is stale.
    """
    run = db.execute(_FIND_AND_LOCK, {"run": batch.run}).first()
    if not run or (run.machine_id, run.attempt, run.finished) != (machine_id, batch.attempt, None):
        return EventsAck(batch.run, batch.attempt, 0, over=True), None
    try:
        if batch.first > run.received:
            raise ValueError("some are missing")
        new_events = [
            msgspec.json.decode(raw, type=dict[str, Any])
            for raw in batch.events[run.received - batch.first :]
        ]
        parsed = [msgspec.convert(event, _EventFields) for event in new_events]
        if run.size > MAX_RUN_BYTES:
            raise ValueError(f"they are over {MAX_RUN_BYTES >> 20} MiB")
        if any("\0" in item.call_id + item.runtime + item.model for item in parsed):
            raise ValueError("one holds a NUL character")
    except (ValueError, RecursionError) as error:
        abort(db, run, "failed", "bad_events", f"The machine's events cannot be stored: {error}.")
        return EventsAck(run.id, run.attempt, 0, over=True), find(db, run.id)

    changes: dict[str, Any] = {"received": run.received + len(new_events)}
    kept: list[dict[str, Any]] = []
    result = None
    for event, item in zip(new_events, parsed, strict=True):
        if item.type == "run_finished":
            result = item.result or Result(status="failed")
            break
        if item.type == "run_started" or (
            item.type == "routed" and item.runtime == changes.get("runtime", run.runtime)
        ):
            continue  # the hub stored its own copy of each when it assigned the run
        if item.type in _DELTA_EVENTS and kept and kept[-1]["type"] == item.type:
            # The busier the hub, the longer the batches, and the fewer rows they need.
            kept[-1]["text"] = f"{kept[-1].get('text', '')}{event.get('text', '')}"
            continue
        kept.append(event)
        changes |= _apply_event(
            db, run, item, run.last_seq + len(kept), changes.get("cost_class", run.cost_class)
        )
    _append_events(db, run, kept, **changes)
    if result:
        finish_or_fail_over(db, find(db, run.id), result, hosted)
    ack = EventsAck(run.id, run.attempt, changes["received"], over=result is not None)
    return ack, find(db, run.id) if result else run


def _apply_event(
    db: sa.Connection, run: RunRow, event: _EventFields, seq: int, cost_class: str
) -> dict[str, Any]:
    """Record an event's waits and spending, and return its changes to the run's row."""
    if kind := _WAIT_START_EVENTS.get(event.type):
        db.execute(waits.insert().values(run_id=run.id, seq=seq, kind=kind, call_id=event.call_id))
    elif kind := _WAIT_END_EVENTS.get(event.type):
        db.execute(waits.delete().filter_by(run_id=run.id, kind=kind, call_id=event.call_id))
    elif event.type == "usage":
        billing.record_request(db, run.app_id, cost_class, max(0, min(event.cost or 0, 1e6)))
    elif event.type == "routed" and (event.cost_class == "hosted") == (run.machine_id == HOSTED):
        return {"runtime": event.runtime, "model": event.model, "cost_class": event.cost_class}
    return {"acted": True} if event.type in _ACTION_EVENTS else {}


def finish_or_fail_over(
    db: sa.Connection, run: RunRow, result: Result, hosted: MachineOffers
) -> None:
    """End a run, or move it to the next runtime if it failed before doing anything."""
    failed = result.status == "failed" and not run.cancelling
    request = load_request(db, run) if failed else None
    error = result.error or RunError("unknown", "It failed.")
    # Only the machine has a session's history and files, so a hand-off is its worker's job.
    if request and may_fail_over(
        error.code, has_acted=run.acted, new_session=not request.session, handoff=False
    ):
        tried = f"{run.tried} {runtime_key(run.machine_id, run.runtime)}"
        route = matching.match_runtimes(db, run.app_id, run.user_id, request.requirements, hosted)
        if choice := next(iter(untried_choices(route, tried.split())), None):
            moved = {"attempt": run.attempt + 1, "tried": tried, **_assignment_columns(choice)}
            notice = failover_notice(choice, run.runtime, error.message)
            _append_events(db, run, [notice, _routed_event(choice)], **moved)
            return
    _finish(db, run, result)


def error_result(run: RunRow, code: str, message: str, status: RunStatus = "failed") -> Result:
    """Build the result of a run that the hub itself ends with an error."""
    error = RunError(code, message)
    return Result(status=status, error=error, runtime=run.runtime, model=run.model or "auto")


def abort(db: sa.Connection, run: RunRow, status: RunStatus, code: str, message: str) -> None:
    """End a run in the database, without its machine's help and without failing over."""
    _finish(db, run, error_result(run, code, message, status))


def _as_unverified(result: Result) -> Result:
    """The result of a run that had a check, and for which no verdict was reported.

    It cannot count as completed. A worker that was downgraded after the match would report that.
    """
    if result.status != "completed":
        return replace(result, verified=False)
    error = RunError(CHECK_FAILED, "The machine did not run the check. Update Soba on it.")
    return replace(result, status="failed", error=error, verified=False)


def _finish(db: sa.Connection, run: RunRow, result: Result) -> None:
    if result.verified is None and (request := load_request(db, run)) and request.check:
        result = _as_unverified(result)
    result, now = replace(result, session_id=run.session_id), time.time()
    columns = {"status": result.status, "result": msgspec.json.encode(result), "finished": now}
    _append_events(db, run, [RunFinished(result=result)], **columns)
    db.execute(waits.delete().filter_by(run_id=run.id))
    location = {"machine_id": run.machine_id, "runtime": run.runtime}
    db.execute(
        sessions.update().filter_by(id=run.session_id).values(active_run=None, used=now, **location)
    )
