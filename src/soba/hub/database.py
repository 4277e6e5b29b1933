"""Async access to the hub's database, with retries, health tracking and migrations.

Each unit of work is a plain function of a connection, run in a thread as one transaction.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from soba.core.errors import ConfigError
from soba.hub import db_engines, sqlite_erasure
from soba.hub.errors import ApiError

P = ParamSpec("P")
T = TypeVar("T")

_MAX_TRIES = 3
_RETRY_SECONDS = 0.5
_STALL_SECONDS = 3
_UNREACHABLE_SECONDS = 10
_DEADLOCK_SQLSTATE = "40P01"
_ADVISORY_LOCK = sa.select(
    sa.func.pg_advisory_xact_lock(sa.bindparam("number", type_=sa.BigInteger))
)
_log = logging.getLogger("soba.hub")


class DatabaseUnavailable(ApiError):
    """The database could not be reached. The transaction may or may not have committed."""

    def __init__(self) -> None:
        super().__init__(503, "unavailable", "The hub cannot reach its database.", retry_after=1)


class Database:
    """Runs transactions on SQLite or PostgreSQL in a thread pool."""

    def __init__(self, address: str) -> None:
        """Open the database at `address`, a file's path or a URL, and migrate its schema."""
        try:
            self.engine = db_engines.open_engine(address)
            with self.engine.begin() as connection:
                _migrate(connection)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise ConfigError(f"Cannot open the database: {driver_message(error)}.") from error
        self.supports_replicas = self.engine.dialect.name == "postgresql"
        # SQLite has one writer, so more threads would only wait for one another.
        self._threads = ThreadPoolExecutor(
            db_engines.POOL_SIZE if self.supports_replicas else 1, "database"
        )
        self._healthy_since: float | None = time.monotonic()
        self._last_success = time.monotonic()
        self._overwriting = asyncio.Lock()
        self._last_overwrite = self._next_overwrite = 0.0
        self._autocommit_engine = (
            self.engine.execution_options(isolation_level="AUTOCOMMIT")
            if self.supports_replicas
            else self.engine
        )
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._sqlite_connection: sa.Connection | None = None
        self._flag_listeners: dict[str, Callable[[], None]] = {}

    @property
    def healthy_seconds(self) -> float:
        """The time since this process started, or the database last failed or stalled."""
        since = self._healthy_since
        return time.monotonic() - since if since else 0

    @property
    def unreachable(self) -> bool:
        """Whether PostgreSQL has been silent so long that another replica may serve better."""
        return (
            self.supports_replicas and time.monotonic() - self._last_success > _UNREACHABLE_SECONDS
        )

    async def run(
        self,
        work: Callable[Concatenate[sa.Connection, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Run `work(connection, ...)` as one transaction, and return its result.

        Once begun, the transaction finishes even if the caller is cancelled. `work` may be run
        again after a rollback, so it must change nothing but the database.
        """
        return await self._submit(self.engine, lambda db: work(db, *arguments, **keywords))

    async def run_autocommit(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work`, committing each statement at once, so a frozen replica holds no lock.

        On SQLite, which has no replicas, this is an ordinary transaction.
        """
        return await self._submit(self._autocommit_engine, work)

    async def run_with_retry(
        self,
        work: Callable[Concatenate[sa.Connection, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Run `work` as a transaction, retrying for as long as the database is unavailable.

        `work` may be committed twice, if the reply to the first commit was lost.
        """
        while True:
            with contextlib.suppress(DatabaseUnavailable):
                return await self.run(work, *arguments, **keywords)
            await asyncio.sleep(_RETRY_SECONDS)

    def run_in_background(
        self,
        work: Callable[Concatenate[sa.Connection, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> "asyncio.Task[T]":
        """Start `run_with_retry` as a task, for callers that cannot wait, as when cancelled."""
        task = asyncio.create_task(self.run_with_retry(work, *arguments, **keywords))
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def wait_for_background(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the tasks that `run_in_background` started."""
        if self._background_tasks:
            await asyncio.wait(self._background_tasks, timeout=timeout)

    def on_commit(self, flag: str, listener: Callable[[], None]) -> None:
        """Call `listener` after each transaction that has set `flag` in its connection's `info`.

        It is called in the database's thread, once the transaction's rows can be seen.
        """
        self._flag_listeners = self._flag_listeners | {flag: listener}

    async def overwrite_deleted(self) -> None:
        """Remove what was deleted so far from SQLite's file and from its write-ahead log."""
        if self.supports_replicas:
            return
        asked = time.monotonic()
        async with self._overwriting:
            if self._last_overwrite > asked:  # one pass serves all who were waiting for it
                return
            await asyncio.sleep(max(0, self._next_overwrite - time.monotonic()))
            await asyncio.get_running_loop().run_in_executor(self._threads, self._overwrite)

    def _overwrite(self) -> None:
        started = time.monotonic()
        succeeded = sqlite_erasure.overwrite_deleted(self.engine)
        # A pass holds up every transaction, so passes get at most a quarter of the time.
        self._next_overwrite = started + 4 * (time.monotonic() - started)
        if not succeeded:
            raise DatabaseUnavailable
        self._last_overwrite = started

    def close(self) -> None:
        """Cancel queued work, wait for running transactions, and close the connections."""
        self._threads.shutdown(cancel_futures=True)
        if self._sqlite_connection:
            self._sqlite_connection.close()
        self.engine.dispose()

    async def _submit(self, engine: sa.Engine, work: Callable[[sa.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._transact, engine, work, time.monotonic()
        )

    def _transact(
        self, engine: sa.Engine, work: Callable[[sa.Connection], T], submitted: float
    ) -> T:
        for tries_left in reversed(range(_MAX_TRIES)):
            committing = False
            try:
                with self._connect(engine) as connection:
                    with connection.begin():
                        result = work(connection)
                        committing = True
                    for flag, listener in self._flag_listeners.items():
                        if connection.info.pop(flag, False):
                            listener()
            except sa.exc.DBAPIError as error:
                broken = error.connection_invalidated
                if not (broken or isinstance(error, sa.exc.OperationalError)):
                    raise
                deadlock = getattr(error.orig, "sqlstate", "") == _DEADLOCK_SQLSTATE
                if self._healthy_since and not deadlock:
                    self._healthy_since = None
                    _log.warning("The database cannot be reached: %s", driver_message(error))
                if committing or not tries_left or not (broken or deadlock):
                    raise DatabaseUnavailable from None
            else:
                break
        self._last_success = now = time.monotonic()
        if not self._healthy_since or now - submitted > _STALL_SECONDS:
            self._healthy_since = now
        return result

    @contextlib.contextmanager
    def _connect(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """Lend a connection. SQLite's only thread keeps its own until a transaction fails."""
        connection, self._sqlite_connection = self._sqlite_connection or engine.connect(), None
        try:
            yield connection
            if not self.supports_replicas:
                self._sqlite_connection = connection
        finally:
            if not self._sqlite_connection:
                connection.close()


def driver_message(error: Exception) -> str:
    """Return the first line of the driver's error, without the statement and its values."""
    return str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")


def advisory_lock(db: sa.Connection, name: str) -> None:
    """Wait for the lock called `name`, and hold it until this transaction ends."""
    if db.dialect.name == "postgresql":  # on SQLite, every transaction has the whole file
        number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        db.execute(_ADVISORY_LOCK, {"number": number})


def relax_timeouts(db: sa.Connection) -> None:
    """Lift PostgreSQL's time limits for a transaction that works through whole tables."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("SET LOCAL statement_timeout = 0")
        db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")


def _migrate(connection: sa.Connection) -> None:
    from alembic import command, config, util

    relax_timeouts(connection)
    advisory_lock(connection, "migrations")
    settings = config.Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", folder.replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        raise ConfigError("The database was written by a newer Soba. Update Soba.") from error
