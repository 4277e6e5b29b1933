"""Appends numbered events to a run's stored log."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core.clock import event_time
from soba.core.events import Event
from soba.hub.runs import RunRow
from soba.hub.tables import events, runs

_UPDATE_RUN = runs.update().where(runs.c.id == sa.bindparam("run"))
_INSERT_EVENTS = events.insert()


def append_events(
    db: sa.Connection, run: RunRow, new: Sequence[Event | dict[str, Any]], **changes: Any
) -> None:
    """Number and store events, and apply `changes` to the run's row, which must be locked."""
    rows = []
    for seq, event in enumerate(new, run.last_seq + 1):
        fields = event if isinstance(event, dict) else msgspec.to_builtins(event)
        # The hub's own events, and those of an older worker, come without a time.
        stamps = {"run_id": run.id, "seq": seq, "time": fields.get("time") or event_time()}
        data = msgspec.json.encode(fields | stamps)
        rows.append({"run_id": run.id, "seq": seq, "data": data})
    if rows:
        db.execute(_INSERT_EVENTS, rows)
    size = run.size + sum(len(row["data"]) for row in rows)
    db.execute(
        _UPDATE_RUN, {"run": run.id, "last_seq": run.last_seq + len(rows), "size": size, **changes}
    )
