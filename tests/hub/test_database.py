"""Transactions and prepared statements, which must behave alike on SQLite and PostgreSQL."""

import asyncio
import contextlib
import sqlite3

import pytest
import sqlalchemy as sa

from soba.hub import admin
from soba.hub.database import Database, DatabaseUnavailable
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.tables import apps

RENAME = PreparedStatement(apps.update().values(name=sa.bindparam("to")))
NAMES = PreparedStatement(sa.select(apps.c.name).order_by(apps.c.name))


def opened(tmp_path, storage):
    return contextlib.closing(Database(storage.get("database") or str(tmp_path / "hub.db")))


def test_a_prepared_statement_gives_what_sqlalchemy_would(tmp_path, storage):
    query = (
        sa.select(apps.c.name, apps.c.monthly_budget * 2, apps.c.user_budget)
        .where(apps.c.name != sa.bindparam("other"), apps.c.rate_limit > 1)
        .order_by(apps.c.name)
        .limit(2)
    )
    prepared = PreparedStatement(query)
    with opened(tmp_path, storage) as database, database.engine.begin() as db:
        assert prepared.first(db, other="b") is None
        for limit, name in enumerate(("a", "b", "c'; --", "d", "e"), 1):
            admin.create_app(db, name, 1.5, rate_limit=limit)
        rows = prepared.execute(db, other="b")
        assert rows == db.execute(query, {"other": "b"}).all()
        assert rows == [("c'; --", 3.0, None), ("d", 3.0, None)] and rows[1].name == "d"
        with pytest.raises(sa.exc.StatementError, match="other"):
            prepared.execute(db)


def test_a_failed_transaction_is_undone_and_wakes_no_listener(tmp_path, storage):
    heard = []

    def rename(db, *names):
        db.info["renamed"] = True
        for name in names:
            RENAME.execute(db, to=name)

    async def scenario(database):
        database.on_commit("renamed", lambda: heard.append(True))
        await database.run(admin.create_app, "Shop")
        await database.run(rename, "Store")
        assert await database.run(NAMES.execute) == [("Store",)] and heard == [True]
        with pytest.raises(sa.exc.IntegrityError) as raised:
            await database.run(rename, "Secret", None)
        assert "parameters: " not in str(raised.value) and heard == [True]
        assert await database.run(NAMES.execute) == [("Store",)]

    with opened(tmp_path, storage) as database:
        asyncio.run(scenario(database))


def test_lower_knows_every_script_and_null(tmp_path):
    with opened(tmp_path, {}) as database, database.engine.begin() as db:
        assert db.execute(sa.text("SELECT lower('ÉЖ'), lower(NULL)")).one() == ("éж", None)


def test_a_locked_sqlite_file_is_unavailable_until_it_is_free(tmp_path):
    async def scenario(database, other):
        await database.run(admin.create_app, "Shop")
        await database.run(lambda db: db.exec_driver_sql("PRAGMA busy_timeout=0").close())
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseUnavailable):
            await database.run(RENAME.execute, to="Lost")
        other.execute("UPDATE apps SET name = 'Store'")
        other.commit()
        assert await database.run(NAMES.execute) == [("Store",)]

    with (
        opened(tmp_path, {}) as database,
        contextlib.closing(sqlite3.connect(tmp_path / "hub.db")) as other,
    ):
        asyncio.run(scenario(database, other))
