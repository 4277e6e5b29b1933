"""The reservation transactions when they commit twice, or a month ends between them."""

import contextlib
import datetime
import json

import pytest
import sqlalchemy as sa

from soba.cli.hub import main
from soba.core.budget import RequestSize
from soba.core.models import Pricing
from soba.core.request_usage import RequestUsage
from soba.core.results import Usage
from soba.hub import admin, billing, reservations, tables, usage
from soba.hub.database import Database


@pytest.fixture
def db(tmp_path, storage):
    address = storage.get("database") or str(tmp_path / "hub.db")
    with contextlib.closing(Database(address)) as database, database.engine.begin() as connection:
        yield connection


def request(app_id, name, max_output):
    return reservations.ReservationRequest(
        name, app_id, "ann", RequestSize(Pricing(0, 10), 0, max_output)
    )


def spending(db):
    columns = tables.spending.c
    query = sa.select(columns.month, columns.dollars, columns.requests).order_by(columns.month)
    return [(month, round(dollars, 9), count) for month, dollars, count in db.execute(query)]


def daily(db, app_id):
    rows = usage.report(db, app_id, "ann", None, datetime.date(2030, 3, 1)).data
    fields = "day requests cost cost_estimated input_tokens requests_without_tokens"
    return [tuple(getattr(row, name) for name in fields.split()) for row in rows]


def test_a_completion_on_a_machine_counts_once_if_it_commits_twice(db):
    key = usage.UsageKey("app", "ann", "2030-01-31", "own-key", "model")
    for _ in range(2):
        billing.record_completion(db, "cmp_1", key, RequestUsage(Usage(7, 3), 0.5))
    assert spending(db) == [("2030-01", 0.5, 1)]
    assert daily(db, "app") == [("2030-01-31", 1, 0.5, False, 7, 0)]


def test_each_step_may_commit_twice_and_belongs_to_the_month_of_its_start(db, monkeypatch):
    app_id = admin.create_app(db, "Shop", 1).id
    monkeypatch.setattr(billing, "current_day", lambda: "2030-01-31")
    monkeypatch.setattr(reservations, "LEASE_SECONDS", -1)
    for _ in range(2):
        assert reservations.reserve(db, request(app_id, "old", 80_000), False) == 80_000
    monkeypatch.setattr(billing, "current_day", lambda: "2030-02-01")
    assert reservations.reserve(db, request(app_id, "new", 100_000), False) == 100_000
    reservations.settle(db, "new", None)
    for _ in range(2):
        reservations.charge_expired(db)
        assert spending(db) == [("2030-01", 0.8, 1)]
        assert daily(db, app_id) == [("2030-01-31", 1, 0.8, True, 0, 1)]
    for _ in range(2):
        reservations.settle(db, "old", RequestUsage(Usage(7, 3), 0.25))
        assert spending(db) == [("2030-01", 0.25, 1)]
        assert daily(db, app_id) == [("2030-01-31", 1, 0.25, False, 7, 0)]
    assert db.scalar(sa.select(tables.user_spending.c.dollars)) == pytest.approx(0.25)


def test_reserved_dollars_lower_a_limit_only_to_what_is_useful(db):
    app_id = admin.create_app(db, "Shop", 1).id

    def reserve(name, max_output, last_try=False):
        return reservations.reserve(db, request(app_id, name, max_output), last_try)

    assert [reserve("a", 60_000), reserve("b", 60_000)] == [60_000, 40_000]
    reservations.settle(db, "b", RequestUsage(cost=0.38))
    assert reserve("c", 60_000).owner == "app"
    assert reserve("c", 60_000, last_try=True) == 2000
    reservations.settle(db, "c", RequestUsage(cost=0.015))
    assert reserve("d", 60_000, last_try=True).owner == "app"
    assert reserve("d", 500) == 500


def test_the_table_of_apps_shows_a_user_budget_once_there_is_one(home, capsys):
    def printed(*words):
        assert main(["app", *words]) == 0
        return capsys.readouterr().out

    printed("create", "Shop")
    assert "USER_BUDGET" not in printed("list")
    assert printed("set", "Shop", "--user-budget", "0").split()[-1] == "$0.00"
    assert json.loads(printed("list", "--json"))[0]["user_budget"] == 0
