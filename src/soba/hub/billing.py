"""Monthly spending, and what is left of an app's and a user's budgets for hosted runtimes."""

import time
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.budget import MIN_OUTPUT_TOKENS
from soba.core.models import FREE
from soba.core.offers import MachineOffers, RuntimeOffer, UnavailableRuntime
from soba.core.request_usage import RequestUsage
from soba.core.results import Usage
from soba.hub import usage
from soba.hub.ending_causes import Ending
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.runs import RunRow
from soba.hub.tables import apps, reservations, spending, user_spending
from soba.hub.usage import UsageKey

_MAX_COST = 1e6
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

    @property
    def spent_cause(self) -> str:
        """The cause of an ending for which this budget has too little left."""
        return "app_budget" if self.user is None else "user_budget"


class WithheldProvider(UnavailableRuntime, frozen=True):
    """A hosted provider that cannot serve. Its `reason` and `fix` are fit to show to an app."""

    ending: Ending


def month_of(seconds: float) -> str:
    """Return the billing month of a Unix time, as `YYYY-MM` in UTC."""
    return time.strftime("%Y-%m", time.gmtime(seconds))


def day_of(seconds: float) -> str:
    """Return the day of a Unix time, as `YYYY-MM-DD` in UTC."""
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))


def current_day() -> str:
    """Return the present day, whose first seven characters are the billing month."""
    return day_of(time.time())


def current_month() -> str:
    """Return the present billing month."""
    return current_day()[:7]


_ADD_SPENDING = PreparedStatement(
    sa.text(
        "INSERT INTO spending (app_id, month, cost_class, dollars, requests) "
        "VALUES (:app, :month, :cost_class, :dollars, :requests) "
        "ON CONFLICT (app_id, month, cost_class) DO UPDATE "
        "SET dollars = spending.dollars + excluded.dollars, "
        "requests = spending.requests + excluded.requests"
    )
)
_ADD_USER_SPENDING = PreparedStatement(
    sa.text(
        "INSERT INTO user_spending (app_id, month, user_id, dollars) "
        "VALUES (:app, :month, :user, :dollars) "
        "ON CONFLICT (app_id, month, user_id) DO UPDATE "
        "SET dollars = user_spending.dollars + excluded.dollars"
    )
)
_MARK_COUNTED = PreparedStatement(
    sa.text(
        "INSERT INTO counted_completions (id, created) VALUES (:id, :now) ON CONFLICT DO NOTHING "
        "RETURNING id"
    )
)


def _total(table: sa.Table, **where: object) -> sa.ScalarSelect[float]:
    dollars = sa.select(sa.func.coalesce(sa.func.sum(table.c.dollars), 0)).select_from(table)
    this_month = dollars.filter_by(app_id=sa.bindparam("app"), month=sa.bindparam("month"))
    return this_month.filter_by(**where).scalar_subquery()


# One statement, so that a request that is being settled is seen as either reserved or spent.
_BALANCES = PreparedStatement(
    sa.select(
        apps.c.monthly_budget - _total(spending, cost_class="hosted"),
        _total(reservations, charged=False),
        apps.c.user_budget - _total(user_spending, user_id=sa.bindparam("user")),
        _total(reservations, charged=False, user_id=sa.bindparam("user")),
    ).where(apps.c.id == sa.bindparam("app"))
)


def is_counted(used: RequestUsage, *, answered: bool) -> bool:
    """Whether a request counts: the model answered it, at least in part, or it may be billed."""
    return answered or used != RequestUsage(cost=0.0)


def record_request(db: sa.Connection, key: UsageKey, used: RequestUsage, count: int = 1) -> None:
    """Add one model request to its app's and its user's totals. A `count` of -1 takes it back."""
    if used.cost is not None:
        used = replace(used, cost=max(0, min(used.cost, _MAX_COST)))
    added = {"app": key.app_id, "month": key.day[:7], "dollars": (used.cost or 0.0) * count}
    _ADD_SPENDING.execute(db, **added, cost_class=key.cost_class, requests=count)
    if key.cost_class == "hosted":
        _ADD_USER_SPENDING.execute(db, **added, user=key.user_id)
    usage.add(db, key, used, count)


def record_usage_event(
    db: sa.Connection, run: RunRow, event: dict[str, Any], changes: dict[str, Any]
) -> None:
    """Count the request of a `usage` event from a run's machine, today.

    `changes` are those that earlier events have made to the run's row since it was read.
    """
    cost_class, model = changes.get("cost_class", run.cost_class), changes.get("model", run.model)
    try:
        used = msgspec.convert(event, RequestUsage)
    except ValueError:  # a machine's events are not checked, except for their cost
        used = RequestUsage(cost=event.get("cost"))
    record_request(db, UsageKey(run.app_id, run.user_id, current_day(), cost_class, model), used)


def record_completion(
    db: sa.Connection, completion_id: str, key: UsageKey, used: RequestUsage
) -> None:
    """Count a completion on a machine, once however often this is committed."""
    if _MARK_COUNTED.first(db, id=completion_id, now=time.time()):
        record_request(db, key, used)


def balances(db: sa.Connection, app_id: str, user: str, month: str) -> list[Balance]:
    """Return the app's balance and, if the app has a budget for each user, this user's."""
    row = _BALANCES.first(db, app=app_id, user=user, month=month)
    app_left, app_reserved, user_left, user_reserved = row
    return [
        Balance(owner, round(left, _DECIMALS), reserved)
        for owner, left, reserved in (
            (None, app_left, app_reserved),
            (user, user_left, user_reserved),
        )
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
        if spent := next((one for one in budgets if not _pays_for(one.left, offer)), None):
            reason = f"The {spent.owner} has no budget left."
            flag = "--monthly-budget" if spent.user is None else "--user-budget"
            fix = f"ask the hub's operator to raise the app's {flag}"
            withheld.append(WithheldProvider(offer.id, reason, fix, Ending(spent.spent_cause)))
        else:
            offers.append(offer)
    return MachineOffers(tuple(offers), tuple(withheld))


def _pays_for(dollars: float, offer: RuntimeOffer) -> bool:
    """Whether `dollars` covers the smallest request to any of an offer's priced models."""
    smallest = Usage(MIN_OUTPUT_TOKENS, MIN_OUTPUT_TOKENS)
    prices = [model.pricing for model in offer.models if model.pricing] or [FREE]
    return dollars > 0 and any(price.cost(smallest) <= dollars for price in prices)
