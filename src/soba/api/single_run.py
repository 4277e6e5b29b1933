"""`run`, `arun` and `stream`, which each do one run in a session of its own."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Unpack, cast

from soba.api.callbacks import OnEvent
from soba.api.opening import SessionKeywords, find_hub_url, open_session
from soba.api.session import Files, Images, Session
from soba.core.errors import ConfigError
from soba.core.results import Result
from soba.events import Event
from soba.session.local import LocalSession


@contextlib.asynccontextmanager
async def _open_for_one_run(keywords: SessionKeywords) -> AsyncIterator[Session]:
    async with open_session(**keywords) as session:
        if isinstance(session._inner, LocalSession):
            session._inner.stop_jobs_with_each_run()
        yield session


async def arun(
    prompt: str,
    *,
    on_event: OnEvent | None = None,
    images: Images = (),
    files: Files | None = None,
    **keywords: Unpack[SessionKeywords],
) -> Result:
    """Run `prompt` in a session of its own. Takes the keywords of `open_session`."""
    async with _open_for_one_run(keywords) as session:
        return await session.run(prompt, on_event=on_event, images=images, files=files)


def run(
    prompt: str,
    *,
    on_event: OnEvent | None = None,
    images: Images = (),
    files: Files | None = None,
    **keywords: Unpack[SessionKeywords],
) -> Result:
    """Run `prompt` synchronously, in code that has no event loop. Otherwise the same as `arun`."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise ConfigError("soba.run() would block this event loop. Use: await soba.arun(...)")
    return asyncio.run(arun(prompt, on_event=on_event, images=images, files=files, **keywords))


async def stream(
    prompt: str,
    *,
    images: Images = (),
    files: Files | None = None,
    **keywords: Unpack[SessionKeywords],
) -> AsyncGenerator[Event, None]:
    """Run `prompt` in a session of its own, and yield its events.

    Takes the keywords of `open_session`.
    """
    if find_hub_url(keywords.get("hub")):
        from soba.client.task_events import events_of_task

        remote = events_of_task(
            lambda emit: arun(prompt, on_event=emit, images=images, files=files, **keywords)
        )
        async with contextlib.aclosing(remote):
            async for event in remote:
                yield cast(Event, event)
        return
    async with (
        _open_for_one_run(keywords) as session,
        contextlib.aclosing(session.stream(prompt, images=images, files=files)) as events,
    ):
        async for event in events:
            yield event
