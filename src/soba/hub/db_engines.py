"""Creates the SQLAlchemy engine for a SQLite or PostgreSQL address."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from soba.config.extras import require_extra
from soba.core.errors import ConfigError
from soba.hub.prepared_statement import execute_on_sqlite
from soba.system.files import make_private_dir, resolve_path

POOL_SIZE = 8

# A replica that freezes, or loses its network, must not keep rows locked.
_SET_TIMEOUTS = "SET statement_timeout = '20s'; SET idle_in_transaction_session_timeout = '10s'"
_CONNECTION_TIMEOUTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
}


def sqlite_path(address: str) -> Path | None:
    """Return the SQLite file that an address names, or None for a PostgreSQL URL."""
    if address.startswith(("postgresql://", "postgres://")):
        return None
    path = address.removeprefix("sqlite:///")
    if not path or "://" in path or "password=" in path:
        raise ConfigError("The database must be a file's path, sqlite:///PATH or postgresql://….")
    return resolve_path(path)


def open_engine(address: str) -> sa.Engine:
    """Create an engine with the hub's timeouts, pool size and SQLite pragmas."""
    path = sqlite_path(address)
    return _open_sqlite(path) if path else _open_postgresql(address)


def _open_postgresql(address: str) -> sa.Engine:
    require_extra("cluster", "psycopg")
    try:
        url = sa.make_url(address)
    except ValueError:  # its message could contain the password
        raise ConfigError("The database's URL has a port that is no number.") from None
    if "@" in (url.host or ""):
        raise ConfigError("In the database's URL, write an @ in the password as %40.")
    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg", query={**_CONNECTION_TIMEOUTS, **url.query}),
        pool_size=POOL_SIZE,
        max_overflow=0,
        isolation_level="READ COMMITTED",
        hide_parameters=True,
        connect_args={"client_encoding": "utf8"},
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        connection.execute(_SET_TIMEOUTS)
        connection.commit()

    return engine


def _lower(text: str | None) -> str | None:
    return text and text.lower()


def _open_sqlite(path: Path) -> sa.Engine:
    make_private_dir(path.parent)
    path.touch(0o600)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        hide_parameters=True,
        connect_args={"timeout": 30},
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        connection.isolation_level = None
        for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")
        # SQLite's own knows only ASCII, and searches ignore case in every script.
        connection.create_function("lower", 1, _lower, deterministic=True)

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # A transaction that read first could not become a writer while a command also writes.
        execute_on_sqlite(connection, "BEGIN IMMEDIATE", {})

    return engine
