"""Removes the bytes of deleted rows from a SQLite database's files.

`secure_delete` zeroes a row where it lies. That leaves the older versions of its page in the
write-ahead log, and the stale copies that rebalancing has left in the unused middle of other pages.
"""

import contextlib
import sqlite3

import sqlalchemy as sa

_MAX_VACUUM_BYTES = 8 << 20
"""Only VACUUM removes the stale copies. It rewrites all the data, and the hub waits meanwhile."""
_BUSY_MILLISECONDS = 500
"""The hub also waits while this does, and a backup may read for minutes."""
_USED_BYTES = (
    "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


def overwrite_deleted(engine: sa.Engine) -> bool:
    """Rewrite a small database, and empty the log. False if another process is in the way."""
    # The driver's own connection, as neither statement can run in a transaction.
    with contextlib.closing(engine.raw_connection()) as connection:
        cursor = connection.cursor()
        cursor.execute("PRAGMA busy_timeout")
        usual_timeout = cursor.fetchall()[0][0]
        try:
            cursor.execute(f"PRAGMA busy_timeout={_BUSY_MILLISECONDS}")
            cursor.execute(_USED_BYTES)
            if cursor.fetchall()[0][0] <= _MAX_VACUUM_BYTES:
                cursor.execute("PRAGMA temp_store=MEMORY")
                cursor.execute("VACUUM")
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return not cursor.fetchall()[0][0]
        except sqlite3.OperationalError:
            return False
        finally:
            cursor.execute(f"PRAGMA busy_timeout={usual_timeout}")
