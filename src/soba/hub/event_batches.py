"""Stores a batch of a run's events from a worker, and applies what they say to the run."""

from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from soba.core.hub_protocol import EventBatch, EventsAck
from soba.core.input_files import INPUT_CALL_PREFIX
from soba.core.models import CostClass
from soba.core.offers import MachineOffers
from soba.core.results import Result
from soba.hub import billing, late_receipts, webhook_events
from soba.hub.event_log import MAX_RUN_BYTES, append_attempt_events
from soba.hub.machines import HOSTED
from soba.hub.placement import finish_or_fail_over
from soba.hub.run_endings import abort
from soba.hub.runs import RunRow, find, find_and_lock
from soba.hub.tables import runs, waits

_ACTION_EVENTS = ("message", "tool_started")
_WAIT_START_EVENTS = {"tool_requested": "tool", "approval_requested": "question"}
_WAIT_END_EVENTS = {"tool_finished": "tool", "approval_resolved": "question"}


class _EventFields(Struct):
    """The fields that the hub reads in a worker's event. The others are stored unchanged."""

    type: str
    call_id: str = ""
    cost: float | None = None
    runtime: str = ""
    model: str = ""
    cost_class: CostClass = "local"
    result: Result | None = None


def store_events(
    db: sa.Connection, machine_id: str, batch: EventBatch, hosted: MachineOffers
) -> tuple[EventsAck, RunRow | None]:
    """Store the events in a batch that are new, and end the run if they say so.

    Returns the acknowledgement and the run's row, which is None if the attempt is stale.
    """
    run = find_and_lock(db, batch.run)
    if not run or (run.machine_id, run.attempt) != (machine_id, batch.attempt):
        return EventsAck(batch.run, batch.attempt, 0, over=True), None
    if run.finished is not None:
        return late_receipts.store_late_events(db, run, batch), None
    try:
        if batch.first > run.received:
            raise ValueError("some are missing")
        new_events = [
            msgspec.json.decode(raw, type=dict[str, Any])
            for raw in batch.events[run.received - batch.first :]
        ]
        parsed = [msgspec.convert(event, _EventFields) for event in new_events]
        if run.size > MAX_RUN_BYTES:
            raise ValueError(f"they are over {MAX_RUN_BYTES >> 20} MiB")
        if any("\0" in item.call_id + item.runtime + item.model for item in parsed):
            raise ValueError("one holds a NUL character")
    except (ValueError, RecursionError) as error:
        refuse_events(db, run, str(error))
        return EventsAck(run.id, run.attempt, 0, over=True), find(db, run.id)

    changes: dict[str, Any] = {"received": run.received + len(new_events)}
    kept: list[dict[str, Any]] = []
    result = None
    for event, item in zip(new_events, parsed, strict=True):
        if item.type == "run_finished":
            result = item.result or Result(status="failed")
            break
        if item.type == "run_started" or (
            item.type == "routed" and item.runtime == changes.get("runtime", run.runtime)
        ):
            continue  # the hub stored its own copy of each when it assigned the run
        kept.append(event)
        if item.type == "usage" and run.machine_id != HOSTED:  # a hosted run settles its own
            billing.record_usage_event(db, run, event, changes)
        changes |= _apply_event(db, run, item, run.last_seq + len(kept))
    # A batch holds every preview that an earlier connection may have shown, unless the worker has
    # restarted and lost some with its journal.
    restarted = result and result.error and result.error.code == "machine_lost"
    if batch.events and not restarted:
        changes |= {"reserved_seq": None, "reserved_by": None}
    append_attempt_events(db, run, kept, **changes)
    if result:
        finish_or_fail_over(db, find(db, run.id), result, hosted)
        if not result.receipt_complete:
            _expect_no_receipt(db, run)
    ack = EventsAck(
        run.id, run.attempt, changes["received"], over=result is not None, stop=run.cancelling
    )
    return ack, find(db, run.id) if result else run


def refuse_events(db: sa.Connection, run: RunRow, problem: str) -> None:
    """Fail a run whose events cannot be stored. Its row is locked, and its answer is `over`."""
    if run.finished is None:
        abort(db, run, "failed", "bad_events", f"The machine's events cannot be stored: {problem}.")
    _expect_no_receipt(db, run)


def _expect_no_receipt(db: sa.Connection, run: RunRow) -> None:
    """A worker that is answered `over` forgets the run, so an incomplete receipt stays so."""
    db.execute(runs.update().filter_by(id=run.id).values(awaits_receipt=False))


def _apply_event(db: sa.Connection, run: RunRow, event: _EventFields, seq: int) -> dict[str, Any]:
    """Record an event's waits, and return its changes to the run's row."""
    if kind := _WAIT_START_EVENTS.get(event.type):
        db.execute(waits.insert().values(run_id=run.id, seq=seq, kind=kind, call_id=event.call_id))
        if kind == "tool":
            webhook_events.tool_requested(db, run, seq)
    elif kind := _WAIT_END_EVENTS.get(event.type):
        db.execute(waits.delete().filter_by(run_id=run.id, kind=kind, call_id=event.call_id))
    elif event.type == "routed" and (event.cost_class == "hosted") == (run.machine_id == HOSTED):
        return {"runtime": event.runtime, "model": event.model, "cost_class": event.cost_class}
    if event.call_id.startswith(INPUT_CALL_PREFIX):  # a run that only has its files may still move
        return {}
    return {"acted": True} if event.type in _ACTION_EVENTS else {}
