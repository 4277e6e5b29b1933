"""Finds the questions that wait for a machine's owner."""

from contextlib import suppress

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from soba.core.approvals import ApprovalRequest
from soba.core.events import ApprovalRequested
from soba.engine.remote.tools import REPLY_TIMEOUT_SECONDS
from soba.hub.pages.run_list import title_of, unfinished
from soba.hub.tables import events, machines, runs, waits
from soba.hub.tickets import TicketOwner


class Question(Struct, frozen=True):
    """An approval request, with the run and the machine that it is from."""

    run_id: str
    seq: int
    request: ApprovalRequest
    task: str
    machine: str
    default_minutes: int = REPLY_TIMEOUT_SECONDS // 60


class WaitingQuestions(Struct, frozen=True):
    """How many questions wait for an owner, and the one that a page shows."""

    count: int
    shown: Question | None


def load(db: sa.Connection, owner: TicketOwner, run_id: str | None, shown: str) -> WaitingQuestions:
    """Count an owner's questions, and load one: of the run `run_id`, if that is given.

    `shown` is the question that the page has now, as `RUN-SEQ`. It stays for as long as it waits.
    """
    waiting = db.execute(
        sa.select(runs.c.id, runs.c.title, waits.c.seq, machines.c.name)
        .join_from(runs, waits, waits.c.run_id == runs.c.id)
        .join(machines, machines.c.id == runs.c.machine_id)
        .where(*unfinished(owner))
        .where(waits.c.kind == "question", waits.c.reply.is_(None))
        # On a shared machine, the run's user is not the one whose answer counts.
        .where(machines.c.user_id == owner.user)
    ).all()
    for one in sorted(waiting, key=lambda one: (f"{one.id}-{one.seq}" != shown, one.id, one.seq)):
        if run_id in (None, one.id):
            data = db.scalar(sa.select(events.c.data).filter_by(run_id=one.id, seq=one.seq))
            with suppress(ValueError):  # the hub stores a worker's events unchecked
                request = msgspec.json.decode(data or b"", type=ApprovalRequested).request
                task = title_of(db, one.id, one.title)
                question = Question(one.id, one.seq, request, task, one.name)
                return WaitingQuestions(len(waiting), question)
    return WaitingQuestions(len(waiting), None)
