"""Controls runs in progress: sends them to machines, answers, cancels and recovers them."""

import time
from collections.abc import Collection
from typing import Literal

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import CancelRun, HubMessage, RunRequest, StartRun, ToolOrApprovalReply
from soba.core.offers import MachineOffers, RuntimeChoice
from soba.engine.remote.tool_images import parse_tool_images, text_to_send
from soba.hub import placement, run_endings, session_handoff
from soba.hub import runs as run_store
from soba.hub.errors import ApiError
from soba.hub.machines import HOSTED
from soba.hub.runs import RunRow
from soba.hub.state import HubOptions
from soba.hub.tables import machines, runs, waits

_BATCH_SIZE = 200
_RENEWAL_SECONDS = 5
"""How long a live replica needs to renew its leases after the database comes back."""

SentMessages = frozenset[tuple[str, str, int]]
"""The messages sent on one connection, each as (kind, run id, attempt number or event `seq`)."""

_REPLIES = sa.select(waits.c.seq, waits.c.reply).where(waits.c.reply.is_not(None))
_HAS_REPLY = _REPLIES.where(waits.c.run_id == runs.c.id).exists()
_UNFINISHED_RUNS = (
    sa.select(runs.c.id, runs.c.attempt, runs.c.cancelling, _HAS_REPLY)
    .where(runs.c.machine_id == sa.bindparam("machine"), runs.c.finished.is_(None))
    .where(runs.c.dispatched | (runs.c.machine_id == HOSTED))
    .order_by(runs.c.created)
)


def pending_messages(
    db: sa.Connection, machine_id: str, sent: SentMessages, only_runs: Collection[str] | None = None
) -> tuple[list[HubMessage], SentMessages]:
    """Return the messages not yet sent on a machine's connection, and the new `sent`.

    A machine's queued runs are left out, until `run_queue.take` has chosen them.
    """
    messages: list[HubMessage] = []
    wanted: set[tuple[str, str, int]] = set()
    for run_id, attempt, cancelling, has_reply in db.execute(
        _UNFINISHED_RUNS, {"machine": machine_id}
    ).all():
        if only_runs is not None and run_id not in only_runs:
            continue
        wanted.add(start := ("start", run_id, attempt))
        if start not in sent and (message := _mark_dispatched(db, machine_id, run_id, attempt)):
            messages.append(message)
        if cancelling:
            wanted.add(cancel := ("cancel", run_id, attempt))
            if cancel not in sent:
                messages.append(CancelRun(run_id))
        for seq, reply in db.execute(_REPLIES.filter_by(run_id=run_id)) if has_reply else ():
            wanted.add(key := ("reply", run_id, seq))
            if key not in sent:
                messages.append(msgspec.json.decode(reply, type=ToolOrApprovalReply))
    # A run that the hub has ended by itself must also stop on the machine.
    messages += [
        CancelRun(run)
        for kind, run, _ in sent - wanted
        if kind == "start" and not any(run == w[1] for w in wanted)
    ]
    return messages, frozenset(wanted)


def machines_with_pending_messages(db: sa.Connection) -> list[str]:
    """List the machines that have yet to act on a new run, a cancellation or a reply."""
    pending = (~runs.c.dispatched & runs.c.admitted.is_(None)) | runs.c.cancelling | _HAS_REPLY
    query = sa.select(runs.c.machine_id).where(runs.c.finished.is_(None), pending)
    return list(db.scalars(query.distinct()))


def _mark_dispatched(
    db: sa.Connection, machine_id: str, run_id: str, attempt: int
) -> StartRun | None:
    """Mark a run as dispatched and return its start message, or None if the attempt is stale.

    The mark is stored before the message is sent, because from then on the run may have had
    effects.
    """
    change = runs.update().filter_by(
        id=run_id, machine_id=machine_id, attempt=attempt, finished=None
    )
    if not (run := db.execute(change.values(dispatched=True).returning(runs)).first()):
        return None
    request = msgspec.json.decode(run.request, type=RunRequest)
    choice = RuntimeChoice(run.runtime, run.model, run.cost_class)
    start = StartRun(
        run.id, attempt, run.received, run.session_id, request, choice, traceparent=run.traceparent
    )
    return session_handoff.with_missed_runs(db, start)


