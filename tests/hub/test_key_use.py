"""What the hub records of a key, so that its operator can tell it from the others."""

import contextlib

import pytest

from soba.hub import accounts, admin
from soba.hub.database import Database
from soba.hub.errors import ApiError
from soba.hub.tables import keys


def test_a_keys_use_is_written_at_first_and_then_seldom(tmp_path, storage):
    address = storage.get("database", str(tmp_path / "hub.db"))
    with contextlib.closing(Database(address)) as database:

        def transact(work, *arguments, **keywords):
            with database.engine.begin() as db:
                return work(db, *arguments, **keywords)

        def use():
            transact(accounts.authenticate, app.key)
            return stored()

        def stored():
            return transact(lambda db: db.execute(keys.select()).one())

        def change(**values):
            transact(lambda db: db.execute(keys.update().values(**values)))

        app = transact(admin.create_app, "Shop")
        change(prefix=None)  # as an earlier release left it
        assert stored().last_used is None
        first = use()
        assert first.prefix == app.key[:9] and first.last_used >= first.created
        change(last_used=first.last_used + 10)
        assert use().last_used == first.last_used + 10

        change(last_used=first.last_used - 60)
        transact(admin.set_limits, app.id, None, 0)
        with pytest.raises(ApiError, match="requests a minute"):
            use()
        assert stored().last_used >= first.last_used
