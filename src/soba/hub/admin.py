"""The operator's queries and updates, shared by the command line and the web pages."""

from typing import Any

import sqlalchemy as sa

from soba.hub.billing import current_month
from soba.hub.tables import apps, keys, reservations, spending


def list_apps(db: sa.Connection, only_id: str | None = None) -> list[dict[str, Any]]:
    """List the apps, oldest first, with their limits and their hosted spending this month."""
    this_month = (
        (spending.c.app_id == apps.c.id)
        & (spending.c.month == current_month())
        & (spending.c.cost_class == "hosted")
    )
    spent = sa.func.coalesce(spending.c.dollars, 0).label("spent")
    reserved = sa.select(sa.func.coalesce(sa.func.sum(reservations.c.dollars), 0)).where(
        reservations.c.app_id == apps.c.id,
        reservations.c.month == current_month(),
        ~reservations.c.charged,
    )
    query = sa.select(
        *(apps.c.id, apps.c.name, apps.c.monthly_budget, spent, apps.c.rate_limit),
        *(apps.c.user_budget, reserved.label("reserved")),
    ).where(sa.true() if only_id is None else apps.c.id == only_id)
    return [
        dict(row)
        for row in db.execute(
            query.outerjoin(spending, this_month).order_by(apps.c.created)
        ).mappings()
    ]


def list_keys(db: sa.Connection, app_id: str) -> list[dict[str, Any]]:
    """List the ids and dates of an app's keys, including revoked ones."""
    found = db.execute(keys.select().filter_by(app_id=app_id).order_by(keys.c.created))
    return [
        {
            "id": key.id,
            "created_at": int(key.created),
            "revoked_at": key.revoked and int(key.revoked),
            "prefix": key.prefix,
            "last_used_at": key.last_used and int(key.last_used),
        }
        for key in found
    ]


def set_limits(
    db: sa.Connection, app_id: str, budget: float | None, rate_limit: int | None
) -> None:
    """Change an app's monthly budget and rate limit. None leaves a value as it is."""
    given = {"monthly_budget": budget, "rate_limit": rate_limit}
    if changes := {name: value for name, value in given.items() if value is not None}:
        db.execute(apps.update().filter_by(id=app_id).values(**changes))


def set_user_budget(db: sa.Connection, app_id: str, budget: float | None) -> None:
    """Set what each of an app's users may spend in a month. None removes the limit."""
    db.execute(apps.update().filter_by(id=app_id).values(user_budget=budget))
