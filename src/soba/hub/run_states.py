"""Describes runs to their app."""

from contextlib import suppress

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.hub_responses import PendingCall, RunState
from soba.core.results import Result
from soba.hub import run_queue
from soba.hub.runs import RunRow
from soba.hub.tables import events, waits

_UNANSWERED_CALLS = (
    sa.select(events.c.data)
    .join_from(waits, events, (events.c.run_id == waits.c.run_id) & (events.c.seq == waits.c.seq))
    .where(waits.c.run_id == sa.bindparam("run"), waits.c.seq <= sa.bindparam("until"))
    .where(waits.c.kind == "tool", waits.c.reply.is_(None))
    .order_by(waits.c.seq)
)


def run_state(db: sa.Connection, run: RunRow) -> RunState:
    """Convert a run's database row to the form that the API returns."""
    return RunState(
        id=run.id,
        session_id=run.session_id,
        user=run.user_id,
        state=run.status or ("running" if run.received else "queued"),
        machine=run.machine_id or None,
        runtime=run.runtime,
        model=run.model,
        cost_class=run.cost_class,
        created_at=int(run.created),
        last_seq=run.last_seq,
        result=_result(run),
        waiting_for=run_queue.waiting_for(db, run),
        pending_calls=_pending_calls(db, run) if run.finished is None else [],
        metadata=msgspec.json.decode(run.metadata) if run.metadata and run.has_content else {},
        content_deleted=not run.has_content,
    )


def _result(run: RunRow) -> Result | None:
    if not run.result:
        return None
    # An earlier release stored no `run_id`.
    return replace(msgspec.json.decode(run.result, type=Result), run_id=run.id)


def _pending_calls(db: sa.Connection, run: RunRow) -> list[PendingCall]:
    calls = []
    for data in db.scalars(_UNANSWERED_CALLS, {"run": run.id, "until": run.last_seq}):
        with suppress(ValueError):  # the hub stores a worker's events unchecked
            calls.append(msgspec.json.decode(data, type=PendingCall))
    return calls
