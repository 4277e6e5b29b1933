"""An app's requests and spending on each of the last days, for the operator's charts."""

import time

import sqlalchemy as sa
from msgspec import Struct

from soba.hub import billing
from soba.hub.tables import daily_usage

_DAYS = 30
_REUSE_FACTOR = 50
"""Sums are reused for this many times as long as they took, as they grow with an app's users."""


class DayTotals(Struct):
    """One day's requests and dollars, on the hub's own providers and on machines."""

    day: str
    hosted_requests: int = 0
    machine_requests: int = 0
    hosted_dollars: float = 0
    machine_dollars: float = 0
    hosted_without_cost: int = 0
    machine_without_cost: int = 0
    """The requests whose cost is not known, and so is not in the dollars."""


_cache: dict[str, tuple[float, list[DayTotals]]] = {}


def daily_totals(db: sa.Connection, app_id: str) -> list[DayTotals]:
    """Return an entry for each of the last 30 days in UTC, the oldest first."""
    started = time.monotonic()
    reuse_until, totals = _cache.get(app_id, (0, []))
    if started >= reuse_until:
        totals = _sum_days(db, app_id)
        _cache[app_id] = started + _REUSE_FACTOR * (time.monotonic() - started), totals
    return totals


def _sum_days(db: sa.Connection, app_id: str) -> list[DayTotals]:
    now, columns = time.time(), daily_usage.c
    days = [billing.day_of(now - ago * 86_400) for ago in reversed(range(_DAYS))]
    totals = {day: DayTotals(day) for day in days}
    groups = columns["day", "cost_class"]
    query = sa.select(*groups, *map(sa.func.sum, columns["requests", "dollars", "without_cost"]))
    query = query.where(columns.app_id == app_id, columns.day.between(days[0], days[-1]))
    for day, cost_class, requests, dollars, without_cost in db.execute(query.group_by(*groups)):
        total = totals[day]
        if cost_class == "hosted":
            total.hosted_requests += int(requests)
            total.hosted_dollars += max(0, dollars)
            total.hosted_without_cost += int(without_cost)
        else:
            total.machine_requests += int(requests)
            total.machine_dollars += max(0, dollars)
            total.machine_without_cost += int(without_cost)
    return list(totals.values())
