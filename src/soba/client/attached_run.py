"""Following a run that something else has started, without ever cancelling it."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import httpx2
import msgspec

from soba.client.hub_requests import fetch, path_segment
from soba.client.posted_run import PostedRun
from soba.client.session import RemoteSession
from soba.core.errors import ConfigError, SessionError
from soba.core.events import Emit, ToolRequested
from soba.core.hub_protocol import RunRequest
from soba.core.hub_responses import RunState
from soba.core.images import Image
from soba.core.protocols import ToolProtocol
from soba.core.results import Result
from soba.core.run_inputs import RunInputs

_RETRY_SECONDS = 300


async def find_run(http: httpx2.AsyncClient, run_id: str, *, answers_calls: bool) -> RunState:
    """Return the state of a run that can be followed. Raises SobaError."""
    fields = await fetch(http, dict[str, Any], f"/v1/runs/{path_segment(run_id, 'run_id')}")
    if answers_calls and "pending_calls" not in fields:
        raise ConfigError("This hub does not say which calls are pending. Update Soba on it.")
    state = msgspec.convert(fields, RunState)
    if state.content_deleted:
        raise SessionError("The run's content has been deleted.")
    return state


class _ExistingRun(PostedRun):
    async def create(self, http: httpx2.AsyncClient, is_cancelled: Callable[[], bool]) -> bool:
        return True

    async def cancel(self, http: httpx2.AsyncClient, timeout: float) -> None:
        """Leave the run as it is."""


class AttachedSession(RemoteSession):
    """A session whose one `run` follows an existing run, whatever prompt it is given."""

    def __init__(
        self,
        http: httpx2.AsyncClient,
        connect: Callable[[], httpx2.AsyncClient],
        state: RunState,
        tools: Sequence[ToolProtocol],
    ) -> None:
        super().__init__(http, connect, RunRequest(prompt="-", session=state.session_id), tools)
        self._state = state

    def cancel(self) -> None:
        """Stop following. The listener is told of no ending, as the run continues."""
        self._listener = None
        super().cancel()

    def _traced(
        self, prompt: str, listener: Emit | None
    ) -> contextlib.AbstractContextManager[Emit | None]:
        """Make no span, as each attachment would report the run and its tokens once more."""
        return contextlib.nullcontext(listener)

    async def _new_run(
        self, prompt: str, check: str | None, images: Sequence[Image], inputs: RunInputs
    ) -> PostedRun:
        run = _ExistingRun(self._template)
        run.id, run.session_id = self._state.id, self._state.session_id
        return run

    async def _run(
        self, prompt: str, check: str | None, images: Sequence[Image], inputs: RunInputs
    ) -> Result:
        # These come from the state and not from their events, as a model may use an id twice.
        answer, answers = super()._run_tool, []
        for call in self._state.pending_calls:
            if call.name in self._tools:
                event = ToolRequested(**msgspec.structs.asdict(call))
                answers.append(asyncio.create_task(answer(f"/v1/runs/{self._state.id}", event)))
        try:
            return await super()._run(prompt, check, images, inputs)
        finally:
            for task in answers:
                task.cancel()
            await asyncio.gather(*answers, return_exceptions=True)

    async def _forward_cancellation(
        self, run: PostedRun, created: asyncio.Event, deadline: asyncio.Timeout
    ) -> None:
        await self._cancel_requested.wait()
        deadline.reschedule(self._loop.time())

    async def _run_tool(self, route: str, call: ToolRequested) -> None:
        """Answer a new call, unless it is for another process's tool or has been answered."""
        if call.seq > self._state.last_seq and call.name in self._tools:
            state = await fetch(self._http, RunState, route, timeout=_RETRY_SECONDS)
            pending = [(one.call_id, one.name, one.arguments) for one in state.pending_calls]
            if (call.call_id, call.name, call.arguments) in pending:
                await super()._run_tool(route, call)
