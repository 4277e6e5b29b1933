"""The database. All work on it is a plain function of a connection, run as one transaction."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from soba.core.errors import ConfigError
from soba.hub import engines
from soba.hub.errors import ApiError

P = ParamSpec("P")
T = TypeVar("T")

_TRIES = 3
_PAUSE_SECONDS = 0.5
_STALL_SECONDS = 3
_LOST_SECONDS = 10
_DEADLOCK = "40P01"
_log = logging.getLogger("soba.hub")


class DatabaseUnavailable(ApiError):
    """The transaction may or may not have been committed."""

    def __init__(self) -> None:
        super().__init__(503, "unavailable", "The hub cannot reach its database.", wait=1)


class Database:
    def __init__(self, address: str) -> None:
        """`address` is a file's path, or a URL. The schema is brought up to date."""
        try:
            self.engine = engines.open_engine(address)
            with self.engine.begin() as connection:
                _migrate(connection)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise ConfigError(f"Cannot open the database: {cause_of(error)}.") from error
        self.shared = self.engine.dialect.name == "postgresql"
        """Whether several replicas can use it."""
        # SQLite has one writer, so more threads would only wait for one another.
        self._threads = ThreadPoolExecutor(engines.CONNECTIONS if self.shared else 1, "database")
        self._well_since: float | None = time.monotonic()
        self._answered = time.monotonic()
        self._unbracketed = (
            self.engine.execution_options(isolation_level="AUTOCOMMIT")
            if self.shared
            else self.engine
        )
        self._owed: set[asyncio.Task[Any]] = set()

    @property
    def well_for(self) -> float:
        """The seconds since this process started, or last found the database away or stalled."""
        since = self._well_since
        return time.monotonic() - since if since else 0

    @property
    def lost(self) -> bool:
        """Whether it has been away for so long that another replica may serve better."""
        return self.shared and time.monotonic() - self._answered > _LOST_SECONDS

    async def run(
        self,
        work: Callable[Concatenate[sa.Connection, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Once begun, the transaction ends in order even if the caller is cancelled.

        `work` is done again if it was rolled back, so it must change nothing but the database.
        """
        return await self._submit(self.engine, lambda db: work(db, *arguments, **keywords))

    async def each_alone(self, work: Callable[[sa.Connection], T]) -> T:
        """With every statement committed at once, so that a replica that freezes holds no row."""
        return await self._submit(self._unbracketed, work)

    async def insist(
        self,
        work: Callable[Concatenate[sa.Connection, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Wait out an outage. `work` may be committed twice, if the first answer was lost."""
        while True:
            with contextlib.suppress(DatabaseUnavailable):
                return await self.run(work, *arguments, **keywords)
            await asyncio.sleep(_PAUSE_SECONDS)

    def soon(
        self,
        work: Callable[Concatenate[sa.Connection, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> "asyncio.Task[T]":
        """Insist in the background, as code that is being cancelled must."""
        task = asyncio.create_task(self.insist(work, *arguments, **keywords))
        self._owed.add(task)
        task.add_done_callback(self._owed.discard)
        return task

    async def settle(self, seconds: float) -> None:
        """Wait for what `soon` has begun."""
        if self._owed:
            await asyncio.wait(self._owed, timeout=seconds)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.engine.dispose()

    async def _submit(self, engine: sa.Engine, work: Callable[[sa.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._transact, engine, work, time.monotonic()
        )

    def _transact(self, engine: sa.Engine, work: Callable[[sa.Connection], T], asked: float) -> T:
        for left in reversed(range(_TRIES)):
            committing = False
            try:
                with engine.begin() as connection:
                    result = work(connection)
                    committing = True
            except sa.exc.DBAPIError as error:
                broken = error.connection_invalidated
                if not (broken or isinstance(error, sa.exc.OperationalError)):
                    raise
                deadlock = getattr(error.orig, "sqlstate", "") == _DEADLOCK
                if self._well_since and not deadlock:
                    self._well_since = None
                    _log.warning("The database cannot be reached: %s", cause_of(error))
                if committing or not left or not (broken or deadlock):
                    raise DatabaseUnavailable from None
            else:
                break
        self._answered = now = time.monotonic()
        if not self._well_since or now - asked > _STALL_SECONDS:
            self._well_since = now
        return result


def cause_of(error: Exception) -> str:
    """The driver's own words, without the statement and its values."""
    return str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")


def take_turn(db: sa.Connection, name: str) -> None:
    """Wait until no other transaction holds `name`, and hold it to the end of this one."""
    if db.dialect.name == "postgresql":  # on SQLite, every transaction has the whole file
        number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(number, sa.BigInteger))))


def without_limits(db: sa.Connection) -> None:
    """For a transaction that works through whole tables."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("SET LOCAL statement_timeout = 0")
        db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")


def _migrate(connection: sa.Connection) -> None:
    from alembic import command, config, util

    without_limits(connection)
    take_turn(connection, "migrations")
    settings = config.Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", folder.replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        raise ConfigError("The database was written by a newer Soba. Update Soba.") from error
