"""Monthly spending, and what is left of an app's and a user's budgets for hosted runtimes."""

import time

import sqlalchemy as sa
from msgspec import Struct

from soba.core.budget import MIN_OUTPUT_TOKENS
from soba.core.offers import MachineOffers, RuntimeOffer, UnavailableRuntime
from soba.core.results import Usage
from soba.hub.tables import apps, reservations, spending, user_spending

_DECIMALS = 12
"""Sums are rounded, or ten requests of $0.10 would not fit in $1."""


class Balance(Struct, frozen=True):
    """One budget's state in a month, in dollars."""

    user: str | None
    """Whose budget it is. None is the app's."""
    left: float
    """What has not been spent, including what is reserved."""
    reserved: float
    """What requests in flight have set aside."""

    @property
    def available(self) -> float:
        """What a new request can reserve now."""
        return round(self.left - self.reserved, _DECIMALS)

    @property
    def owner(self) -> str:
        """Whose budget it is, for a message."""
        return "app" if self.user is None else "user"


def month_of(seconds: float) -> str:
    """Return the billing month of a Unix time, as `YYYY-MM` in UTC."""
    return time.strftime("%Y-%m", time.gmtime(seconds))


def current_month() -> str:
    """Return the present billing month."""
    return month_of(time.time())


_ADD_SPENDING = sa.text(
    "INSERT INTO spending (app_id, month, cost_class, dollars, requests) "
    "VALUES (:app, :month, :cost_class, :dollars, :requests) "
    "ON CONFLICT (app_id, month, cost_class) DO UPDATE "
    "SET dollars = spending.dollars + excluded.dollars, "
    "requests = spending.requests + excluded.requests"
)
_ADD_USER_SPENDING = sa.text(
    "INSERT INTO user_spending (app_id, month, user_id, dollars) "
    "VALUES (:app, :month, :user, :dollars) "
    "ON CONFLICT (app_id, month, user_id) DO UPDATE "
    "SET dollars = user_spending.dollars + excluded.dollars"
)


def _total(table: sa.Table, **where: object) -> sa.ScalarSelect[float]:
    dollars = sa.select(sa.func.coalesce(sa.func.sum(table.c.dollars), 0)).select_from(table)
    this_month = dollars.filter_by(app_id=sa.bindparam("app"), month=sa.bindparam("month"))
    return this_month.filter_by(**where).scalar_subquery()


# One statement, so that a request that is being settled is seen as either reserved or spent.
_BALANCES = sa.select(
    apps.c.monthly_budget - _total(spending, cost_class="hosted"),
    _total(reservations, charged=False),
    apps.c.user_budget - _total(user_spending, user_id=sa.bindparam("user")),
    _total(reservations, charged=False, user_id=sa.bindparam("user")),
).where(apps.c.id == sa.bindparam("app"))


def record_request(db: sa.Connection, app_id: str, cost_class: str, dollars: float) -> None:
    """Add one model request on a machine, and its cost, to an app's totals for this month."""
    totals = {"app": app_id, "month": current_month(), "cost_class": cost_class}
    db.execute(_ADD_SPENDING, totals | {"dollars": dollars, "requests": 1})


def add_hosted_spending(
    db: sa.Connection, app_id: str, user: str, month: str, dollars: float, requests: int
) -> None:
    """Add to an app's and a user's hosted totals. Negative amounts correct an earlier charge."""
    added = {"app": app_id, "month": month, "dollars": dollars}
    db.execute(_ADD_SPENDING, added | {"cost_class": "hosted", "requests": requests})
    db.execute(_ADD_USER_SPENDING, added | {"user": user})


def balances(db: sa.Connection, app_id: str, user: str, month: str) -> list[Balance]:
    """Return the app's balance and, if the app has a budget for each user, this user's."""
    row = db.execute(_BALANCES, {"app": app_id, "user": user, "month": month}).one()
    return [
        Balance(owner, round(left, _DECIMALS), reserved)
        for owner, left, reserved in ((None, *row[:2]), (user, *row[2:]))
        if left is not None
    ]


def affordable_offers(
    db: sa.Connection, app_id: str, user: str, hosted: MachineOffers
) -> MachineOffers:
    """Withhold the hosted offers that a budget can no longer pay for, and name that budget.

    Reserved dollars count as left, as most of them come back within seconds.
    """
    budgets = balances(db, app_id, user, current_month())
    offers, withheld = [], list(hosted.withheld)
    for offer in hosted.offers:
        least = _least_cost(offer)
        if spent := next((one for one in budgets if one.left <= 0 or one.left < least), None):
            reason = f"The {spent.owner} has no budget left."
            flag = "--monthly-budget" if spent.user is None else "--user-budget"
            fix = f"ask the hub's operator to raise the app's {flag}"
            withheld.append(UnavailableRuntime(offer.id, reason, fix))
        else:
            offers.append(offer)
    return MachineOffers(tuple(offers), tuple(withheld))


def _least_cost(offer: RuntimeOffer) -> float:
    """What the smallest request to an offer's cheapest model reserves."""
    smallest = Usage(MIN_OUTPUT_TOKENS, MIN_OUTPUT_TOKENS)
    return min((model.pricing.cost(smallest) for model in offer.models if model.pricing), default=0)
