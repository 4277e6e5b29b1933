"""The worker's main loop, which serves every grant and follows changes to the grants file."""

import asyncio
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from soba.config.home import HomePaths
from soba.core.errors import ConfigError, SobaError
from soba.runtimes.model_runtime_pool import ModelRuntimePool
from soba.sandbox.backend_selection import requested_backend, select_backend
from soba.sandbox.profile import profile_for
from soba.sandbox.workspace import Workspace
from soba.worker import grants
from soba.worker.concurrency import ConcurrencyLimiter
from soba.worker.connection import keep_connected
from soba.worker.grant_worker import GrantWorker
from soba.worker.grants import Grant
from soba.worker.worker_process import (
    ConnectionState,
    is_asked_to_stop,
    save_connections,
    worker_lock,
)

_POLL_SECONDS = 0.25


def can_confine_commands() -> bool:
    """Whether a sandbox here can confine a command to one folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        backend = select_backend(
            profile_for(Workspace(folder, folder, confined=True)), requested_backend()
        ).backend
    return backend is not None and backend.can_confine_reads


async def serve(home: HomePaths, max_runs: int, log: Callable[[str], None]) -> None:
    """Serve every grant until SIGINT, SIGTERM or `stop_worker`, then end the runs and tell hubs.

    Raises ConfigError if another worker is already running for this home.
    """
    with worker_lock(home):
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await _serve_grants(home, max_runs, log, stop)


async def _serve_grants(
    home: HomePaths, max_runs: int, log: Callable[[str], None], stop: asyncio.Event
) -> None:
    """Keep one task running for each grant in the file, until the worker is to stop."""
    limiter, pool, has_shell = (
        ConcurrencyLimiter(max_runs),
        ModelRuntimePool(),
        can_confine_commands(),
    )
    if not has_shell:
        log("No sandbox here can keep a command to one folder, so apps get no shell.")
    # By `_identity`, so that a grant keeps its connection and its runs when its terms change.
    tasks: dict[Grant, asyncio.Task[None]] = {}
    workers: dict[Grant, GrantWorker] = {}
    connections: dict[str, ConnectionState] = {}

    async def serve_grant(grant: Grant) -> None:
        def report(state: ConnectionState) -> None:
            if connections.get(grant.id) != state:
                connections[grant.id] = state
                save_connections(home, connections)

        try:
            worker = workers[_identity(grant)] = GrantWorker(
                grant, limiter, pool, has_shell, lambda text: log(f"{grant.app}: {text}")
            )
            await keep_connected(worker, report)
        except SobaError as error:
            log(f"{grant.app}: {error}")
            report(ConnectionState("ended", str(error)))
        finally:
            workers.pop(_identity(grant), None)

    try:
        saved = grants.load_grants(home)
        while not (stop.is_set() or is_asked_to_stop(home)):
            with suppress(ConfigError):  # the owner may be editing the file by hand
                saved = grants.load_grants(home)
            current = {_identity(grant): grant for grant in saved}
            for key, worker in workers.items():
                if key in current and current[key] != worker.state.grant:
                    worker.change_grant(current[key])
            for key in [k for k, task in tasks.items() if k not in current or task.cancelling()]:
                # Not awaited: a grant that is slow to end must not delay a change to another.
                if tasks[key].done():
                    del tasks[key]
                    connections.pop(key.id, None)
                    save_connections(home, connections)
                elif not tasks[key].cancelling():
                    tasks[key].cancel()
            limiter.set_grant_count(len(current))
            for key, grant in current.items():
                if key not in tasks and all(one.id != key.id for one in tasks):
                    tasks[key] = asyncio.create_task(serve_grant(grant))
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _POLL_SECONDS)
    finally:
        for task in tasks.values():
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        await pool.aclose()


def _identity(grant: Grant) -> Grant:
    """The grant without the terms that its owner can change."""
    return replace(grant, folder="", access="none", runtimes=(), plus_local=False, monthly_budget=0)
