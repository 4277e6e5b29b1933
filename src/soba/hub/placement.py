"""Creates runs, and assigns each to a runtime, at first and whenever it must move."""

import contextlib
import time
from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core.errors import NoRuntime
from soba.core.events import Routed, RunStarted
from soba.core.hub_protocol import RunRequest
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.core.results import Result, RunError
from soba.hub import accounts, session_matching
from soba.hub.database import advisory_lock
from soba.hub.errors import ApiError, not_found
from soba.hub.event_log import append_events
from soba.hub.machines import HOSTED
from soba.hub.run_endings import finish
from soba.hub.runs import SELECT_RUNS, RunRow, find, load_request
from soba.hub.tables import runs, sessions
from soba.routing.failover import (
    failover_notice,
    may_fail_over,
    runtime_key,
)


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
    if request.session:
        _lock_idle_session(db, app_id, request)
    try:
        choice = session_matching.choices_for(db, app_id, request, hosted)[0]
    except NoRuntime as error:
        raise ApiError(409, "no_runtime", error.headline, passed_over=error.passed_over) from None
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
    append_events(db, find(db, run_id), [started, _routed_event(choice)])
    return find(db, run_id)


def _lock_idle_session(db: sa.Connection, app_id: str, request: RunRequest) -> None:
    owner = {"id": request.session, "app_id": app_id, "user_id": request.user}
    query = sa.select(sessions.c.active_run).filter_by(**owner).with_for_update()
    if not (session := db.execute(query).first()):
        raise not_found("session")
    if session.active_run:
        raise ApiError(409, "session_busy", f"The session is busy with {session.active_run}.")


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


def finish_or_fail_over(
    db: sa.Connection, run: RunRow, result: Result, hosted: MachineOffers
) -> None:
    """End a run, or move it to the next runtime if it failed before doing anything."""
    failed = result.status == "failed" and not run.cancelling
    request = load_request(db, run) if failed else None
    error = result.error or RunError("unknown", "It failed.")
    # The hub would start the run again, so handing off one that has acted is its worker's job.
    if request and may_fail_over(
        error.code,
        has_acted=run.acted,
        new_session=not request.session,
        handoff=request.handoff and not run.acted,
    ):
        tried = f"{run.tried} {runtime_key(run.machine_id, run.runtime)}"
        choices = []
        with contextlib.suppress(NoRuntime):
            choices = session_matching.choices_for(db, run.app_id, request, hosted)
        untried = (c for c in choices if runtime_key(c.machine, c.runtime) not in tried.split())
        if choice := next(untried, None):
            moved = {"attempt": run.attempt + 1, "tried": tried, **_assignment_columns(choice)}
            notice = failover_notice(choice, run.runtime, error.message)
            append_events(db, run, [notice, _routed_event(choice)], **moved)
            return
    finish(db, run, result)