def store_reply(
    db: sa.Connection,
    run: RunRow,
    kind: Literal["tool", "question"],
    call_id_or_seq: str | int,
    ok: bool,
    text: str,
    images: tuple[bytes, ...] = (),
) -> bool:
    """Store the answer to a tool call (by id) or a question (by `seq`).

    Only the first one counts. Returns whether this is it.
    """
    selector = (
        {"seq": call_id_or_seq} if isinstance(call_id_or_seq, int) else {"call_id": call_id_or_seq}
    )
    if not (
        wait := db.execute(waits.select().filter_by(run_id=run.id, kind=kind, **selector)).first()
    ):
        raise ApiError(409, "not_waiting", "The run is not waiting for that.")
    try:
        parse_tool_images(images)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f"`images` is not valid: {error}.") from error
    text = text_to_send(text, images)
    answer = msgspec.json.encode(ToolOrApprovalReply(run.id, wait.call_id, kind, ok, text, images))
    unanswered = waits.update().filter_by(run_id=run.id, seq=wait.seq, reply=None)
    return db.execute(unanswered.values(reply=answer)).rowcount > 0


def cancel_run(
    db: sa.Connection, run_id: str, app_id: str | None, user: str | None = None
) -> RunRow:
    """Ask a run's machine to cancel it, and return the updated row.

    The run ends at once if it has not been dispatched or its machine is offline.
    """
    run = run_store.find(db, run_id, app_id, user, lock=True)
    if run.finished is None:
        until = db.scalar(sa.select(machines.c.online_until).where(machines.c.id == run.machine_id))
        if run.dispatched and (run.machine_id == HOSTED or (until or 0) > time.time()):
            db.execute(runs.update().filter_by(id=run.id).values(cancelling=True))
        else:
            run_endings.abort(db, run, "cancelled", "cancelled", "The run was cancelled.")
    return run_store.find(db, run_id)


def remove_machine(db: sa.Connection, machine_id: str, hosted: MachineOffers) -> list[RunRow]:
    """Delete a machine, end or move its unfinished runs, and return those runs."""
    db.execute(machines.delete().where(machines.c.id == machine_id))
    unfinished = run_store.SELECT_RUNS.filter_by(
        machine_id=machine_id, finished=None
    ).with_for_update()
    return [
        _handle_lost_run(db, run, "The machine was revoked.", hosted)
        for run in db.execute(unfinished).all()
    ]


def sweep_lost_runs(
    db: sa.Connection, options: HubOptions, healthy_seconds: float, hosted: MachineOffers
) -> list[RunRow]:
    """End or move, and return, each dispatched run whose machine or replica is gone too long.

    Leases cannot be renewed during an outage, so nothing counts as lost until the database has been
    healthy for long enough.
    """
    now = time.time()
    since = now - options.grace_seconds if healthy_seconds > options.grace_seconds else -1
    present = sa.exists().where(machines.c.id == runs.c.machine_id, machines.c.online_until > since)
    lapsed = runs.c.lease < (now if healthy_seconds > _RENEWAL_SECONDS else 0)
    online = sa.exists().where(machines.c.id == runs.c.machine_id, machines.c.online_until > now)
    # Nobody should wait out the grace period for the end of a run that they have cancelled.
    absent = ~present | (runs.c.cancelling & ~online)
    lost = runs.c.dispatched & sa.case((runs.c.machine_id == HOSTED, lapsed), else_=absent)
    query = (
        run_store.SELECT_RUNS.where(runs.c.finished.is_(None), lost)
        .limit(_BATCH_SIZE)
        .with_for_update(skip_locked=True)
    )
    return [
        _handle_lost_run(db, run, "The machine went away, and did not come back.", hosted)
        for run in db.execute(query).all()
    ]


def _handle_lost_run(db: sa.Connection, run: RunRow, reason: str, hosted: MachineOffers) -> RunRow:
    if run.machine_id == HOSTED:  # its stored events record everything that it did
        placement.finish_or_fail_over(
            db,
            run,
            run_endings.error_result(run, "hub_lost", "The hub that ran it stopped."),
            hosted,
        )
    elif run.cancelling:
        run_endings.abort(db, run, "cancelled", "cancelled", "The run was cancelled.")
    elif run.dispatched:  # it may have had effects that were never reported
        run_endings.abort(db, run, "failed", "machine_lost", reason)
    else:
        placement.finish_or_fail_over(
            db, run, run_endings.error_result(run, "machine_lost", reason), hosted
        )
    return run_store.find(db, run.id)
