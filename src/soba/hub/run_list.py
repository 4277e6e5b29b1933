"""Lists an app's runs a page at a time. Each page is read from an index, however old it is."""

from typing import Literal

import sqlalchemy as sa

from soba.core.hub_responses import RunList
from soba.core.results import RunStatus
from soba.hub.errors import ApiError
from soba.hub.run_states import run_state
from soba.hub.runs import SELECT_RUNS
from soba.hub.tables import runs

State = Literal["queued", "running", RunStatus]

_MAX_RESULT_BYTES = 4 << 20


def read_page(
    db: sa.Connection,
    app_id: str,
    user: str | None,
    state: State | None,
    after: str | None,
    limit: int,
) -> RunList:
    """Return the newest matching runs that are older than the run `after`.

    A run's row is never deleted and its place never changes, so pages neither skip nor repeat.
    """
    matching = [runs.c.app_id == app_id]
    created: sa.ColumnElement[float] = runs.c.created
    if user is not None:
        matching.append(runs.c.user_id == user)
    if state in ("queued", "running"):
        has_started = runs.c.received > 0
        matching += [runs.c.finished.is_(None), has_started if state == "running" else ~has_started]
        matching.append(runs.c.status.is_(None))
        # Unfinished runs are few. This keeps the planner from seeking them among all, by age.
        created = created + sa.literal_column("0")
    elif state:
        matching.append(runs.c.status == state)
    if after:
        until = db.scalar(sa.select(runs.c.created).filter_by(id=after, app_id=app_id))
        if until is None:
            raise ApiError(400, "invalid_request", "`after` is not the id of one of your runs.")
        matching += [created <= until, (created < until) | (runs.c.id < after)]

    order = created.desc(), runs.c.id.desc()
    sizes = sa.select(runs.c.id, sa.func.length(runs.c.result)).where(*matching)
    found = db.execute(sizes.order_by(*order).limit(limit + 1)).all()
    ids: list[str] = []
    total = 0
    for run_id, size in found[:limit]:
        if (total := total + (size or 0)) > _MAX_RESULT_BYTES and ids:
            break
        ids.append(run_id)
    rows = db.execute(SELECT_RUNS.where(runs.c.id.in_(ids)).order_by(*order)).all()
    return RunList([run_state(db, run) for run in rows], len(ids) < len(found))
