"""Erases the content of a run, or of all of a user's, at the app's request.

A run's row stays, with its ids, status and times. Its machine's late usage is then still counted,
and its idempotency key starts no other run. Whatever else may write content for a run first checks,
with the row locked, that the run has not ended or that it still has content.
"""

import math
from collections.abc import Sequence

import sqlalchemy as sa

from soba.hub import retention, run_endings
from soba.hub import runs as run_store
from soba.hub.runs import RunRow
from soba.hub.tables import machines, runs, sessions, tickets, webhook_deliveries

_BATCH_SIZE = 20


def erase_run(db: sa.Connection, run_id: str, app_id: str) -> list[RunRow]:
    """Erase a run, and return it if it had to be cancelled first. Fails with 404."""
    run = run_store.find(db, run_id, app_id, lock=True)
    if run.erased:
        return []
    waiting = sa.select(*webhook_deliveries.c["id", "body"])
    rows = db.execute(waiting.filter_by(app_id=app_id, user_id=run.user_id))
    ids = [row.id for row in rows if run.id.encode() in row.body]
    db.execute(webhook_deliveries.delete().where(webhook_deliveries.c.id.in_(ids)))
    return _erase(db, [run])


def erase_user_runs(
    db: sa.Connection, app_id: str, user: str, until: float | None
) -> tuple[list[RunRow], float | None]:
    """Erase a batch of a user's runs, the newest first, that were created no later than `until`.

    Returns those that had to be cancelled, and the next `until`, which is None when none is left.
    """
    query = run_store.SELECT_RUNS.filter_by(app_id=app_id, user_id=user, erased=None)
    query = query.where(runs.c.created <= (until or math.inf)).order_by(runs.c.created.desc())
    batch = db.execute(query.limit(_BATCH_SIZE).with_for_update()).all()
    return (_erase(db, batch), batch[-1].created) if batch else ([], None)


def sign_out_user(db: sa.Connection, app_id: str, user: str) -> list[str]:
    """Delete a user's pairing codes, links and cookies, and return the ids of their machines."""
    owner = {"app_id": app_id, "user_id": user}
    db.execute(tickets.delete().filter_by(**owner))
    return list(db.scalars(sa.select(machines.c.id).filter_by(**owner)))


def delete_user_sessions(db: sa.Connection, app_id: str, user: str) -> None:
    """Delete a user's unsent webhooks and idle sessions, so that none of those can be continued."""
    ids = sa.select(runs.c.session_id).filter_by(app_id=app_id, user_id=user)
    db.execute(sessions.delete().where(sessions.c.id.in_(ids), sessions.c.active_run.is_(None)))
    db.execute(webhook_deliveries.delete().filter_by(app_id=app_id, user_id=user))


def _erase(db: sa.Connection, locked: Sequence[RunRow]) -> list[RunRow]:
    unfinished = [run for run in locked if run.finished is None]
    for run in unfinished:
        run_endings.abort(db, run, "cancelled", "cancelled", "The run was deleted.")
    ids = [run.id for run in locked]
    retention.delete_content(db, ids)
    # The hash would confirm a guess at the request.
    db.execute(runs.update().where(runs.c.id.in_(ids)).values(erased=True, request_hash=""))
    # The next hosted run rebuilds its history from the runs that are left. One that is under way
    # has the old history in memory, and sees from `erasures` that it must not save that.
    change = sessions.update().where(sessions.c.id.in_({run.session_id for run in locked}))
    db.execute(change.values(history=None, erasures=sessions.c.erasures + 1))
    return [run_store.find(db, run.id) for run in unfinished]
