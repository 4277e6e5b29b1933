"""`Session`, an app's handle on a conversation here or through a hub."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from soba.api.callbacks import OnEvent, is_async
from soba.config.loader import StrPath
from soba.config.validation import validate_check
from soba.core.errors import ConfigError
from soba.core.events import Emit, RunFinished
from soba.core.results import Result, Usage
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.events import Event
from soba.session.attachments import load_images
from soba.session.local import LocalSession
from soba.session.rewind_result import RewindResult
from soba.session.run_keywords import with_run_keywords

if TYPE_CHECKING:
    from soba.client.session import RemoteSession
    from soba.session.input_files import FileContent

Images = Iterable[StrPath | bytes]
Files = Mapping[str, "FileContent"]


class SessionStatus(Struct, frozen=True, kw_only=True):
    """A snapshot of a session: its id, runtime, model, permission mode and totals."""

    session_id: str
    running: bool
    runtime: str
    model: str
    permissions: str
    usage: Usage
    cost: float | None
    """US dollars. Like `usage`, it totals the runs that ended since the session was opened."""
    cost_estimated: bool = False


class Session:
    """A conversation with the agent, with one run at a time. Get one from `open_session`."""

    def __init__(
        self, local: "LocalSession | RemoteSession", defaults: RunInputs = NO_INPUTS
    ) -> None:
        self._inner = local
        self._defaults = defaults
        self._forks: set[contextlib.AsyncExitStack] = set()

    async def run(
        self,
        prompt: str,
        *,
        on_event: OnEvent | None = None,
        images: Images = (),
        check: str | None = None,
        files: Files | None = None,
        output: Any = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Result:
        """Work on `prompt` and return the result. A failure during the run is in the result.

        `on_event`, sync or async, gets each event. If it raises, the run is cancelled and the
        exception propagates from this call. `files` are written into the run's folder first.
        `check`, `output` and `metadata` apply to this run, in place of the session's.
        """
        if on_event is None or not is_async(on_event):
            validate_check(check)
            inputs = with_run_keywords(self._defaults, files, output, metadata)
            return await self._inner.run(
                prompt, cast(Emit | None, on_event), load_images(images), check, inputs
            )
        events = self.stream(
            prompt, images=images, check=check, files=files, output=output, metadata=metadata
        )
        async with contextlib.aclosing(events):
            async for event in events:
                await on_event(event)
        assert isinstance(event, RunFinished)
        return event.result

    def stream(
        self,
        prompt: str,
        *,
        images: Images = (),
        check: str | None = None,
        files: Files | None = None,
        output: Any = None,
        metadata: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Run `prompt` and yield its events, of which the last is `run_finished`.

        Leaving the iteration early cancels the run.
        """
        validate_check(check)
        inputs = with_run_keywords(self._defaults, files, output, metadata)
        running = False

        def cancel_if_running() -> None:
            if running:
                self._inner.cancel()

        async def events() -> AsyncGenerator[Event, None]:
            queue: asyncio.Queue[Event | None] = asyncio.Queue()

            def listen(event: Event) -> None:
                nonlocal running
                running = not isinstance(event, RunFinished)
                queue.put_nowait(event)

            task = asyncio.create_task(
                self._inner.run(prompt, cast(Emit, listen), load_images(images), check, inputs)
            )
            task.add_done_callback(lambda _: queue.put_nowait(None))
            try:
                while event := await queue.get():
                    yield event
                task.result()
            finally:
                if task.cancel():
                    await asyncio.wait([task])

        generator = events()
        # After a `break`, Python closes the generator only later, and the session would be busy.
        weakref.finalize(generator, cancel_if_running)
        return generator

    def cancel(self) -> None:
        """Cancel the current run, if any. The session stays usable. Safe from any thread."""
        self._inner.cancel()

    def steer(self, text: str) -> bool:
        """Give `text` to the current run, and say whether there is one. Safe from any thread."""
        return self._local("steer").steer(text)

    async def rewind(
        self, n: int = 1, *, conversation: bool = True, files: bool = True, force: bool = False
    ) -> RewindResult:
        """Go back to just before the `n`th prompt from the end, or raise with nothing changed.

        `conversation` and `files` say what goes back. `force` also overwrites later edits.
        """
        local = self._local("rewind")
        return await local.rewind(n, conversation=conversation, files=files, force=force)

    def fork(self) -> "_OpeningFork":
        """Open a copy of the session, with the same tools, approver and settings.

        With `await`, the copy is closed with this session. With `async with`, the block closes it.
        """
        return _OpeningFork(self._local("fork"), self._forks, self._defaults)

    def status(self) -> SessionStatus:
        """The session's id, runtime, mode and totals at this moment."""
        inner = self._inner
        return SessionStatus(
            session_id=inner.id,
            running=inner.running,
            runtime=inner.runtime_id,
            model=inner.model,
            permissions=inner.permissions if isinstance(inner, LocalSession) else "",
            usage=inner.totals.usage,
            cost=inner.totals.cost,
            cost_estimated=inner.totals.estimated,
        )

    def _local(self, method: str) -> LocalSession:
        if not isinstance(self._inner, LocalSession):
            raise ConfigError(f"`{method}` works only on this machine, and not through a hub.")
        return self._inner

    async def _close_forks(self) -> None:
        async with contextlib.AsyncExitStack() as closing:
            for fork in self._forks:
                closing.push_async_exit(fork)


class _OpeningFork:
    """What `Session.fork` returns, to be awaited or used in `async with`."""

    def __init__(
        self, parent: LocalSession, open_forks: set[contextlib.AsyncExitStack], defaults: RunInputs
    ) -> None:
        self._parent, self._open_forks, self._defaults = parent, open_forks, defaults
        self._stack = contextlib.AsyncExitStack()

    def __await__(self) -> Generator[Any, None, Session]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Session:
        fork = Session(
            await self._stack.enter_async_context(self._parent.open_fork()), self._defaults
        )
        self._stack.push_async_callback(fork._close_forks)
        self._open_forks.add(self._stack)
        return fork

    async def __aexit__(self, *exception: object) -> None:
        self._open_forks.discard(self._stack)
        await self._stack.aclose()
