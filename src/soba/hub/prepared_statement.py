"""Statements that every request to a model runs, so are built and compiled only once.

SQLAlchemy takes several times as long to run a statement as SQLite does, so on SQLite these go
straight to the driver. PostgreSQL keeps SQLAlchemy's handling of types and of lost connections.
"""

import collections
import functools
import sqlite3
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite


class PreparedStatement:
    """A statement whose values are named with `sa.bindparam`, and are each a number, text or bytes.

    A row has its columns by position and by name. On SQLite, a boolean in it is 0 or 1.
    """

    def __init__(
        self, statement: sa.Select[Any] | sa.CompoundSelect[Any] | sa.UpdateBase | sa.TextClause
    ) -> None:
        self._statement = statement
        self._row_type: Any = None

    def execute(self, db: sa.Connection, **values: object) -> Sequence[Any]:
        """Run the statement in the connection's transaction, and return its rows."""
        if db.dialect.name != "sqlite" or not db.in_transaction():
            result = db.execute(self._statement, values)
            return result.all() if result.returns_rows else ()
        sql, constants = self._for_sqlite
        columns, rows = execute_on_sqlite(db, sql, constants | values)
        if rows and not self._row_type:
            names = [column[0] for column in columns]
            self._row_type = collections.namedtuple("Row", names, rename=True)  # type: ignore[misc]
        return [self._row_type._make(row) for row in rows]

    def first(self, db: sa.Connection, **values: object) -> Any:
        """Run the statement, and return its first row or None."""
        return next(iter(self.execute(db, **values)), None)

    @functools.cached_property
    def _for_sqlite(self) -> tuple[str, dict[str, object]]:
        """The SQL, and the values that the statement itself holds."""
        compiled = self._statement.compile(dialect=sqlite.dialect(paramstyle="named"))
        names = compiled.bind_names.items()
        return str(compiled), {name: bind.value for bind, name in names if not bind.required}


def execute_on_sqlite(
    db: sa.Connection, sql: str, values: dict[str, object]
) -> tuple[Any, list[Any]]:
    """Run SQL on the driver's connection, and return the description of its columns and its rows.

    A failure raises what SQLAlchemy would, which is how `Database` notices a locked or full file.
    """
    driver: Any = db.connection.dbapi_connection
    try:
        cursor = driver.execute(sql, values)
        return cursor.description, cursor.fetchall()
    except sqlite3.Error as error:
        raise sa.exc.DBAPIError.instance(sql, None, error, sqlite3.Error) from error
