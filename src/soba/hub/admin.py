"""The operator's queries and updates, shared by the command line and the web pages."""

import time
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from soba.hub import accounts
from soba.hub.billing import current_month
from soba.hub.errors import ApiError
from soba.hub.tables import apps, keys, reservations, spending

_MAX_NAME_CHARACTERS = 200


class NewApp(Struct, frozen=True):
    """An app that has just been created, with its first key."""

    id: str
    key: str
    key_id: str
    name_is_taken: bool
    """Whether another app has the same name, so that commands need this one's id."""


def create_app(
    db: sa.Connection,
    name: str,
    monthly_budget: float = 0,
    user_budget: float | None = None,
    rate_limit: int | None = None,
) -> NewApp:
    """Create an app and its first key. Raises ApiError if the name is not valid."""
    if not (name.strip() and name.isprintable()) or len(name) > _MAX_NAME_CHARACTERS:
        message = f"An app's name is 1 to {_MAX_NAME_CHARACTERS} characters that can be printed."
        raise ApiError(400, "invalid_request", message)
    name_is_taken = db.scalar(sa.select(apps.c.id).filter_by(name=name).limit(1)) is not None
    app_id = accounts.new_id("app")
    db.execute(
        apps.insert().values(
            id=app_id,
            name=name,
            monthly_budget=monthly_budget,
            user_budget=user_budget,
            rate_limit=rate_limit or accounts.DEFAULT_RATE_LIMIT,
            rate_minute=0,
            rate_count=0,
            created=time.time(),
        )
    )
    key_id, key = accounts.create_key(db, app_id)
    return NewApp(app_id, key, key_id, name_is_taken)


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
    """List the ids, prefixes and dates of an app's keys, including revoked ones."""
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
