"""Deletes run content, sessions and tickets that have expired."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from soba.hub import billing, ending_counts, file_store
from soba.hub.database import advisory_lock
from soba.hub.tables import (
    counted_completions,
    events,
    files,
    reservations,
    runs,
    sessions,
    tickets,
    user_spending,
)

_BATCH_SIZE = 200
_UNUSED_FILE_SECONDS = 86_400
_RETRY_SECONDS = 86_400
_BILLING_SECONDS = 62 * 86_400


def purge_expired(db: sa.Connection, retention_seconds: float) -> int:
    """Delete the content of one batch of old runs, and return how many there were.

    Each run's status and times are kept. Idle sessions and expired tickets are deleted too, and
    after two months, users' totals and the reservations that were charged but never settled.
    """
    now = time.time()
    old = sa.select(runs.c.id).where(
        runs.c.finished < now - retention_seconds, runs.c.request.is_not(None)
    )
    advisory_lock(db, "forget")
    ids = db.scalars(old.limit(_BATCH_SIZE)).all()
    delete_content(db, ids)
    file_store.delete(db, files.c.run_id.is_(None) & (files.c.created < now - _UNUSED_FILE_SECONDS))
    db.execute(
        sessions.delete().where(
            sessions.c.used < now - retention_seconds, sessions.c.active_run.is_(None)
        )
    )
    db.execute(tickets.delete().where(tickets.c.expires < now))
    ending_counts.purge(db)
    long_ago = billing.month_of(now - _BILLING_SECONDS)
    db.execute(user_spending.delete().where(user_spending.c.month < long_ago))
    db.execute(reservations.delete().where(reservations.c.charged, reservations.c.month < long_ago))
    db.execute(
        counted_completions.delete().where(counted_completions.c.created < now - _RETRY_SECONDS)
    )
    return len(ids)


def delete_content(db: sa.Connection, run_ids: Sequence[str]) -> None:
    """Delete the requests, results, metadata, events and files of runs that have ended."""
    # First, as this locks the rows against whoever is adding to them.
    change = runs.update().where(runs.c.id.in_(run_ids))
    db.execute(change.values(request=None, title=None, result=None, metadata=None))
    db.execute(events.delete().where(events.c.run_id.in_(run_ids)))
    file_store.delete(db, files.c.run_id.in_(run_ids))
