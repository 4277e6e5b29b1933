"""No fragment of a deleted row stays in SQLite's files."""

import asyncio
import contextlib
import random
import re
import sqlite3

import pytest

from soba.hub import retention, tables
from soba.hub.database import Database, DatabaseUnavailable


@pytest.mark.slow
def test_rows_that_shared_pages_with_others_leave_nothing(tmp_path):
    rng, live, deleted = random.Random(0), [], set()

    def churn(db):
        for number in range(600):
            live.append(f"<{number:05}>")
            rows = [
                {"run_id": run, "seq": number * 8 + n, "data": run.encode() * rng.randint(5, 100)}
                for n, run in enumerate(rng.choices(live[-6:], k=8))
            ]
            db.execute(tables.events.insert(), rows)
            if number > 20 and rng.random() < 0.5:
                deleted.add(run := live.pop(rng.randrange(len(live))))
                retention.delete_content(db, [run])

    def leftovers():
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("hub.db*"))
        return deleted.intersection(map(bytes.decode, re.findall(rb"<\d{5}>", stored)))

    with contextlib.closing(Database(str(tmp_path / "hub.db"))) as database:
        asyncio.run(database.run(churn))
        assert leftovers()
        asyncio.run(database.overwrite_deleted())
        assert not leftovers()


@pytest.mark.slow
def test_a_reader_in_the_way_is_reported_and_erasing_can_be_repeated(tmp_path):
    async def erase(database, reader):
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        with pytest.raises(DatabaseUnavailable):
            await database.overwrite_deleted()
        reader.rollback()
        await asyncio.gather(database.overwrite_deleted(), database.overwrite_deleted())
        return await database.run(lambda db: db.exec_driver_sql("PRAGMA busy_timeout").scalar())

    with (
        contextlib.closing(Database(str(path := tmp_path / "hub.db"))) as database,
        contextlib.closing(sqlite3.connect(path)) as reader,
    ):
        assert asyncio.run(erase(database, reader)) == 30_000
        assert (tmp_path / "hub.db-wal").stat().st_size == 0
