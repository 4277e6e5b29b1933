"""A session that a hub serves. The app's own tools still run here."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

import httpx2
import msgspec
from msgspec.structs import replace

from soba.config.endpoint import redact_url
from soba.core import events
from soba.core.accounting import UsageTotals
from soba.core.approvals import Decision
from soba.core.errors import ConfigError, NoRuntime, SessionError, SobaError
from soba.core.events import Emit, Event
from soba.core.hub_protocol import MAX_MESSAGE_BYTES, RunRequest, ToolAnswer
from soba.core.images import Image
from soba.core.offers import RejectedRuntime
from soba.core.protocols import ToolContext, ToolProtocol, ToolResult
from soba.core.results import Result, RunError, RunStatus
from soba.core.text import head_and_tail, replace_surrogates
from soba.engine.tool_pipeline import call_tool
from soba.system.http import httpx_proxy_options, is_loopback

_KINDS = {str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()}
_START_SECONDS = 10
_UNSURE_SECONDS = 60
"""Once a request may have started a run, which giving up would leave with no reader."""
_PATIENCE_SECONDS = 300
_RESULT_BYTES = 1 << 20
# The hub pings every ten seconds, so a longer silence is a link that has died unannounced.
_TIMEOUT = httpx2.Timeout(30, connect=10)


class HubError(SobaError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@contextlib.asynccontextmanager
async def open_remote(
    hub: str, key: str | None, template: RunRequest, tools: Sequence[ToolProtocol]
) -> AsyncIterator["RemoteSession"]:
    try:
        address = httpx2.URL(hub)
    except httpx2.InvalidURL as error:
        raise ConfigError(f"`hub` is not a URL: {error}.") from error
    if address.scheme not in ("http", "https"):
        raise ConfigError("`hub` must be an http:// or https:// URL.")
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError("A hub needs the app's key, in `key` or SOBA_HUB_KEY.")
    async with httpx2.AsyncClient(
        base_url=hub,
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        **httpx_proxy_options(hub),
        verify=hub.startswith("https://") or not is_loopback(hub),
        timeout=_TIMEOUT,
    ) as http:
        session = RemoteSession(http, template, tools)
        try:
            yield session
        finally:
            await session.finish()


class RemoteSession:
    def __init__(
        self, http: httpx2.AsyncClient, template: RunRequest, tools: Sequence[ToolProtocol]
    ) -> None:
        self.id = template.session or ""
        self.meter = UsageTotals()
        self.served_by = ("", "")
        self._http = http
        self._template = template
        self._tools = {tool.spec.name: tool for tool in tools}
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Result] | None = None
        self._stopping = asyncio.Event()
        self._cancelled = False
        self._listener: Emit | None = None
        self._listener_error: Exception | None = None

    @property
    def running(self) -> bool:
        return bool(self._task and not self._task.done())

    def cancel(self) -> None:
        if self.running and not self._loop.is_closed():
            self._cancelled = True
            self._loop.call_soon_threadsafe(self._stopping.set)

    async def finish(self) -> None:
        if self._task and self.running:
            self.cancel()
            await asyncio.wait([self._task])

    async def run(
        self, prompt: str, listener: Emit | None = None, images: Sequence[Image] = ()
    ) -> Result:
        if not isinstance(prompt, str) or not prompt.strip():
            raise ConfigError("The task is empty.")
        if images:
            raise ConfigError("A run through a hub takes no images.")
        if self.running and not self._cancelled:
            raise SessionError("The session is busy: wait for its run to end, or cancel it.")
        await self.finish()
        if self._http.is_closed:
            raise SessionError("The session is closed.")
        self._listener, self._listener_error, self._cancelled = listener, None, False
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self._run(replace_surrogates(prompt)))
        try:
            result = await asyncio.shield(self._task)
        except asyncio.CancelledError:
            await self.finish()
            raise
        if self._listener_error:
            raise self._listener_error
        return result

    async def _run(self, prompt: str) -> Result:
        request = replace(self._template, prompt=prompt, session=self.id or None)
        once = {"Idempotency-Key": os.urandom(16).hex()}
        state = (await self._post("/v1/runs", request, _START_SECONDS, once)).json()
        self.id, route = state["session_id"], f"/v1/runs/{state['id']}"
        follower = _Follower(self._http, route)
        helpers = [asyncio.create_task(self._cancel_when_asked(route, follower))]
        try:
            async with contextlib.aclosing(follower.read()) as stream:
                async for event in stream:
                    self._tell(event)
                    if isinstance(event, events.ToolRequested):
                        helpers.append(asyncio.create_task(self._serve_tool(route, event)))
                    elif isinstance(event, events.RunFinished):
                        return event.result
            raise AssertionError("the stream ends only by raising")
        except SobaError as error:
            status: RunStatus = "cancelled" if self._cancelled else "failed"
            result = Result(
                status=status, error=RunError(error.code, str(error)), session_id=self.id
            )
            self._tell(events.RunFinished(run_id=state["id"], seq=follower.seq + 1, result=result))
            return result
        finally:
            for helper in helpers:
                helper.cancel()
            await asyncio.gather(*helpers, return_exceptions=True)

    def _tell(self, event: Event) -> None:
        if isinstance(event, events.Routed):
            self.served_by = (event.runtime, event.model)
        elif isinstance(event, events.RunFinished):
            self.meter.add(event.result)
        try:
            if self._listener:
                self._listener(event)
        except Exception as error:
            self._listener, self._listener_error = None, error
            self.cancel()

    async def _cancel_when_asked(self, route: str, follower: "_Follower") -> None:
        await self._stopping.wait()
        follower.patience = _START_SECONDS
        await self._post(f"{route}/cancel", {}, _PATIENCE_SECONDS)

    async def _serve_tool(self, route: str, call: events.ToolRequested) -> None:
        async def refuse(request: object) -> Decision:
            return Decision(False)

        result = ToolResult(f"There is no tool `{call.name}`.", is_error=True)
        if tool := self._tools.get(call.name):
            result = await call_tool(
                tool,
                call.arguments,
                ToolContext(call.call_id, _RESULT_BYTES, lambda _: None, refuse),
            )
        answer = ToolAnswer(
            call.call_id, head_and_tail(result.text, _RESULT_BYTES), result.is_error
        )
        await self._post(f"{route}/tool-results", answer, _PATIENCE_SECONDS)

    async def _post(
        self, route: str, body: object, patience: float, headers: dict[str, str] | None = None
    ) -> httpx2.Response:
        """Each of these is safe to send again."""
        pauses = _Pauses(self._http, patience)
        while True:
            try:
                response = await self._http.post(
                    route, content=msgspec.json.encode(body), headers=headers
                )
                if response.is_success:
                    return response
                if response.status_code >= 500:
                    pauses.patience = max(patience, _UNSURE_SECONDS)
                await pauses.after_refusal(response)
            except httpx2.HTTPError as error:
                if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                    pauses.patience = max(patience, _UNSURE_SECONDS)
                await pauses.after_break(error)


class _Follower:
    """Reads a run's events once each and in order, across any number of connections."""

    def __init__(self, http: httpx2.AsyncClient, route: str) -> None:
        self.seq = 0
        self.patience: float = _PATIENCE_SECONDS
        self._http, self._route = http, f"{route}/events"

    async def read(self) -> AsyncGenerator[Event, None]:
        pauses = _Pauses(self._http, self.patience)
        while True:
            pauses.patience = self.patience
            try:
                async with self._http.stream(
                    "GET", self._route, headers={"Last-Event-ID": str(self.seq)}
                ) as response:
                    if not response.is_success:
                        await response.aread()
                        await pauses.after_refusal(response)
                        continue
                    try:
                        async for sent in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                            self.seq = int(sent.id)
                            with contextlib.suppress(
                                KeyError, ValueError
                            ):  # one from a later version
                                fields = msgspec.json.decode(sent.data)
                                event = msgspec.convert(fields, _KINDS[fields["type"]])
                                yield event
                    finally:
                        pauses = _Pauses(self._http, self.patience)
                await pauses.after_break(None)
            except httpx2.HTTPError as error:
                await pauses.after_break(error)


