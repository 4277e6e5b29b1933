"""Serving every grant, and following the file as the owner pairs and unpairs."""

import asyncio
import fcntl
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from soba.config.home import HomePaths
from soba.core.errors import ConfigError, SobaError
from soba.runtimes.pool import RuntimePool
from soba.sandbox.backend_selection import requested_backend, select_backend
from soba.sandbox.profile import profile_for
from soba.sandbox.workspace import Workspace
from soba.system.files import make_private_dir
from soba.worker import grants
from soba.worker.connection import keep_connected
from soba.worker.grant_worker import GrantWorker
from soba.worker.grants import Grant
from soba.worker.slots import Slots


def can_confine() -> bool:
    """Whether a command can be kept to one folder here. Seatbelt is not trusted with that."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        backend = select_backend(
            profile_for(Workspace(folder, folder, confined=True)), requested_backend()
        ).backend
    return backend is not None and backend.name != "seatbelt"


async def serve(home: HomePaths, most_runs: int, log: Callable[[str], None]) -> None:
    """Until SIGINT or SIGTERM, on which runs are ended and their hubs told."""
    make_private_dir(grants.folder_of(home))
    with (grants.folder_of(home) / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("A worker is running already, and serves every grant.") from None
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await _serve(home, most_runs, log, stop)


async def _serve(
    home: HomePaths, most_runs: int, log: Callable[[str], None], stop: asyncio.Event
) -> None:
    slots, pool, has_shell = Slots(most_runs), RuntimePool(), can_confine()
    if not has_shell:
        log("No sandbox here can keep a command to one folder, so apps get no shell.")
    lines: dict[Grant, asyncio.Task[None]] = {}

    async def hold(grant: Grant) -> None:
        try:
            await keep_connected(
                GrantWorker(grant, slots, pool, has_shell, lambda text: log(f"{grant.app}: {text}"))
            )
        except SobaError as error:
            log(f"{grant.app}: {error}")

    try:
        current = grants.read(home)
        while not stop.is_set():
            with suppress(ConfigError):  # as while the owner edits it by hand
                current = grants.read(home)
            for grant in lines.keys() - current:
                lines[grant].cancel()
                await asyncio.wait([lines.pop(grant)])
            slots.apps = len(current)
            lines |= {g: asyncio.create_task(hold(g)) for g in current if g not in lines}
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 0.5)
    finally:
        for task in lines.values():
            task.cancel()
        await asyncio.gather(*lines.values(), return_exceptions=True)
        await pool.aclose()
