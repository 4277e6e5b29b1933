"""Copies a hub's SQLite database into PostgreSQL, for `soba hub move`."""

import contextlib

import sqlalchemy as sa

from soba.core.errors import ConfigError
from soba.hub.database import Database, advisory_lock, driver_message, relax_timeouts
from soba.hub.tables import metadata, providers

_BATCH_ROWS = 500
_BATCH_BYTES = 8 << 20


def copy_to_postgresql(source: Database, address: str) -> dict[str, int]:
    """Copy every row or none, leaving the source unchanged. Return each table's row count."""
    with contextlib.closing(Database(address)) as target, source.engine.connect() as old:
        _lock_exclusively(old)
        try:
            with target.engine.begin() as new:
                relax_timeouts(new)
                advisory_lock(new, "move")
                tables = metadata.sorted_tables
                # A replica that has been started on the new database has left rows only in these.
                filled = (table for table in tables if table.name not in ("tickets", "providers"))
                if any(new.execute(table.select().limit(1)).first() for table in filled):
                    raise ConfigError("That PostgreSQL database holds a hub already.")
                advisory_lock(new, "providers")
                new.execute(providers.delete())
                return {table.name: _copy_table(table, old, new) for table in tables}
        except sa.exc.DBAPIError as error:
            raise ConfigError(f"Nothing was moved: {driver_message(error)}.") from error


def _lock_exclusively(db: sa.Connection) -> None:
    """Lock the SQLite file, since whatever a running hub wrote after the copy would be lost."""
    for pragma in ("busy_timeout=0", "locking_mode=EXCLUSIVE"):
        db.connection.cursor().execute(f"PRAGMA {pragma}")
    try:
        db.begin()
    except sa.exc.OperationalError as error:
        raise ConfigError("The SQLite database is in use. Stop the hub first.") from error


def _copy_table(table: sa.Table, old: sa.Connection, new: sa.Connection) -> int:
    count, size, rows = 0, 0, []
    for row in old.execute(table.select()).mappings():
        rows.append(dict(row))
        count += 1
        size += sum(len(value) for value in row.values() if isinstance(value, bytes))
        if len(rows) == _BATCH_ROWS or size > _BATCH_BYTES:
            new.execute(table.insert(), rows)
            size, rows = 0, []
    if rows:
        new.execute(table.insert(), rows)
    return count
