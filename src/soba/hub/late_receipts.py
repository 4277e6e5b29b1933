"""Completes the receipt of a run that the hub ended, when its machine returns.

Late events never join the run's log, which has had its last. They change only the stored result
and the app's spending.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Raw, Struct
from msgspec.structs import replace

from soba.core.hub_protocol import CancelRun, EventBatch, EventsAck
from soba.core.results import Result
from soba.engine.remote.partial_receipt import PartialReceipt
from soba.hub import billing
from soba.hub.run_endings import lacks_receipt
from soba.hub.runs import RunRow
from soba.hub.tables import runs

_MAX_CANCELS = 1000


class _LateEvent(Struct):
    """The fields that the hub reads in a late event."""

    type: str = ""
    cost: float | None = None
    usage: Any = None
    estimated: Any = False
    result: Result | None = None


def cancels_for(db: sa.Connection, machine_id: str) -> list[CancelRun]:
    """The messages for a machine that has just connected, about the runs that ended without it.

    An older worker does not ask, and would otherwise continue until it had an event to send.
    """
    query = sa.select(runs.c.id).filter_by(machine_id=machine_id, awaits_receipt=True)
    latest = query.where(runs.c.request.is_not(None) | runs.c.erased).order_by(
        runs.c.finished.desc()
    )
    return [CancelRun(run_id) for run_id in db.scalars(latest.limit(_MAX_CANCELS))]


def store_late_events(db: sa.Connection, run: RunRow, batch: EventBatch) -> EventsAck:
    """Take a batch from the machine of a run that has already ended. The run's row is locked.

    The answer stops the run, but is not `over` until its last event: that would make the worker
    discard the rest. Each event counts once, however often it is sent.
    """
    if not run.awaits_receipt:
        return EventsAck(run.id, run.attempt, 0, over=True)
    events = [_parse(raw) for raw in batch.events]
    final = next((event for event in events if event.type == "run_finished"), None)
    seen = max(0, run.received - batch.first)
    received = max(run.received, batch.first + len(events))
    if received >= 2**31:
        return EventsAck(run.id, run.attempt, 0, over=True)
    for event in events[seen:]:
        # A hosted request is settled by the replica that made it.
        if event.type == "usage" and run.cost_class != "hosted":
            billing.record_usage_event(db, run, msgspec.structs.asdict(event), {})
    acted = run.acted or any(event.type in ("message", "tool_started") for event in events)
    changes: dict[str, Any] = {"received": received, "acted": acted, "awaits_receipt": not final}
    if run.result and events:  # or else retention has deleted it, for good
        reported = final.result if final else None
        result = _updated_result(run, batch.events[seen:], reported, acted=acted)
        changes["result"] = msgspec.json.encode(result)
    db.execute(runs.update().filter_by(id=run.id).values(**changes))
    return EventsAck(run.id, run.attempt, received, over=bool(final), stop=not final)


def _parse(raw: Raw) -> _LateEvent:
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(raw, type=_LateEvent)
    return _LateEvent()


def _updated_result(
    run: RunRow, new_events: Sequence[Raw], reported: Result | None, *, acted: bool
) -> Result:
    """The stored result with a better receipt. How the run ended stays as the app was told."""
    stored = msgspec.json.decode(run.result, type=Result)
    result = reported
    if not result or lacks_receipt(result, acted=acted):
        receipt = PartialReceipt(stored, run.cost_class)
        for raw in new_events:
            receipt.add_encoded(raw)
        result = receipt.fill(reported or Result(status=stored.status))
    return replace(
        result,
        status=stored.status,
        error=stored.error,
        verified=stored.verified,
        session_id=stored.session_id,
        run_id=run.id,
        runtime=result.runtime or stored.runtime,
        model=result.model or stored.model,
    )
