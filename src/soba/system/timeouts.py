"""A timeout that does not run while Soba's own process is stopped."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_STEPS = 30


@contextlib.asynccontextmanager
async def running_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but a pause of any length, as after Ctrl-Z, uses up only one step.

    Otherwise a wait would time out on waking, though what it waits for has long been ready.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle
    async with asyncio.timeout(None) as timeout:

        def count(steps_left: int) -> None:
            nonlocal timer
            if steps_left:
                timer = loop.call_later(seconds / _STEPS, count, steps_left - 1)
            else:
                timeout.reschedule(loop.time())

        timer = loop.call_later(seconds / _STEPS, count, _STEPS - 1)
        try:
            yield
        finally:
            timer.cancel()
