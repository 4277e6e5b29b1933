"""Appends numbered events to a run's stored log, and reads them back.

A row of `events` holds one event, or several consecutive previews. In that case its `data` is one
valid event with all of their text and the last one's `seq`, and `parts` says how to split it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core.clock import event_time
from soba.core.events import Event
from soba.hub.runs import RunRow
from soba.hub.tables import events, runs

MAX_RUN_BYTES = 256 << 20

_PREVIEW_TYPES = ("text_delta", "reasoning_delta", "tool_output")
_MIN_PACKED_EVENTS = 4
_MAX_PACKED_EVENTS = 250
_MAX_PACKED_EVENT_BYTES = 2048
_MAX_PAGE_ROWS = 200
_MAX_PAGE_BYTES = 1 << 20

_UPDATE_RUN = runs.update().where(runs.c.id == sa.bindparam("run"))
_INSERT_EVENTS = events.insert()
_AFTER = events.c.run_id == sa.bindparam("run"), events.c.seq > sa.bindparam("after")
_ROW_SIZES = (
    sa.select(events.c.seq, sa.func.length(events.c.data))
    .where(*_AFTER)
    .order_by(events.c.seq)
    .limit(_MAX_PAGE_ROWS)
)
_ROWS = (
    sa.select(events.c.seq, events.c.data, events.c.parts)
    .where(*_AFTER, events.c.seq <= sa.bindparam("until"))
    .order_by(events.c.seq)
)


# Thousands a second live long enough to bring on full collections, which pause every stream.
class NumberedEvent(msgspec.Struct, frozen=True, gc=False):
    """An event with its run's id, its `seq` and its time. `data` is `fields` as JSON."""

    fields: dict[str, Any]
    data: bytes


def is_preview(fields: dict[str, Any]) -> bool:
    """Return whether an event is a delta or a running tool's output."""
    return fields.get("type") in _PREVIEW_TYPES and isinstance(fields.get("text"), str)


def number_event(run_id: str, seq: int, event: Event | dict[str, Any]) -> NumberedEvent:
    """Give an event its place in a run."""
    fields = event if isinstance(event, dict) else msgspec.to_builtins(event)
    # The hub's own events, and those of an older worker, come without a time.
    fields = fields | {"run_id": run_id, "seq": seq, "time": fields.get("time") or event_time()}
    return NumberedEvent(fields, msgspec.json.encode(fields))


def append_events(
    db: sa.Connection, run: RunRow, new: Sequence[Event | dict[str, Any]], **changes: Any
) -> None:
    """Store events that the hub makes, and apply `changes` to the run's row, which must be locked.

    They are numbered after any previews that may have been shown and not stored, so that no reader
    skips them. That ends the attempt's numbering: append only to a run that ends, moves or has not
    started.
    """
    last_seq = run.last_seq
    if new and run.reserved_seq is not None:
        last_seq = max(last_seq, run.reserved_seq)
        changes |= {"reserved_seq": None, "reserved_by": None}
    _append_after(db, run, last_seq, new, changes)


def append_attempt_events(
    db: sa.Connection, run: RunRow, new: Sequence[dict[str, Any]], **changes: Any
) -> None:
    """Store an attempt's own next events, with the numbers that any replica would give them."""
    _append_after(db, run, run.last_seq, new, changes)


def _append_after(
    db: sa.Connection,
    run: RunRow,
    last_seq: int,
    new: Sequence[Event | dict[str, Any]],
    changes: dict[str, Any],
) -> None:
    numbered = [number_event(run.id, seq, event) for seq, event in enumerate(new, last_seq + 1)]
    insert_events(db, numbered)
    size = run.size + sum(len(event.data) for event in numbered)
    db.execute(
        _UPDATE_RUN, {"run": run.id, "last_seq": last_seq + len(new), "size": size, **changes}
    )


def insert_events(db: sa.Connection, numbered: Iterable[NumberedEvent]) -> None:
    """Insert the events of one or more runs, each run's in order. The caller updates the runs."""
    rows = []
    for shared, group in itertools.groupby(numbered, _shared_fields):
        while alike := list(itertools.islice(group, _MAX_PACKED_EVENTS)):
            if shared and len(alike) >= _MIN_PACKED_EVENTS:
                rows.append(_packed_row([event.fields for event in alike]))
            else:
                rows += (_row(event.fields, event.data) for event in alike)
    if rows:
        db.execute(_INSERT_EVENTS, rows)


def _shared_fields(event: NumberedEvent) -> dict[str, Any] | None:
    """Return what previews must have in common to share a row, or None if this one cannot."""
    if len(event.data) > _MAX_PACKED_EVENT_BYTES or not is_preview(event.fields):
        return None
    return event.fields | {"text": "", "seq": 0, "time": ""}


def _row(fields: dict[str, Any], data: bytes, parts: bytes | None = None) -> dict[str, Any]:
    return {"run_id": fields["run_id"], "seq": fields["seq"], "data": data, "parts": parts}


def _packed_row(previews: list[dict[str, Any]]) -> dict[str, Any]:
    merged = previews[-1] | {"text": "".join(preview["text"] for preview in previews)}
    parts = [(len(preview["text"]), preview["time"]) for preview in previews]
    return _row(merged, msgspec.json.encode(merged), msgspec.json.encode(parts))


def _unpack(last_seq: int, data: bytes, encoded_parts: bytes) -> Iterator[tuple[int, bytes]]:
    merged, parts, start = msgspec.json.decode(data), msgspec.json.decode(encoded_parts), 0
    for seq, (length, time) in enumerate(parts, last_seq - len(parts) + 1):
        text = merged["text"][start : start + length]
        yield seq, msgspec.json.encode(merged | {"text": text, "seq": seq, "time": time})
        start += length


def has_type(types: Iterable[str]) -> sa.ColumnElement[bool]:
    """Return the SQL condition that an event has one of these types. Its JSON starts with that."""
    prefixes = [f'{{"type":"{name}"'.encode() for name in types]
    return sa.or_(
        *(
            sa.func.substr(events.c.data, 1, len(prefix), type_=sa.LargeBinary) == prefix
            for prefix in prefixes
        )
    )


def read_events(
    db: sa.Connection, run_id: str, after: int = 0, *, previews: bool = True
) -> Iterator[tuple[int, bytes]]:
    """Yield the `seq` and the JSON of each of a run's stored events after `after`, in order."""
    for seq, data, parts in read_rows(db, run_id, after, previews=previews):
        if parts:
            yield from (event for event in _unpack(seq, data, parts) if event[0] > after)
        else:
            yield seq, data


def read_rows(
    db: sa.Connection, run_id: str, after: int = 0, *, previews: bool = True
) -> Iterator[sa.Row[int, bytes, bytes | None]]:
    """Yield the `seq`, `data` and `parts` of each of a run's rows after `after`, in order.

    About 1 MiB is loaded at a time, and only as the caller asks for more.
    """
    row_sizes, rows = _ROW_SIZES, _ROWS
    if not previews:
        completed = ~has_type(_PREVIEW_TYPES)
        row_sizes, rows = row_sizes.where(completed), rows.where(completed)
    # The sizes come first, as PostgreSQL's driver takes in all the rows of a query at once.
    while sizes := db.execute(row_sizes, {"run": run_id, "after": after}).all():
        until, size = sizes[0].seq, 0
        for seq, length in sizes:
            if (size := size + length) > _MAX_PAGE_BYTES:
                break
            until = seq
        yield from db.execute(rows, {"run": run_id, "after": after, "until": until}).all()
        after = until
