"""Moving a hub from SQLite into PostgreSQL."""

import contextlib

import sqlalchemy as sa

from soba.core.errors import ConfigError
from soba.hub.database import Database, cause_of, take_turn, without_limits
from soba.hub.tables import metadata

_ROWS_AT_ONCE = 500
_BYTES_AT_ONCE = 8 << 20


def move(source: Database, address: str) -> dict[str, int]:
    """Copy every row or none, and leave the source as it is. Returns each table's count."""
    with contextlib.closing(Database(address)) as target, source.engine.connect() as old:
        _have_alone(old)
        try:
            with target.engine.begin() as new:
                without_limits(new)
                take_turn(new, "move")
                tables = metadata.sorted_tables
                # A replica that has been started on the new database has left only a sign-in link.
                filled = (table for table in tables if table.name != "tickets")
                if any(new.execute(table.select().limit(1)).first() for table in filled):
                    raise ConfigError("That PostgreSQL database holds a hub already.")
                return {table.name: _copy(table, old, new) for table in tables}
        except sa.exc.DBAPIError as error:
            raise ConfigError(f"Nothing was moved: {cause_of(error)}.") from error


def _have_alone(db: sa.Connection) -> None:
    """What a running hub wrote after the copy would be left behind."""
    for pragma in ("busy_timeout=0", "locking_mode=EXCLUSIVE"):
        db.connection.cursor().execute(f"PRAGMA {pragma}")
    try:
        db.begin()
    except sa.exc.OperationalError as error:
        raise ConfigError("The SQLite database is in use. Stop the hub first.") from error


def _copy(table: sa.Table, old: sa.Connection, new: sa.Connection) -> int:
    count, size, rows = 0, 0, []
    for row in old.execute(table.select()).mappings():
        rows.append(dict(row))
        count += 1
        size += sum(len(value) for value in row.values() if isinstance(value, bytes))
        if len(rows) == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
            new.execute(table.insert(), rows)
            size, rows = 0, []
    if rows:
        new.execute(table.insert(), rows)
    return count
