"""Requests, tokens and cost by user, day, cost class and model.

Only `billing` adds to these, in the transaction in which it adds to the monthly totals.
"""

import datetime
from typing import NamedTuple

import sqlalchemy as sa

from soba.core.hub_responses import DailyUsage, UsageReport
from soba.core.request_usage import RequestUsage
from soba.core.results import Usage
from soba.hub.errors import ApiError
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.tables import daily_usage

_MAX_DAYS = 366
_MAX_TOKENS = 10**12
_MAX_MODEL_CHARACTERS = 200
_DECIMALS = 12

_TOKENS = Usage.__struct_fields__
_SUMS = [column.name for column in daily_usage.c if not column.primary_key]
_ADD = PreparedStatement(
    sa.text(
        f"INSERT INTO daily_usage ({', '.join(daily_usage.c.keys())}) "
        f"VALUES ({', '.join(f':{column.name}' for column in daily_usage.c)}) "
        "ON CONFLICT (app_id, user_id, day, cost_class, model) DO UPDATE SET "
        + ", ".join(f"{name} = daily_usage.{name} + excluded.{name}" for name in _SUMS)
    )
)


class UsageKey(NamedTuple):
    """Whose a request is, when it was made, and what served it."""

    app_id: str
    user_id: str
    day: str
    cost_class: str
    model: str | None


def model_name(model: str | None) -> str:
    """Return a model's name as it is stored. A machine may report any text."""
    name = "" if model in (None, "auto") else str(model)
    return name.replace("\0", "")[:_MAX_MODEL_CHARACTERS]


def add(db: sa.Connection, key: UsageKey, used: RequestUsage, count: int) -> None:
    """Count one request, or take it back with a `count` of -1."""
    amounts = {name: max(0, min(getattr(used.usage, name), _MAX_TOKENS)) for name in _TOKENS} | {
        "requests": 1,
        "dollars": used.cost or 0.0,
        "without_cost": int(used.cost is None),
        "without_tokens": int(used.usage == Usage()),
        "estimated": int(used.estimated),
    }
    signed = {name: amount * count for name, amount in amounts.items()}
    _ADD.execute(db, **key._asdict() | {"model": model_name(key.model)} | signed)


def report(
    db: sa.Connection,
    app_id: str,
    user: str | None,
    since: datetime.date | None,
    until: datetime.date | None,
) -> UsageReport:
    """Sum the usage of one user, or of all. The period is by default the longest up to today."""
    until = until or datetime.datetime.now(datetime.UTC).date()
    since = since or datetime.date.fromordinal(max(1, until.toordinal() - _MAX_DAYS + 1))
    if not 0 <= (until - since).days < _MAX_DAYS:
        message = f"From `since` to `until` must be 1 to {_MAX_DAYS} days."
        raise ApiError(400, "invalid_request", message)
    columns, period = daily_usage.c, (since.isoformat(), until.isoformat())
    groups = columns["day", "cost_class", "model"]
    query = (
        sa.select(*groups, *(sa.func.sum(columns[name]).label(name) for name in _SUMS))
        .where(columns.app_id == app_id, columns.requests > 0)
        .where(columns.day.between(*period), sa.true() if user is None else columns.user_id == user)
    )
    rows = db.execute(query.group_by(*groups).order_by(*groups))
    return UsageReport(list(map(_describe, rows)), *period)


def _describe(row: sa.Row[tuple[object, ...]]) -> DailyUsage:
    dollars = max(0.0, round(row.dollars, _DECIMALS))
    return DailyUsage(
        day=row.day,
        cost_class=row.cost_class,
        model=row.model or None,
        requests=int(row.requests),
        **{name: int(getattr(row, name)) for name in _TOKENS},
        cost=None if row.without_cost else dollars,
        known_cost=dollars,
        cost_estimated=row.estimated > 0,
        requests_without_tokens=int(row.without_tokens),
    )
