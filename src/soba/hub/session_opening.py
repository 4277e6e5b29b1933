"""Reads back the `messages` that a hub's session began with, for a place that lacks them."""

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.app_messages import AppMessage
from soba.core.missed_runs import MissedRuns, PastReply, PastRun
from soba.hub.runs import RunRow
from soba.hub.tables import runs


class FirstRun(Struct, frozen=True):
    """What a session's first request says of the conversation."""

    id: str = ""
    prompt: str = ""
    messages: tuple[AppMessage, ...] | None = None


def load_first_run(db: sa.Connection, session_id: str) -> FirstRun:
    """The first request of a session. It is empty if the hub has deleted that."""
    query = sa.select(runs.c.id, runs.c.request).filter_by(session_id=session_id)
    first = db.execute(query.order_by(runs.c.created).limit(1)).one()
    return replace(msgspec.json.decode(first.request or b"{}", type=FirstRun), id=first.id)


def opening_for_machine(db: sa.Connection, run: RunRow) -> tuple[AppMessage, ...] | None:
    """The messages that `run`'s session began with, unless its machine is known to hold them.

    A machine that does hold them has a log of the session, and so does not add them again.
    """
    here = sa.select(runs.c.id).filter_by(session_id=run.session_id, machine_id=run.machine_id)
    if db.scalar(here.where(runs.c.acted).limit(1)):
        return None
    return load_first_run(db, run.session_id).messages or None


def with_opening(missed: MissedRuns | None, opening: tuple[AppMessage, ...]) -> MissedRuns:
    """`missed` after `opening`, written as runs, for a worker that takes nothing but a prompt."""
    exchanges: list[tuple[str, list[PastReply]]] = []
    for message in opening:
        if message.role == "user":
            exchanges.append((message.content, []))
            continue
        if not exchanges:
            exchanges.append(("(nothing yet)", []))
        exchanges[-1][1].append(PastReply(message.content, final=True))
    earlier = [PastRun("", "completed", prompt, tuple(replies)) for prompt, replies in exchanges]
    missed = missed or MissedRuns(last_run="")
    return replace(missed, runs=(*earlier, *missed.runs))
