"""Each app's monthly spending, and what is left of its budget for the hub's own providers."""

import time

import sqlalchemy as sa

from soba.hub.tables import apps, spending


def current_month() -> str:
    """Return the billing month, as `YYYY-MM` in UTC."""
    return time.strftime("%Y-%m", time.gmtime())


_ADD_SPENDING = sa.text(
    "INSERT INTO spending (app_id, month, cost_class, dollars, requests) "
    "VALUES (:app, :month, :cost_class, :dollars, 1) "
    "ON CONFLICT (app_id, month, cost_class) DO UPDATE "
    "SET dollars = spending.dollars + excluded.dollars, requests = spending.requests + 1"
)
_HOSTED_SPENDING = sa.select(spending.c.dollars).filter_by(
    app_id=sa.bindparam("app"), month=sa.bindparam("month"), cost_class="hosted"
)
_BUDGET_LEFT = sa.select(
    apps.c.monthly_budget - sa.func.coalesce(_HOSTED_SPENDING.scalar_subquery(), 0)
).where(apps.c.id == sa.bindparam("app"))


def record_request(db: sa.Connection, app_id: str, cost_class: str, dollars: float) -> None:
    """Add one model request and its cost to an app's totals for this month."""
    db.execute(
        _ADD_SPENDING,
        {"app": app_id, "month": current_month(), "cost_class": cost_class, "dollars": dollars},
    )


def budget_left(db: sa.Connection, app_id: str) -> float:
    """Return the dollars that an app may still spend on the hub's providers this month."""
    return float(db.scalar(_BUDGET_LEFT, {"app": app_id, "month": current_month()}) or 0)
