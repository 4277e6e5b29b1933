"""Reads a run's stored events a page at a time, for an app that keeps no connection open."""

from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from soba.core.events import AnyEvent
from soba.hub import runs
from soba.hub.errors import ApiError
from soba.hub.event_log import read_events

_MAX_EVENTS = 1000
_MAX_BYTES = 1 << 20


class EventPage(Struct):
    """Some of a run's events, in order."""

    data: list[AnyEvent]
    next_after: int
    """The `after` of the next request."""
    has_more: bool
    """Whether more events can be read now."""
    finished: bool
    """Whether the run has ended and no event follows these."""


def require_content(run: runs.RunRow) -> None:
    """Fail with 410 if a run's content has expired or was erased."""
    if not run.has_content:
        raise ApiError(410, "expired", "The run's content has been deleted.")


def read_page(db: sa.Connection, run_id: str, app_id: str, after: int) -> EventPage:
    """Return the events after `after` that fit in a page, which is at least one if there is any."""
    run = runs.find(db, run_id, app_id)
    require_content(run)
    page: list[Any] = []  # as stored, so that a later release's fields are kept
    size = 0
    for seq, data in read_events(db, run.id, after):
        size += len(data)
        if page and (size > _MAX_BYTES or len(page) == _MAX_EVENTS):
            break
        page.append(msgspec.json.decode(data))
        after = seq
    has_more = after < run.last_seq
    return EventPage(page, after, has_more, run.finished is not None and not has_more)


def prefers_json(accept: str, *, has_after: bool) -> bool:
    """Whether a request with this Accept header wants a page of JSON in place of the stream.

    Some libraries, such as axios, send `application/json, */*` unasked, and their programs have
    always been given the stream. So that header means JSON only together with `after`.
    """
    quality: dict[str, float] = {}
    for item in accept.lower().replace(" ", "").split(","):
        weight = item.partition(";q=")[2].partition(";")[0]
        try:
            quality[item.partition(";")[0]] = float(weight or 1)
        except ValueError:
            continue
    stream = quality.get("text/event-stream", 0 if has_after else quality.get("*/*", 0))
    return quality.get("application/json", 0) > max(stream, 0)
