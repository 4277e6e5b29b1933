"""Gives a run, as it is dispatched, the part of its session that took place elsewhere."""

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from soba.core.events import Notice
from soba.core.hub_protocol import StartRun, WorkerStatus
from soba.core.missed_runs import HISTORY_FEATURE, MissedRuns, PastCall
from soba.engine.catch_up import add_missed_runs, describe_gaps, quote_in_prompt
from soba.engine.in_memory_log import InMemoryConversationLog
from soba.hub import runs
from soba.hub.event_log import append_events
from soba.hub.machines import HOSTED
from soba.hub.session_history import load_missed_runs
from soba.hub.session_opening import opening_for_machine, with_opening
from soba.hub.tables import events, machines

_OLDER_WORKER = (
    "The machine has an older Soba, so it gets those runs in its prompt, without tools' results."
)


def with_missed_runs(db: sa.Connection, start: StartRun) -> StartRun:
    """Add to a machine's start message the runs that it has missed, and store a notice of that.

    The run's row must be locked. A hosted run gets its own from `catch_up_hosted`.
    """
    if not start.request.session or start.received:
        return start
    run = runs.find(db, start.run)
    if run.machine_id == HOSTED:
        return start
    missed, opening = load_missed_runs(db, run), opening_for_machine(db, run)
    if not (missed or opening):
        return start
    status = db.scalar(sa.select(machines.c.status).filter_by(id=run.machine_id))
    if status and HISTORY_FEATURE in msgspec.json.decode(status, type=WorkerStatus).features:
        start = replace(start, missed=missed, request=replace(start.request, messages=opening))
        if not missed:
            return start
        remarks = []
    else:
        missed = with_opening(missed, opening or ())
        prompt, missed = quote_in_prompt(missed, start.request.prompt)
        start = replace(start, request=replace(start.request, prompt=prompt))
        remarks = [_OLDER_WORKER]
    place = "returns to its machine" if missed.returning else "moves to a new machine"
    if missed.other_machine:
        remarks.insert(0, "The files of the machine that it comes from are not there.")
    notice = _notice(f"The session {place}, on {run.runtime}", missed, remarks)
    # The message is sent again on each new connection.
    latest = db.scalar(sa.select(events.c.data).filter_by(run_id=run.id, seq=run.last_seq))
    if msgspec.json.encode(notice.message) not in (latest or b""):
        append_events(db, run, [notice])
    return start


def catch_up_hosted(
    db: sa.Connection, run: runs.RunRow, log: InMemoryConversationLog, *, is_new: bool
) -> Notice | None:
    """Add to a hosted session's `log` the runs that it lacks, and return the notice of that.

    Nothing is stored: the log is saved when the run ends, and only if it has done something.
    """
    # A log that an earlier release saved does not name its last run.
    last_held = log.last_run or ("" if is_new else None)
    log.last_run = run.id
    if not (missed := load_missed_runs(db, run, last_held)):
        return None
    add_missed_runs(log.open_conversation(), missed, str, hosted=True)
    steps = (step for past in missed.runs for step in past.steps)
    log.has_foreign_calls |= any(isinstance(step, PastCall) for step in steps)
    remarks = ["The machine's files are not there."] if missed.other_machine else []
    return _notice(f"The session continues on the hub, on {run.runtime}", missed, remarks)


def _notice(move: str, missed: MissedRuns, remarks: list[str]) -> Notice:
    sentences = [f"{move}, with the history that the hub holds.", *remarks, *describe_gaps(missed)]
    return Notice(code="handoff", message=" ".join(sentences), level="warning")
