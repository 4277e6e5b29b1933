"""The transactions that reserve a hosted request's cost and settle it. Each may commit twice.

A reservation belongs to the day on which it was made. Its replica keeps renewing its lease. If
the lease runs out, the provider may have billed the request, so all of it is charged. The row
stays, so that a replica that was only cut off can still correct the charge.
"""

import time
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from soba.core import formatting
from soba.core.budget import BudgetSpent, RequestSize
from soba.core.request_usage import RequestUsage
from soba.hub import billing, usage
from soba.hub.database import advisory_lock
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.tables import reservations

LEASE_SECONDS = 10
_BATCH_SIZE = 200
_INSERT = PreparedStatement(reservations.insert())
_REMOVE = PreparedStatement(
    reservations.delete().filter_by(id=sa.bindparam("id")).returning(reservations)
)


class ReservationRequest(Struct, frozen=True):
    """A hosted request that wants its cost reserved, and who pays for it."""

    id: str
    app_id: str
    user: str
    size: RequestSize
    model: str | None = None


def reserve(
    db: sa.Connection, request: ReservationRequest, last_try: bool
) -> int | billing.Balance:
    """Reserve a request's cost and return its output limit, or else the budget to wait for.

    Raises BudgetSpent if waiting cannot help.
    """
    advisory_lock(db, f"budget {request.app_id}")
    settle(db, request.id, None)  # in case this has committed before
    size, day = request.size, billing.current_day()
    month = day[:7]
    budgets = billing.balances(db, request.app_id, request.user, month)
    poorest = min(budgets, key=lambda budget: budget.left)
    if poorest.left <= 0:
        raise BudgetSpent(f"The {poorest.owner}'s monthly budget on this hub is spent.")
    if (wanted := size.affordable_output(poorest.left)) is None:
        raise BudgetSpent(
            f"The {poorest.owner}'s monthly budget on this hub has "
            f"{formatting.dollars(poorest.left)} left, which is too little for this request."
        )
    busiest = min(budgets, key=lambda budget: budget.available)
    if (limit := size.output_to_grant(wanted, busiest.available, last_try)) is None:
        return busiest
    _INSERT.execute(
        db,
        id=request.id,
        app_id=request.app_id,
        user_id=request.user,
        month=month,
        day=day,
        model=usage.model_name(request.model),
        dollars=size.cost(limit),
        lease=time.time() + LEASE_SECONDS,
        charged=False,
    )
    return limit


def settle(db: sa.Connection, reservation_id: str, used: RequestUsage | None) -> None:
    """Replace a reservation with its request's cost. None is a request that does not count."""
    if not (row := _REMOVE.first(db, id=reservation_id)):
        return
    if row.charged:
        _charge_in_full(db, row, -1)
    if used:
        billing.record_request(db, _usage_key(row), used)


def renew_leases(db: sa.Connection, ids: Collection[str]) -> None:
    """Note that these reservations' replica is still alive."""
    change = reservations.update().where(reservations.c.id.in_(ids))
    db.execute(change.values(lease=time.time() + LEASE_SECONDS))


def charge_expired(db: sa.Connection) -> None:
    """Charge in full one batch of the reservations whose replica has gone silent."""
    expired = reservations.select().filter_by(charged=False)
    expired = expired.where(reservations.c.lease < time.time()).order_by(reservations.c.app_id)
    for row in db.execute(expired.limit(_BATCH_SIZE).with_for_update(skip_locked=True)).all():
        db.execute(reservations.update().filter_by(id=row.id).values(charged=True))
        _charge_in_full(db, row, 1)


def _charge_in_full(db: sa.Connection, row: sa.Row[Any], count: int) -> None:
    used = RequestUsage(cost=row.dollars, estimated=True)
    billing.record_request(db, _usage_key(row), used, count)


def _usage_key(row: sa.Row[Any]) -> usage.UsageKey:
    # An earlier release stored only the month. The lease may have run into the next.
    day = row.day or billing.day_of(row.lease)
    day = day if day.startswith(row.month) else f"{row.month}-01"
    return usage.UsageKey(row.app_id, row.user_id, day, "hosted", row.model)
