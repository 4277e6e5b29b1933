"""Reserves a run's next sequence numbers for previews, and stores those previews in bulk.

A preview is shown before it is stored, so its `seq` must never go to another event. The run's row
therefore holds the highest number that may have been shown (`reserved_seq`), and its holder's token
(`reserved_by`). A holder that stops stores what it showed and releases the rest. If it dies
instead, the worker sends the same previews to another replica, which numbers them alike.
Only an event of the hub's own has to skip the reserved numbers.
"""

import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from soba.hub.event_log import NumberedEvent, insert_events
from soba.hub.tables import machines, runs

RESERVED_EVENTS = 1000

Outcome = Literal["stored", "locked", "ending", "lost"]
"""What became of a holder's previews.

`locked`: another transaction has the run, so try again. `ending`: they are stored, but the run is
being cancelled or its machine counts as offline, so the holder must stop. `lost`: the run has ended
or moved, or the connection was replaced.
"""


class Reservation(NamedTuple):
    """A new reservation's token, and how far the run's stored log had come when it was made."""

    token: str
    received: int
    last_seq: int
    size: int


class UnstoredPreviews(NamedTuple):
    """The previews that a reservation's holder has shown and not stored. There may be none."""

    run_id: str
    token: str
    connection: str
    """The id of the worker's connection. It is empty for a hosted run."""
    events: Sequence[NumberedEvent]
    release: bool
    """Whether the holder will show no more."""


_RUN = runs.c.id == sa.bindparam("run")
_UPDATE_RUN = runs.update().where(_RUN)
_RELEASE = _UPDATE_RUN.where(runs.c.reserved_by == sa.bindparam("token")).values(
    reserved_seq=None, reserved_by=None
)
_RESERVE = (
    _UPDATE_RUN.where(
        runs.c.attempt == sa.bindparam("number"),
        runs.c.finished.is_(None),
        ~runs.c.cancelling,  # so that every answer to its worker comes from the database
        runs.c.received > 0,  # the first event is stored, as that makes the run's state `running`
        runs.c.reserved_by.is_(None) | (runs.c.reserved_by == sa.bindparam("token")),
    )
    .values(reserved_seq=runs.c.last_seq + RESERVED_EVENTS, reserved_by=sa.bindparam("token"))
    .returning(runs.c.reserved_by, runs.c.received, runs.c.last_seq, runs.c.size)
)
_RUNS = runs.c.id.in_(sa.bindparam("runs", expanding=True))
_LOCK = sa.select(runs.c.id).where(_RUNS).with_for_update()
_LOCK_UNLESS_LOCKED = sa.select(runs.c.id).where(_RUNS).with_for_update(skip_locked=True)
_PROGRESS = (
    sa.select(
        *(runs.c.id, runs.c.reserved_by, runs.c.received, runs.c.last_seq, runs.c.size),
        *(runs.c.cancelling, machines.c.connection, machines.c.online_until),
    )
    .outerjoin(machines, machines.c.id == runs.c.machine_id)
    .where(_RUNS, runs.c.finished.is_(None))
)


def reserve(db: sa.Connection, run_id: str, attempt: int, token: str) -> Reservation | None:
    """Reserve an attempt's next numbers, unless it is ending or they are reserved already."""
    row = db.execute(_RESERVE, {"run": run_id, "number": attempt, "token": token}).first()
    return Reservation(*row) if row else None


def store_and_release(db: sa.Connection, previews: UnstoredPreviews) -> None:
    """Store one holder's previews, waiting for the run's row, and end the reservation."""
    if previews.events:
        store_previews(db, [previews._replace(release=True)], wait=True)
    else:
        db.execute(_RELEASE, {"run": previews.run_id, "token": previews.token})


def store_previews(
    db: sa.Connection, holders: Sequence[UnstoredPreviews], wait: bool = False
) -> list[Outcome]:
    """Store many runs' previews, and extend or release each reservation. It is safe to repeat.

    Unless `wait` is set, a locked run is skipped, so that it neither delays the others nor
    deadlocks with them.
    """
    to_write = [holder.run_id for holder in holders if holder.events or holder.release]
    lock = _LOCK if wait else _LOCK_UNLESS_LOCKED
    locked = set(db.scalars(lock, {"runs": to_write})) if to_write else set()
    # Read after locking. A newer connection either shows here, or has yet to lock the run to tell
    # its worker how many events are stored.
    rows = db.execute(_PROGRESS, {"runs": [holder.run_id for holder in holders]})
    found = {run.id: run for run in rows}
    outcomes: list[Outcome] = []
    new: list[NumberedEvent] = []
    updates = []
    for holder in holders:
        run = found.get(holder.run_id)
        if not run or run.reserved_by != holder.token or _is_replaced(holder, run):
            outcomes.append("lost")
            continue
        if holder.events or holder.release:
            if run.id not in locked:
                outcomes.append("locked")
                continue
            unstored = [event for event in holder.events if event.fields["seq"] > run.last_seq]
            new += unstored
            updates.append(_progress_after(run, holder, unstored))
        offline = holder.connection and (
            run.connection != holder.connection or run.online_until < time.time()
        )
        outcomes.append("ending" if offline or run.cancelling else "stored")
    insert_events(db, new)
    if updates:
        db.execute(_UPDATE_RUN, updates)
    return outcomes


def _is_replaced(holder: UnstoredPreviews, run: sa.Row[*tuple[Any, ...]]) -> bool:
    """Whether a newer connection has the run, so that this one's previews must not be stored."""
    return bool(holder.events) and run.connection not in (None, holder.connection)


def _progress_after(
    run: sa.Row[*tuple[Any, ...]], holder: UnstoredPreviews, new: list[NumberedEvent]
) -> dict[str, Any]:
    last_seq = run.last_seq + len(new)
    return {
        "run": run.id,
        "received": run.received + len(new),
        "last_seq": last_seq,
        "size": run.size + sum(len(event.data) for event in new),
        "reserved_seq": None if holder.release else last_seq + RESERVED_EVENTS,
        "reserved_by": None if holder.release else holder.token,
    }


def machine_has_reservation(db: sa.Connection, machine_id: str) -> bool:
    """Return whether any run on a machine may have previews that are shown and not stored."""
    reserved = sa.select(runs.c.id).filter_by(machine_id=machine_id, finished=None)
    return db.scalar(reserved.where(runs.c.reserved_by.is_not(None)).limit(1)) is not None
