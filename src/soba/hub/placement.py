"""Creates runs, and assigns each to a runtime, at first and whenever it must move."""

import contextlib
import time
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.errors import NoRuntime
from soba.core.events import Routed, RunStarted
from soba.core.hub_protocol import RunRequest
from soba.core.offers import METERED, MachineOffers, RuntimeChoice
from soba.core.results import Result, RunError
from soba.hub import accounts, run_queue, session_matching
from soba.hub.database import advisory_lock
from soba.hub.errors import ApiError, not_found
from soba.hub.event_log import append_events
from soba.hub.machines import HOSTED
from soba.hub.no_match_causes import cause_of_no_match
from soba.hub.run_endings import finish
from soba.hub.runs import SELECT_RUNS, RunRow, find, load_request, make_title
from soba.hub.tables import runs, sessions
from soba.hub.user_offers import read_user_offers
from soba.routing.failover import (
    failover_notice,
    may_fail_over,
    runtime_key,
)
from soba.system import tracing


def create(
    db: sa.Connection,
    app_id: str,
    request: RunRequest,
    idempotency_key: str | None,
    hosted: MachineOffers,
    traceparent: str | None = None,
) -> RunRow:
    """Choose a runtime and store a new run, or return the run that has this idempotency key."""
    fingerprint = accounts.sha256_hex(msgspec.json.encode(request).decode())
    if idempotency_key:
        advisory_lock(db, f"{app_id} {idempotency_key}")
        earlier = db.execute(
            SELECT_RUNS.filter_by(app_id=app_id, idempotency_key=idempotency_key)
        ).first()
        if earlier and earlier.erased:
            raise ApiError(410, "expired", "The run with this Idempotency-Key has been deleted.")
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
        choice = session_matching.choices_for(
            db, app_id, request, hosted, include_offline=bool(request.wait_seconds)
        )[0]
    except NoRuntime as error:
        raise _refusal(db, app_id, request, hosted, error) from None
    if choice.machine != HOSTED:
        run_queue.require_room(db, app_id, request.user)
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
            request=msgspec.json.encode(replace(request, metadata=None)),
            metadata=msgspec.json.encode(request.metadata) if request.metadata else None,
            title=make_title(request.prompt),
            attempt=1,
            tried="",
            acted=False,
            cancelling=False,
            last_seq=0,
            size=0,
            created=now,
            traceparent=tracing.valid_traceparent(traceparent),
            priority=request.priority,
            wait_seconds=request.wait_seconds,
            **_assignment_columns(choice),
        )
    )
    model = choice.model or "auto"
    started = RunStarted(session_id=session_id, runtime=choice.runtime, model=model, workspace="")
    append_events(db, find(db, run_id), [started, _routed_event(choice)])
    return find(db, run_id)


def _refusal(
    db: sa.Connection, app_id: str, request: RunRequest, hosted: MachineOffers, error: NoRuntime
) -> ApiError:
    offers, matches_offline = read_user_offers(db, app_id, request.user, hosted), False
    if not all(machine.online for machine in offers.machines):
        with contextlib.suppress(NoRuntime):
            session_matching.choices_for(db, app_id, request, hosted, include_offline=True)
            matches_offline = True
    ending = cause_of_no_match(
        offers, request.accept, request.requirements.runtimes, matches_offline=matches_offline
    )
    return ApiError(409, "no_runtime", error.headline, ending=ending, passed_over=error.passed_over)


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
        "queued": time.time(),
        "admitted": None,
        "check_after": 0,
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
    error = result.error or RunError("unknown", "It failed.")
    # A budget with too little left is this runtime's failure, which the next one need not share.
    failed = result.status == "failed" or (result.status, error.code) == ("limit", "budget")
    request = load_request(db, run) if failed and not run.cancelling else None
    # The worker hands off a run that has acted, as only it knows what the run has done.
    if (
        request
        and not run.acted
        and may_fail_over(
            error.code, has_acted=False, new_session=not request.session, handoff=request.handoff
        )
    ):
        tried = f"{run.tried} {runtime_key(run.machine_id, run.runtime)}"
        # A run whose machine was revoked while it was queued may wait for another.
        may_wait = bool(run.wait_seconds) and not run.dispatched
        for choice in _untried_choices(db, run, tried, hosted, include_offline=may_wait):
            if error.code != "busy" or choice.cost_class not in METERED:
                _move(db, run, choice, error.message, tried)
                return
    finish(db, run, result)


def move_to_online_match(
    db: sa.Connection, run: RunRow, reason: str, hosted: MachineOffers
) -> bool:
    """Move a queued run to the best match that is elsewhere and online, if there is one."""
    for choice in _untried_choices(db, run, run.tried, hosted):
        if choice.machine != run.machine_id:
            _move(db, run, choice, reason, run.tried)
            return True
    return False


def move_to_better_match(
    db: sa.Connection, run: RunRow, reason: str, hosted: MachineOffers
) -> bool:
    """Move a run that waits for an offline machine, if an online one now matches as well."""
    best = _untried_choices(db, run, run.tried, hosted, include_offline=True)[:1]
    if not best or best[0].machine in (run.machine_id, HOSTED):
        return False
    if best[0] not in _untried_choices(db, run, run.tried, hosted):
        return False
    _move(db, run, best[0], reason, run.tried)
    return True


def _untried_choices(
    db: sa.Connection,
    run: RunRow,
    tried: str,
    hosted: MachineOffers,
    *,
    include_offline: bool = False,
) -> list[RuntimeChoice]:
    request = load_request(db, run)
    assert request, "only a run that has ended loses its content"
    try:
        choices = session_matching.choices_for(
            db, run.app_id, request, hosted, include_offline=include_offline
        )
    except NoRuntime:
        return []
    return [one for one in choices if runtime_key(one.machine, one.runtime) not in tried.split()]


def _move(db: sa.Connection, run: RunRow, choice: RuntimeChoice, reason: str, tried: str) -> None:
    moved = {"attempt": run.attempt + 1, "tried": tried, **_assignment_columns(choice)}
    notice = failover_notice(choice, f"{run.runtime} failed: {reason}")
    append_events(db, run, [notice, _routed_event(choice)], **moved)
