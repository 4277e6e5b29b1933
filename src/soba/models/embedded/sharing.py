"""One process for a model, however many sessions use it at once: each would take gigabytes."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from soba.core.events import Emit
from soba.models.embedded.process import Served, serve


class _Process:
    def __init__(self) -> None:
        self.stack = contextlib.AsyncExitStack()
        self.starting = asyncio.Lock()
        self.served: Served | None = None
        self.users = 0


_processes: dict[tuple[object, ...], _Process] = {}


@contextlib.asynccontextmanager
async def shared_model_process(
    model: str, folder: Path, window: int | None, emit: Emit
) -> AsyncIterator[Served]:
    key = (asyncio.get_running_loop(), model, folder, window)
    process = _processes.setdefault(key, _Process())
    process.users += 1
    try:
        async with process.starting:
            if not (process.served and _answers(process.served.socket)):
                await process.stack.aclose()
                starting = serve(model, folder, context_window=window, emit=emit)
                process.served = await process.stack.enter_async_context(starting)
        yield process.served
    finally:
        process.users -= 1
        if not process.users:
            await _processes.pop(key).stack.aclose()


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0
