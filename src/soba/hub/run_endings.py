"""Ends a run exactly once, with its machine's result or with one that the hub makes."""

import time

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.events import RunFinished
from soba.core.results import CHECK_FAILED, Result, RunError, RunStatus
from soba.engine.output.conversion import lacks_output, without_output
from soba.engine.remote.partial_receipt import PartialReceipt
from soba.hub import webhook_events
from soba.hub.event_log import append_events, read_events
from soba.hub.runs import RunRow, load_request
from soba.hub.session_matching import location_after
from soba.hub.tables import sessions, waits


def error_result(run: RunRow, code: str, message: str, status: RunStatus = "failed") -> Result:
    """Build the result of a run that the hub itself ends with an error.

    If the run was dispatched, its receipt is incomplete, and `finish` fills it from the events.
    """
    return Result(
        status=status,
        error=RunError(code, message),
        cost=None if run.dispatched or run.tried else 0.0,
        runtime=run.runtime,
        model=run.model or "auto",
        receipt_complete=not run.dispatched,
    )


def lacks_receipt(result: Result, *, acted: bool) -> bool:
    """Whether a result may leave out some of what its run did.

    An older worker does not say so. When it has lost a run, it sends an error and no runtime.
    """
    if result.error and not result.runtime and (acted or result.error.code == "machine_lost"):
        return True
    return not result.receipt_complete


def abort(db: sa.Connection, run: RunRow, status: RunStatus, code: str, message: str) -> None:
    """End a run in the database, without its machine's help and without failing over."""
    finish(db, run, error_result(run, code, message, status))


def _as_unverified(result: Result) -> Result:
    """The result of a run that had a check, and for which no verdict was reported.

    It cannot count as completed. A worker that was downgraded after the match would report that.
    """
    if result.status != "completed":
        return replace(result, verified=False)
    error = RunError(CHECK_FAILED, "The machine did not run the check. Update Soba on it.")
    return replace(result, status="failed", error=error, verified=False, output=None)


def finish(db: sa.Connection, run: RunRow, result: Result) -> None:
    """Store a run's result and its last event, and free its session."""
    awaits_receipt = not result.receipt_complete
    if (is_partial := lacks_receipt(result, acted=run.acted)) or run.tried:
        receipt = PartialReceipt(cost_class=run.cost_class)
        for _, data in read_events(db, run.id, previews=False):
            receipt.add_encoded(data)
        result = receipt.fill(result) if is_partial else receipt.add_earlier_usage(result)
    if result.verified is None and (request := load_request(db, run)) and request.check:
        result = _as_unverified(result)
    if result.status == "completed" and lacks_output(result):
        request = load_request(db, run)
        if request and request.output_schema is not None:  # the worker was downgraded meanwhile
            result = without_output(result, "The machine gave no `output`. Update Soba on it.")
    result, now = replace(result, session_id=run.session_id, run_id=run.id), time.time()
    columns = {"status": result.status, "result": msgspec.json.encode(result), "finished": now}
    append_events(db, run, [RunFinished(result=result)], awaits_receipt=awaits_receipt, **columns)
    db.execute(waits.delete().filter_by(run_id=run.id))
    webhook_events.run_finished(db, run, result.status)
    location = location_after(db, run)
    db.execute(
        sessions.update().filter_by(id=run.session_id).values(active_run=None, used=now, **location)
    )
