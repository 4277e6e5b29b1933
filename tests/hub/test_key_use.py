"""What the hub records of a key, so that its operator can tell it from the others."""

import contextlib

import pytest

from soba.hub import accounts, admin
from soba.hub.database import Database
from soba.hub.errors import ApiError
from soba.hub.tables import keys


async def test_a_keys_use_is_written_at_first_and_then_seldom(tmp_path, storage):
    with contextlib.closing(Database(storage.get("database", str(tmp_path / "hub.db")))) as db:

        async def use():
            await db.run_autocommit(lambda one: accounts.authenticate(one, app.key))

        async def stored():
            return await db.run(lambda one: one.execute(keys.select()).one())

        async def change(**values):
            await db.run(lambda one: one.execute(keys.update().values(**values)))

        app = await db.run(admin.create_app, "Shop")
        await change(prefix=None)  # as an earlier release left it
        assert (await stored()).last_used is None
        await use()
        first = await stored()
        assert first.prefix == app.key[:9] and first.last_used >= first.created
        await change(last_used=first.last_used + 10)
        await use()
        assert (await stored()).last_used == first.last_used + 10

        await change(last_used=first.last_used - 60)
        await db.run(admin.set_limits, app.id, None, 0)
        with pytest.raises(ApiError, match="requests a minute"):
            await use()
        assert (await stored()).last_used >= first.last_used
