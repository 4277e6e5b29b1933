"""The runs that wait for their machine: the queue's limits, and the order in which it is served.

A run is queued until it is marked as `dispatched`. Only then is it sent to its machine, so a queued
run is known not to have started.
"""

import time
from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import Literal

import sqlalchemy as sa
from msgspec import Struct

from soba.core.hub_protocol import Priority, RunsQueued
from soba.hub.database import advisory_lock
from soba.hub.errors import ApiError
from soba.hub.machines import HOSTED
from soba.hub.runs import RunRow
from soba.hub.tables import QUEUED, machines, runs, waits

MAX_QUEUED_PER_USER = 1000
MAX_QUEUED_PER_APP = 10_000
MAX_OPEN_ON_OLD_WORKER = 100
"""How many runs, and how many completions, the first release's worker holds before it refuses."""

WaitingFor = Literal["machine", "slot", "tool", "approval"]

_RETRY_SECONDS = 5
_ON_MACHINE = runs.c.machine_id == sa.bindparam("machine")
_RUNNING = runs.c.finished.is_(None) & runs.c.dispatched
_COUNT_QUEUED = sa.select(
    sa.func.count(), sa.func.count().filter(runs.c.user_id == sa.bindparam("user"))
).where(QUEUED, runs.c.app_id == sa.bindparam("app"))
_COUNT_BY_PRIORITY = (
    sa.select(runs.c.priority, sa.func.count()).where(QUEUED, _ON_MACHINE).group_by(runs.c.priority)
)
_NOT_ADMITTED = sa.select(runs.c.id).where(QUEUED, _ON_MACHINE, runs.c.admitted.is_(None))
_PLACE = sa.func.row_number().over(
    partition_by=(runs.c.priority, runs.c.user_id), order_by=runs.c.created
)
_PLACES = (
    sa.select(runs.c.id, runs.c.user_id, runs.c.priority, runs.c.created, _PLACE.label("place"))
    .where(QUEUED, _ON_MACHINE)
    .subquery()
)
_OLDEST_OF_EACH_USER = (
    sa.select(_PLACES).where(_PLACES.c.place <= sa.bindparam("count")).order_by(_PLACES.c.created)
)
_RUNNING_RUNS = sa.select(runs.c.user_id, runs.c.received).where(_RUNNING, _ON_MACHINE)


class QueueState(Struct, frozen=True):
    """The runs that are queued for one machine."""

    counts: RunsQueued = RunsQueued()
    not_admitted: tuple[str, ...] = ()
    """The ids of those that were queued since the machine last answered a ping."""


def require_room(db: sa.Connection, app_id: str, user: str) -> None:
    """Fail with 429 unless one more of this user's runs may be queued."""
    advisory_lock(db, f"queue {app_id} {user}")
    of_app, of_user = db.execute(_COUNT_QUEUED, {"app": app_id, "user": user}).one()
    if of_user >= MAX_QUEUED_PER_USER:
        message = f"A user may have {MAX_QUEUED_PER_USER:,} runs queued at most."
    elif of_app >= MAX_QUEUED_PER_APP:
        message = f"An app may have {MAX_QUEUED_PER_APP:,} runs queued at most."
    else:
        return
    raise ApiError(429, "queue_full", message, retry_after=_RETRY_SECONDS)


def read_state(db: sa.Connection, machine_id: str) -> QueueState:
    """Return what is queued for a machine."""
    where = {"machine": machine_id}
    if not (counts := dict(db.execute(_COUNT_BY_PRIORITY, where).tuples().all())):
        return QueueState()
    queued = RunsQueued(counts.get("interactive", 0), counts.get("batch", 0))
    return QueueState(queued, tuple(db.scalars(_NOT_ADMITTED, where)))


def admit(db: sa.Connection, machine_id: str, run_ids: Collection[str]) -> None:
    """Record that a machine was awake after these runs were queued. They now wait for a slot."""
    change = runs.update().where(QUEUED, runs.c.id.in_(run_ids))
    db.execute(change.filter_by(machine_id=machine_id, admitted=None).values(admitted=time.time()))


def take(
    db: sa.Connection,
    machine_id: str,
    count: int,
    lowest: Priority,
    last_served: Mapping[str, float],
) -> list[str]:
    """Mark up to `count` of a machine's queued runs as dispatched, and return their users.

    Interactive runs go first. Within a priority, the next run is the oldest of the user who has the
    fewest running, or else of the one who was served longest ago according to `last_served`.
    """
    where = {"machine": machine_id, "count": count}
    running = Counter(db.scalars(_RUNNING_RUNS, where))
    queues: dict[tuple[str, str], deque[str]] = {}
    for run in db.execute(_OLDEST_OF_EACH_USER, where):
        if run.priority in ("interactive", lowest):
            queues.setdefault((run.priority, run.user_id), deque()).append(run.id)

    def rank(queue: tuple[str, str]) -> tuple[bool, int, float]:
        priority, user = queue
        return priority == "batch", running[user], last_served.get(user, 0)

    chosen: list[str] = []
    while queues and len(chosen) < count:
        _, user = first = min(queues, key=rank)
        chosen.append(queues[first].popleft())
        running[user] += 1
        if not queues[first]:
            del queues[first]
    # The conditions are repeated, as a run may have been moved or cancelled since it was read.
    change = runs.update().where(QUEUED, runs.c.id.in_(chosen)).filter_by(machine_id=machine_id)
    return list(db.scalars(change.values(dispatched=True).returning(runs.c.user_id)))


def old_worker_has_room(db: sa.Connection, machine_id: str) -> bool:
    """Whether a worker that does not ask for runs may be sent another.

    It reports no free slots, so it gets a run only when it has begun all the others.
    """
    running = db.execute(_RUNNING_RUNS, {"machine": machine_id}).all()
    return len(running) < MAX_OPEN_ON_OLD_WORKER and all(run.received for run in running)


def waiting_for(db: sa.Connection, run: RunRow) -> WaitingFor | None:
    """Return what keeps a run from making progress, if anything does."""
    if run.finished is not None:
        return None
    unanswered = sa.select(waits.c.kind).filter_by(run_id=run.id, reply=None).order_by(waits.c.seq)
    if kind := db.scalar(unanswered.limit(1)):
        return "tool" if kind == "tool" else "approval"
    if run.machine_id == HOSTED:
        return None
    until = db.scalar(sa.select(machines.c.online_until).filter_by(id=run.machine_id))
    if (until or 0) <= time.time():
        return "machine"
    return None if run.received else "slot"
