"""Starting a program from a task that may be cancelled at any moment."""

import asyncio
import contextlib
import os
import signal
from typing import Any


async def start_process(
    *command: str | os.PathLike[str], **options: Any
) -> asyncio.subprocess.Process:
    """Cancelled in mid-start, asyncio reaps a child twice, and says so on standard error."""
    starting = asyncio.ensure_future(asyncio.create_subprocess_exec(*command, **options))
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            process = await starting
            if process.returncode is None:
                group = options.get("start_new_session")
                (os.killpg if group else os.kill)(process.pid, signal.SIGKILL)
            await process.communicate()
        raise
