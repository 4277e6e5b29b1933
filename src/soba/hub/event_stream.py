"""Streams a run's stored events to an app as server-sent events."""

import time
from collections.abc import AsyncIterator

import sqlalchemy as sa

from soba.hub import bus, tables
from soba.hub.accounts import ApiCaller
from soba.hub.database import DatabaseUnavailable
from soba.hub.state import Hub
from soba.hub.tables import events, keys

_MAX_PAGE_EVENTS = 200
_MAX_PAGE_BYTES = 1 << 20
# Polling catches a key that another process revoked, and a bus notification that was lost.
_POLL_SECONDS = 1
_PING_SECONDS = 10


async def follow_run(hub: Hub, caller: ApiCaller, run_id: str, after: int) -> AsyncIterator[bytes]:
    """Yield a run's events after `after`, until it ends or the caller's key is revoked.

    The stream also stops if this replica closes or loses its database. A page is read only after
    the previous one is sent, so a slow reader holds at most one page in memory.
    """
    with hub.bus.subscribe(bus.run_subject(run_id)) as subscription, hub.streams.track_inprogress():
        last_sent = time.monotonic()
        while not (hub.closing.is_set() or hub.db.unreachable):
            try:
                page, last_seq, finished = await hub.db.run(_read_page, caller, run_id, after)
            except DatabaseUnavailable:
                page, last_seq, finished = [], after, False
            if page or time.monotonic() - last_sent > _PING_SECONDS:
                yield b"".join(b"id: %d\ndata: %s\n\n" % event for event in page) or b": ping\n\n"
                last_sent = time.monotonic()
            if page and (after := page[-1][0]) < last_seq:
                continue
            if finished:
                return
            await subscription.receive(_POLL_SECONDS)


_RUN_PROGRESS = sa.select(tables.runs.c.last_seq, tables.runs.c.finished).where(
    tables.runs.c.id == sa.bindparam("run"),
    sa.exists().where(keys.c.id == sa.bindparam("key"), keys.c.revoked.is_(None)),
)
_AFTER = events.c.run_id == sa.bindparam("run"), events.c.seq > sa.bindparam("after")
_EVENT_SIZES = (
    sa.select(events.c.seq, sa.func.length(events.c.data))
    .where(*_AFTER)
    .order_by(events.c.seq)
    .limit(_MAX_PAGE_EVENTS)
)
_EVENTS = (
    sa.select(events.c.seq, events.c.data)
    .where(*_AFTER, events.c.seq <= sa.bindparam("until"))
    .order_by(events.c.seq)
)


def _read_page(
    db: sa.Connection, caller: ApiCaller, run_id: str, after: int
) -> tuple[list[tuple[int, bytes]], int, bool]:
    """Return the next events, the run's latest `seq`, and whether that is its final one."""
    if not (run := db.execute(_RUN_PROGRESS, {"run": run_id, "key": caller.key_id}).first()):
        return [], after, True
    page: list[tuple[int, bytes]] = []
    if run.last_seq > after:
        where, until, size = {"run": run_id, "after": after}, after + 1, 0
        # The sizes come first, as PostgreSQL's driver takes in all the rows of a query at once.
        for seq, length in db.execute(_EVENT_SIZES, where).all() if run.last_seq > until else ():
            if (size := size + length) > _MAX_PAGE_BYTES:
                break
            until = seq
        page = [(seq, data) for seq, data in db.execute(_EVENTS, where | {"until": until})]
    return page, run.last_seq, run.finished is not None
