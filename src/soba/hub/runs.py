"""Reads the rows of runs.

Every change to a run locks its row, so its events are numbered with no gap and no repeat.
"""

from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import RunRequest
from soba.core.text import strip_control_characters
from soba.hub.errors import not_found
from soba.hub.tables import runs

RunRow = sa.Row[*tuple[Any, ...]]
"""A row of `SELECT_RUNS`."""

_TITLE_CHARACTERS = 300

# Without the request, which can be large. `has_content` says whether the content is still stored.
SELECT_RUNS = sa.select(
    *(column for column in runs.c if column.name != "request"),
    runs.c.request.is_not(None).label("has_content"),
)
# These are run for each batch of events, and building a statement takes longer than running it.
_FIND = SELECT_RUNS.where(runs.c.id == sa.bindparam("run"))
_FIND_AND_LOCK = _FIND.with_for_update()


def find(
    db: sa.Connection,
    run_id: str,
    app_id: str | None = None,
    user: str | None = None,
    *,
    lock: bool = False,
) -> RunRow:
    """Return a run's row, failing with 404 unless it belongs to that app and user.

    None matches any app or any user. `lock` holds the row until the transaction ends.
    """
    run = db.execute(_FIND_AND_LOCK if lock else _FIND, {"run": run_id}).first()
    if not run or app_id not in (None, run.app_id) or user not in (None, run.user_id):
        raise not_found("run")
    return run


def load_request(db: sa.Connection, run: RunRow) -> RunRequest | None:
    """Return the request that started a run, or None if its content has been deleted."""
    stored = db.scalar(sa.select(runs.c.request).filter_by(id=run.id))
    return msgspec.json.decode(stored, type=RunRequest) if stored else None


def make_title(prompt: str) -> str:
    """Return the start of a prompt on one line, as the `title` column holds it."""
    line = " ".join(strip_control_characters(prompt[: 10 * _TITLE_CHARACTERS]).split())
    return line if len(line) <= _TITLE_CHARACTERS else f"{line[: _TITLE_CHARACTERS - 1]}…"


def find_and_lock(db: sa.Connection, run_id: str) -> RunRow | None:
    """Lock a run's row until the transaction ends, and return it if there is one."""
    return db.execute(_FIND_AND_LOCK, {"run": run_id}).first()
