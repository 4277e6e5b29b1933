"""Sharing one model process among concurrent sessions, as each process takes gigabytes."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from soba.core.events import Emit
from soba.models.embedded.process import EmbeddedServer, serve


class _SharedProcess:
    def __init__(self) -> None:
        self.stack = contextlib.AsyncExitStack()
        self.starting = asyncio.Lock()
        self.server: EmbeddedServer | None = None
        self.users = 0


_processes: dict[tuple[object, ...], _SharedProcess] = {}


@contextlib.asynccontextmanager
async def shared_model_process(
    model: str, folder: Path, window: int | None, emit: Emit
) -> AsyncIterator[EmbeddedServer]:
    """Yield the server for a model, starting it if it is not running or has died.

    The process ends when its last user leaves the block.
    """
    key = (asyncio.get_running_loop(), model, folder, window)
    process = _processes.setdefault(key, _SharedProcess())
    process.users += 1
    try:
        async with process.starting:
            if not (process.server and _is_listening(process.server.socket)):
                await process.stack.aclose()
                starting = serve(model, folder, context_window=window, emit=emit)
                process.server = await process.stack.enter_async_context(starting)
        yield process.server
    finally:
        process.users -= 1
        if not process.users:
            await _processes.pop(key).stack.aclose()


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0
