"""Moves or ends the queued runs that have waited too long for their machine, or for a slot."""

import time

import sqlalchemy as sa

from soba.core.offers import MachineOffers
from soba.hub import placement, run_endings
from soba.hub import runs as run_store
from soba.hub.machines import HOSTED
from soba.hub.runs import RunRow
from soba.hub.state import HubOptions
from soba.hub.tables import QUEUED, machines, runs
from soba.hub.websocket_ping import SILENCE_SECONDS

BATCH_SLOT_WAIT_FACTOR = 24
"""How many times longer than an interactive run a batch run may wait for a slot."""

_ADMITTED_SECONDS = 15
"""How long a run that was waiting for a slot stays with a machine that has gone away."""
_RECONNECT_SECONDS = 20
"""How long a worker can take to come back after the hub's own outage."""
_RECHECK_SECONDS = 5
_BATCH_SIZE = 100

_ONLINE_UNTIL = sa.func.coalesce(
    sa.select(machines.c.online_until).where(machines.c.id == runs.c.machine_id).scalar_subquery(),
    0,
)
_QUEUED_RUNS = (
    run_store.SELECT_RUNS.add_columns(_ONLINE_UNTIL.label("online_until"))
    .where(QUEUED, runs.c.machine_id != HOSTED)
    .order_by(runs.c.check_after, runs.c.created)
    .limit(_BATCH_SIZE)
    .with_for_update(of=runs, skip_locked=True)
)


def sweep(
    db: sa.Connection, options: HubOptions, healthy_seconds: float, hosted: MachineOffers
) -> list[RunRow]:
    """Deal with one batch of the queued runs that are due, and return those that changed."""
    now = time.time()
    is_offline = sa.literal(now) >= _ONLINE_UNTIL
    due = db.execute(_QUEUED_RUNS.where(is_offline, runs.c.check_after <= now)).all()
    changed = [run for run in due if _check_offline(db, run, options, healthy_seconds, hosted)]

    factor = sa.case((runs.c.priority == "batch", BATCH_SLOT_WAIT_FACTOR), else_=1)
    overdue = runs.c.admitted + factor * float(options.slot_wait_seconds) < now
    for run in db.execute(_QUEUED_RUNS.where(~is_offline, overdue)).all():
        # It is not moved: a machine that is merely busy must never lead to a bill.
        message = f"The machine had no free slot for {now - run.admitted:,.0f} s."
        run_endings.abort(db, run, "failed", "busy", message)
        changed.append(run)
    return [run_store.find(db, run.id) for run in changed]


def leave_sleeping_machine(
    db: sa.Connection, machine_id: str, hosted: MachineOffers
) -> list[RunRow]:
    """Move or end one batch of the runs that were matched to a machine after it fell asleep.

    They fare as if the hub had known that it was offline. Returns those runs.
    """
    matched = _QUEUED_RUNS.filter_by(machine_id=machine_id, admitted=None, wait_seconds=0)
    found = db.execute(matched).all()
    for run in found:
        if not placement.move_to_online_match(db, run, "Its machine does not answer.", hosted):
            message = "The machine does not answer, and no other runtime matches."
            run_endings.abort(db, run, "failed", "no_runtime", message)
    return [run_store.find(db, run.id) for run in found]


def machine_returned(db: sa.Connection, machine_id: str, away_seconds: float) -> None:
    """Update the queue for a machine that has come online.

    Its absence does not count as waiting for a slot, and it may serve runs that wait for another.
    """
    own = runs.update().where(QUEUED).filter_by(machine_id=machine_id)
    db.execute(own.values(admitted=runs.c.admitted + away_seconds, check_after=0))
    serves_user = sa.exists().where(
        machines.c.id == machine_id,
        machines.c.app_id == runs.c.app_id,
        machines.c.user_id.is_(None) | (machines.c.user_id == runs.c.user_id),
    )
    app_id = sa.select(machines.c.app_id).filter_by(id=machine_id).scalar_subquery()
    waiting = runs.update().where(QUEUED, runs.c.app_id == app_id, runs.c.check_after > 0)
    db.execute(waiting.where(serves_user).values(check_after=0))


def _check_offline(
    db: sa.Connection,
    run: RunRow,
    options: HubOptions,
    healthy_seconds: float,
    hosted: MachineOffers,
) -> bool:
    """Move or end a run whose machine is offline, or set its next check. Say if it changed."""
    now, reason = time.time(), "Its machine is offline."
    since = max(run.queued or run.created, run.online_until)
    # A connection that drops usually comes back at once, which is no reason to pay or to fail.
    patience = min(_ADMITTED_SECONDS if run.admitted else SILENCE_SECONDS, options.grace_seconds)
    move_at = since + (run.wait_seconds or patience)
    if run.wait_seconds and not run.admitted:
        fail_at = move_at
    else:
        move_at = max(move_at, since + patience)
        fail_at = max(move_at, since + options.grace_seconds)
    if since < (healthy_since := now - healthy_seconds):
        reconnected = healthy_since + min(_RECONNECT_SECONDS, options.grace_seconds)
        move_at, fail_at = max(move_at, reconnected), max(fail_at, reconnected)

    if now < move_at:
        if run.wait_seconds and placement.move_to_better_match(db, run, reason, hosted):
            return True
        check_after = move_at
    elif placement.move_to_online_match(db, run, reason, hosted):
        return True
    elif now >= fail_at:
        message = f"The machine stayed offline for {now - since:,.0f} s, and nothing else matches."
        run_endings.abort(db, run, "failed", "no_runtime", message)
        return True
    else:
        check_after = min(fail_at, now + _RECHECK_SECONDS)
    db.execute(runs.update().filter_by(id=run.id).values(check_after=check_after))
    return False
