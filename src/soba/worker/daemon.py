"""The worker's main loop, which serves every grant and follows changes to the grants file."""

import asyncio
import fcntl
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from soba.config.home import HomePaths
from soba.core.errors import ConfigError, SobaError
from soba.runtimes.model_runtime_pool import ModelRuntimePool
from soba.sandbox.backend_selection import requested_backend, select_backend
from soba.sandbox.profile import profile_for
from soba.sandbox.workspace import Workspace
from soba.system.files import make_private_dir
from soba.worker import grants
from soba.worker.concurrency import ConcurrencyLimiter
from soba.worker.connection import keep_connected
from soba.worker.grant_worker import GrantWorker
from soba.worker.grants import Grant


def can_confine_commands() -> bool:
    """Whether a sandbox here can confine a command to one folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        backend = select_backend(
            profile_for(Workspace(folder, folder, confined=True)), requested_backend()
        ).backend
    return backend is not None and backend.can_confine_reads


async def serve(home: HomePaths, max_runs: int, log: Callable[[str], None]) -> None:
    """Serve every grant until SIGINT or SIGTERM, then end the runs and notify their hubs.

    Raises ConfigError if another worker is already running for this home.
    """
    make_private_dir(grants.worker_folder(home))
    with (grants.worker_folder(home) / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("A worker is running already, and serves every grant.") from None
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await _serve_grants(home, max_runs, log, stop)


async def _serve_grants(
    home: HomePaths, max_runs: int, log: Callable[[str], None], stop: asyncio.Event
) -> None:
    """Keep one task running for each grant in the file, until `stop` is set."""
    limiter, pool, has_shell = (
        ConcurrencyLimiter(max_runs),
        ModelRuntimePool(),
        can_confine_commands(),
    )
    if not has_shell:
        log("No sandbox here can keep a command to one folder, so apps get no shell.")
    tasks: dict[Grant, asyncio.Task[None]] = {}

    async def serve_grant(grant: Grant) -> None:
        try:
            await keep_connected(
                GrantWorker(
                    grant, limiter, pool, has_shell, lambda text: log(f"{grant.app}: {text}")
                )
            )
        except SobaError as error:
            log(f"{grant.app}: {error}")

    try:
        current = grants.load_grants(home)
        while not stop.is_set():
            with suppress(ConfigError):  # the owner may be editing the file by hand
                current = grants.load_grants(home)
            for grant in tasks.keys() - current:
                tasks[grant].cancel()
                await asyncio.wait([tasks.pop(grant)])
            limiter.set_grant_count(len(current))
            tasks |= {g: asyncio.create_task(serve_grant(g)) for g in current if g not in tasks}
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 0.5)
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        await pool.aclose()
