"""Lists and searches an owner's runs, at a cost that does not grow with their history."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from soba.core.hub_protocol import RunRequest
from soba.hub.pages.paging import PAGE_SIZE, Paged, page_of
from soba.hub.runs import RunRow, make_title
from soba.hub.tables import machines, runs, waits
from soba.hub.tickets import TicketOwner

_MAX_COUNTED = 1000
_SEARCHED_AT_ONCE = 2000

_ASKS = sa.exists().where(
    waits.c.run_id == runs.c.id, waits.c.kind == "question", waits.c.reply.is_(None)
)
_COLUMNS = (
    *runs.c["id", "title", "status", "received", "runtime", "model", "machine_id", "created"],
)


class ListedRun(Struct, frozen=True):
    """A run as a row of a list. `state` is also `asking`, while it waits for its owner."""

    id: str
    title: str
    state: str
    runtime: str
    machine: str | None
    created: float


class EndedRuns(Struct, frozen=True):
    """A page of the runs that have ended, the newest first."""

    items: list[ListedRun]
    total: int
    total_is_more: bool
    """Whether there are more than `total`, at which the counting stopped."""
    older: str | None
    """The id to pass as `before` for the next page, if there may be one."""
    searched: int
    """How many runs a search looked at, if it stopped short of both a full page and the end."""


def list_active(
    db: sa.Connection, owner: TicketOwner, search: str, number: int
) -> Paged[ListedRun]:
    """List a page of the unfinished runs: those that ask, those that run, and then the queue."""
    # The queue's limit bounds these. An ORDER BY would have the planner seek them among all runs.
    query = sa.select(*_COLUMNS, _ASKS.label("asks")).where(*unfinished(owner))
    rows = [row for row in db.execute(query) if _matches(row, search)]
    rows.sort(key=lambda row: (not row.asks, not row.received, -row.created))
    page = page_of(rows, number)
    return Paged(_describe(db, page.items), page.total, page.offset)


def list_ended(
    db: sa.Connection, owner: TicketOwner, search: str, before: str | None, size: int = PAGE_SIZE
) -> EndedRuns:
    """List the runs that have ended and are older than the run `before`."""
    ended = [*_own(owner), runs.c.finished.is_not(None)]
    counted = sa.select(runs.c.id).where(*ended).limit(_MAX_COUNTED + 1).subquery()
    total = db.scalar(sa.select(sa.func.count()).select_from(counted)) or 0
    if until := before and db.scalar(sa.select(runs.c.created).where(runs.c.id == before, *ended)):
        ended += [runs.c.created <= until, (runs.c.created < until) | (runs.c.id < before)]
    limit = _SEARCHED_AT_ONCE if search else size + 1
    query = sa.select(*_COLUMNS).where(*ended).order_by(runs.c.created.desc(), runs.c.id.desc())
    rows = db.execute(query.limit(limit)).all()
    found = [row for row in rows if _matches(row, search)]
    older, searched = None, 0
    if len(found) > size:
        older = found[size - 1].id
    elif len(rows) == limit:
        older, searched = rows[-1].id, limit
    items = _describe(db, found[:size])
    return EndedRuns(items, min(total, _MAX_COUNTED), total > _MAX_COUNTED, older, searched)


def title_of(db: sa.Connection, run_id: str, stored: str | None) -> str:
    """Return a run's title. A run from an earlier release has only its request to make one from."""
    if stored is None:
        if not (request := db.scalar(sa.select(runs.c.request).filter_by(id=run_id))):
            return "(content deleted)"
        stored = make_title(msgspec.json.decode(request, type=RunRequest).prompt)
    return stored or "(no text)"


def unfinished(owner: TicketOwner) -> tuple[sa.ColumnElement[bool], ...]:
    """Return the conditions for an owner's unfinished runs.

    They name every column of `runs_open_by_app`, so that no planner reads ended runs instead.
    """
    return *_own(owner), runs.c.finished.is_(None), runs.c.dispatched.in_([False, True])


def _own(owner: TicketOwner) -> tuple[sa.ColumnElement[bool], ...]:
    return runs.c.app_id == owner.app_id, runs.c.user_id == owner.user


def _state(row: RunRow) -> str:
    if row.status:
        return str(row.status)
    return "asking" if row.asks else "running" if row.received else "queued"


def _matches(row: RunRow, search: str) -> bool:
    if not search:
        return True
    text = " ".join(filter(None, (row.id, row.title, row.runtime, row.model, _state(row))))
    return all(word in text.casefold() for word in search.casefold().split())


def _describe(db: sa.Connection, rows: Sequence[RunRow]) -> list[ListedRun]:
    used = machines.c.id.in_({row.machine_id for row in rows})
    names = {
        one.id: one.name for one in db.execute(sa.select(*machines.c["id", "name"]).where(used))
    }
    return [
        ListedRun(
            row.id,
            title_of(db, row.id, row.title),
            _state(row),
            row.runtime,
            names.get(row.machine_id),
            row.created,
        )
        for row in rows
    ]
