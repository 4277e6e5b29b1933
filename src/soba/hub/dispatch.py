"""What is done to a run from outside: sending it to its machine, answering it, ending it."""

import time
from collections.abc import Collection
from typing import Literal

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import CallReply, CancelRun, HubMessage, RunRequest, StartRun
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.hub import runs as lives
from soba.hub.database import take_turn
from soba.hub.errors import ApiError
from soba.hub.machines import HOSTED
from soba.hub.runs import Run
from soba.hub.state import HubOptions
from soba.hub.tables import events, machines, runs, sessions, tickets, waits

_AT_ONCE = 200
_RENEWAL_SECONDS = 5
"""By when a live replica has renewed its leases, once the database is back."""

Sent = frozenset[tuple[str, str, int]]
"""What one connection has been told: a kind of message, a run, and an attempt or an event."""

_REPLIES = sa.select(waits.c.seq, waits.c.reply).where(waits.c.reply.is_not(None))
_ANSWERED = _REPLIES.where(waits.c.run_id == runs.c.id).exists()
_OPEN = (
    sa.select(runs.c.id, runs.c.attempt, runs.c.cancelling, _ANSWERED)
    .where(runs.c.machine_id == sa.bindparam("machine"), runs.c.finished.is_(None))
    .order_by(runs.c.created)
)


def orders(
    db: sa.Connection, machine_id: str, sent: Sent, only: Collection[str] | None = None
) -> tuple[list[HubMessage], Sent]:
    """What a machine has yet to hear on this connection, and what it will then have heard."""
    found: list[HubMessage] = []
    wanted: set[tuple[str, str, int]] = set()
    for run_id, attempt, cancelling, answered in db.execute(_OPEN, {"machine": machine_id}).all():
        if only is not None and run_id not in only:
            continue
        wanted.add(start := ("start", run_id, attempt))
        if start not in sent and (order := _dispatch(db, machine_id, run_id, attempt)):
            found.append(order)
        if cancelling:
            wanted.add(cancel := ("cancel", run_id, attempt))
            found += [CancelRun(run_id)] * (cancel not in sent)
        for seq, reply in db.execute(_REPLIES.filter_by(run_id=run_id)) if answered else ():
            wanted.add(key := ("reply", run_id, seq))
            if key not in sent:
                found.append(msgspec.json.decode(reply, type=CallReply))
    # A run that the hub has ended by itself must not go on out there.
    found += [
        CancelRun(run)
        for kind, run, _ in sent - wanted
        if kind == "start" and not any(run == w[1] for w in wanted)
    ]
    return found, frozenset(wanted)


def awaited(db: sa.Connection) -> list[str]:
    """The machines that have yet to act on a new run, a cancellation or a reply."""
    news = ~runs.c.dispatched | runs.c.cancelling | _ANSWERED
    query = sa.select(runs.c.machine_id).where(runs.c.finished.is_(None), news)
    return list(db.scalars(query.distinct()))


def _dispatch(db: sa.Connection, machine_id: str, run_id: str, attempt: int) -> StartRun | None:
    """Marked before it is sent: from here on the run may have done something."""
    change = runs.update().filter_by(
        id=run_id, machine_id=machine_id, attempt=attempt, finished=None
    )
    if not (run := db.execute(change.values(dispatched=True).returning(runs)).first()):
        return None
    request = msgspec.json.decode(run.request, type=RunRequest)
    choice = RuntimeChoice(run.runtime, run.model, run.cost_class)
    return StartRun(run.id, attempt, run.received, run.session_id, request, choice)


def reply(
    db: sa.Connection,
    run: Run,
    kind: Literal["tool", "question"],
    which: str | int,
    ok: bool,
    text: str,
) -> None:
    """Answer the call with that id, or the question with that `seq`. The first answer counts."""
    place = {"seq": which} if isinstance(which, int) else {"call_id": which}
    if not (
        wait := db.execute(waits.select().filter_by(run_id=run.id, kind=kind, **place)).first()
    ):
        raise ApiError(409, "not_waiting", "The run is not waiting for that.")
    answer = msgspec.json.encode(CallReply(run.id, wait.call_id, kind, ok, text))
    db.execute(
        waits.update().filter_by(run_id=run.id, seq=wait.seq, reply=None).values(reply=answer)
    )


def cancel(db: sa.Connection, run_id: str, app_id: str | None, user: str | None = None) -> Run:
    run = lives.find(db, run_id, app_id, user, hold=True)
    if run.finished is None:
        until = db.scalar(sa.select(machines.c.online_until).where(machines.c.id == run.machine_id))
        if run.dispatched and (run.machine_id == HOSTED or (until or 0) > time.time()):
            db.execute(runs.update().filter_by(id=run.id).values(cancelling=True))
        else:
            lives.end(db, run, "cancelled", "cancelled", "The run was cancelled.")
    return lives.find(db, run_id)


def revoke(db: sa.Connection, machine_id: str, hosted: MachineOffers) -> list[Run]:
    """Forget a machine. Returns the runs that it had."""
    db.execute(machines.delete().where(machines.c.id == machine_id))
    held = lives.ROWS.filter_by(machine_id=machine_id, finished=None).with_for_update()
    return [_lose(db, run, "The machine was revoked.", hosted) for run in db.execute(held).all()]


def sweep(
    db: sa.Connection, policy: HubOptions, well_for: float, hosted: MachineOffers
) -> list[Run]:
    """End, or move, each run whose machine or replica has been gone for too long.

    Neither is blamed for a time in which it could not have been heard, before `well_for`.
    """
    now = time.time()
    since = now - policy.grace if well_for > policy.grace else -1
    present = sa.exists().where(machines.c.id == runs.c.machine_id, machines.c.online_until > since)
    lapsed = runs.c.dispatched & (runs.c.lease < (now if well_for > _RENEWAL_SECONDS else 0))
    lost = sa.case((runs.c.machine_id == HOSTED, lapsed), else_=~present)
    query = (
        lives.ROWS.where(runs.c.finished.is_(None), lost)
        .limit(_AT_ONCE)
        .with_for_update(skip_locked=True)
    )
    return [
        _lose(db, run, "The machine went away, and did not come back.", hosted)
        for run in db.execute(query).all()
    ]


def _lose(db: sa.Connection, run: Run, why: str, hosted: MachineOffers) -> Run:
    if run.machine_id == HOSTED:  # all that such a run does passes through its stored events
        lives.conclude(
            db, run, lives.failed(run, "hub_lost", "The hub that ran it stopped."), hosted
        )
    elif run.dispatched:  # it may have done things that were never heard of
        lives.end(db, run, "failed", "machine_lost", why)
    else:
        lives.conclude(db, run, lives.failed(run, "machine_lost", why), hosted)
    return lives.find(db, run.id)


def forget(db: sa.Connection, retention: float) -> int:
    """Delete the content of old runs. How and when each ended stays. Returns how many."""
    now = time.time()
    old = sa.select(runs.c.id).where(runs.c.finished < now - retention, runs.c.request.is_not(None))
    take_turn(db, "forget")
    ids = db.scalars(old.limit(_AT_ONCE)).all()
    db.execute(events.delete().where(events.c.run_id.in_(ids)))
    db.execute(runs.update().where(runs.c.id.in_(ids)).values(request=None, result=None))
    db.execute(
        sessions.delete().where(sessions.c.used < now - retention, sessions.c.active_run.is_(None))
    )
    db.execute(tickets.delete().where(tickets.c.expires < now))
    return len(ids)
