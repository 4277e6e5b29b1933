"""Streaming the events of a run that lives in a task of its own."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine

from soba.core.events import Emit, Event, RunFinished


async def events_of_task(
    run: Callable[[Emit], Coroutine[None, None, object]],
) -> AsyncGenerator[Event, None]:
    """Yield what `run` emits, and then raise what it raises. Leaving early cancels it.

    When `asyncio.run` ends, it closes all suspended generators at once, which breaks the context
    managers that one of them is inside. It first cancels each task and lets it unwind, so `run`
    should hold them all.
    """
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(run(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    event = None
    try:
        while event := await queue.get():
            yield event
        task.result()
    finally:
        if not task.done():
            if not isinstance(event, RunFinished):
                task.cancel()
            await asyncio.wait([task])