class _Pauses:
    """Waits before the next try, or raises once that is of no use."""

    def __init__(self, http: httpx2.AsyncClient, patience: float) -> None:
        self._hub = redact_url(str(http.base_url)).rstrip("/")
        self.patience = patience
        self._began, self._next = time.monotonic(), 0.05

    async def after_break(self, error: Exception | None) -> None:
        message = f"The hub at {self._hub} cannot be reached: {error or 'it hung up'}."
        await self._wait(HubError("hub_lost", message), None)

    async def after_refusal(self, response: httpx2.Response) -> None:
        said: dict[str, Any] = {}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            said = dict(response.json()["error"])
        code, status = str(said.get("code", "hub")), response.status_code
        message = str(said.get("message", f"The hub answered HTTP {status}."))
        if status == 429 or status >= 500:
            asked = response.headers.get("retry-after", "")
            return await self._wait(
                HubError(code, message), int(asked) if asked.isdecimal() else None
            )
        if status == 404 and message == "Not Found.":  # the route, and nothing in it
            message = f"There is no hub at {self._hub}. Give its address without /v1."
        if code == "no_runtime":
            raise NoRuntime(
                msgspec.convert(said.get("passed_over", ()), list[RejectedRuntime]), message
            )
        raise (SessionError if code in ("session_busy", "not_found") else ConfigError)(message)

    async def _wait(self, error: SobaError, asked: float | None) -> None:
        pause, self._next = asked or self._next, min(2, self._next * 2)
        if time.monotonic() + pause - self._began > self.patience:
            raise error
        await asyncio.sleep(pause)
