"""The operator's pages: apps with their health, limits and keys. They show no run's content."""

from typing import Annotated, Any

import sqlalchemy as sa
from msgspec import Meta
from starlette.responses import Response

from soba.core.text import escape_control_characters
from soba.hub import accounts, admin, billing, health, tables, webhook_settings
from soba.hub.errors import ApiError, not_found
from soba.hub.http import validate
from soba.hub.pages import machine_list, usage_chart
from soba.hub.pages.page_request import PageRequest
from soba.hub.pages.paging import PageNumber, page_of

_Dollars = Annotated[float, Meta(ge=0, le=1e9)]
_RateLimit = Annotated[int, Meta(ge=1, lt=2**31)]


async def list_apps(page: PageRequest) -> Response:
    """Show the hub's providers, and its apps with their problems."""
    words, number = page.search.casefold().split(), page.query("page", PageNumber, 1)

    def load(db: sa.Connection) -> dict[str, Any]:
        matching = [
            app
            for app in admin.list_apps(db)
            if all(word in f"{app['name']} {app['id']}".casefold() for word in words)
        ]
        apps = page_of(matching, number)
        for app in apps.items:
            app |= _health_of(db, app["id"])
        return {"apps": apps, "providers": health.provider_states(db)}

    return await page.render("apps", **await page.hub.db.run(load))


async def show_app(page: PageRequest) -> Response:
    """Show one app: its health first, and then its usage, limits and keys."""

    def load(db: sa.Connection) -> dict[str, Any]:
        app = _find_app(db, page.path["app"])
        spent = tables.spending.select().filter_by(app_id=app["id"], month=billing.current_month())
        return {
            "app": app | _health_of(db, app["id"]),
            "providers": health.provider_states(db),
            "withheld": machine_list.withheld_runtimes(db, app["id"]),
            "days": usage_chart.daily_totals(db, app["id"]),
            "spending": db.execute(spent.order_by(tables.spending.c.cost_class)).all(),
            "keys": admin.list_keys(db, app["id"]),
        }

    return await page.render("app", **await page.hub.db.run(load))


async def create_app(page: PageRequest) -> Response:
    """Create an app, and show its key once."""
    name = page.form.get("name", "").strip()
    budget = _dollars(page, "monthly_budget", "The monthly budget") or 0
    new = await page.hub.db.run(admin.create_app, name, budget)
    return await page.render(
        "new_key",
        app={"id": new.id, "name": name},
        key=new.key,
        key_id=new.key_id,
        name_is_taken=new.name_is_taken,
    )


async def set_limits(page: PageRequest) -> Response:
    """Save an app's budgets and its rate limit."""
    budget = _dollars(page, "monthly_budget", "The monthly budget") or 0
    user_budget = _dollars(page, "user_budget", "The budget for each user")
    rate_limit = _number(page, "rate_limit", _RateLimit, "The rate limit must be 1 or more.")

    def save(db: sa.Connection) -> dict[str, Any]:
        app = _find_app(db, page.path["app"])
        admin.set_limits(db, app["id"], budget, rate_limit)
        admin.set_user_budget(db, app["id"], user_budget)
        return app

    app = await page.hub.db.run(save)
    notice = f"Saved the limits of {escape_control_characters(app['name'])}."
    return page.done(notice, f"/apps/{app['id']}")


async def create_key(page: PageRequest) -> Response:
    """Give an app another key, and show it once."""
    app = await page.hub.db.run(_find_app, page.path["app"])
    key_id, key = await page.hub.db.run(accounts.create_key, app["id"])
    return await page.render("new_key", app=app, key=key, key_id=key_id, name_is_taken=False)


async def confirm_revoke_key(page: PageRequest) -> Response:
    """Name a key and its app, and ask whether to revoke it."""

    def load(db: sa.Connection) -> dict[str, Any]:
        owner = sa.select(tables.keys.c.app_id).filter_by(id=page.path["id"], revoked=None)
        if not (app_id := db.scalar(owner)):
            raise not_found("key in use")
        keys = admin.list_keys(db, app_id)
        return {
            "app": _find_app(db, app_id),
            "key": next(key for key in keys if key["id"] == page.path["id"]),
            "is_last": sum(not key["revoked_at"] for key in keys) == 1,
        }

    return await page.render("revoke_key", **await page.hub.db.run(load))


async def revoke_key(page: PageRequest) -> Response:
    """Revoke a key."""
    app_id = await page.hub.db.run(accounts.revoke_key, page.path["id"])
    return page.done(f"Revoked the key {page.path['id']}.", f"/apps/{app_id}")


def _find_app(db: sa.Connection, app_id: str) -> dict[str, Any]:
    if found := admin.list_apps(db, app_id):
        return found[0]
    raise not_found("app")


def _health_of(db: sa.Connection, app_id: str) -> dict[str, Any]:
    return webhook_settings.describe(db, app_id) | {
        "endings": health.recent_endings(db, app_id),
        "machines": machine_list.count_machines(db, tables.machines.c.app_id == app_id),
    }


def _dollars(page: PageRequest, field: str, label: str) -> float | None:
    problem = f"{label} must be a number of dollars from 0 to a billion."
    dollars: float | None = _number(page, field, _Dollars, problem)
    return dollars


def _number(page: PageRequest, field: str, kind: Any, problem: str) -> Any:
    """Return a form's number as `kind`, or None if it was left empty."""
    if not (text := page.form.get(field, "").strip()):
        return None
    try:
        return validate(float(text), kind, field)
    except (ValueError, ApiError):
        raise ApiError(400, "invalid_request", problem) from None
