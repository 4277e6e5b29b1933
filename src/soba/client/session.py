"""A session whose runs are served through a hub. The app's own tools still run in this process."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NoReturn

import httpx2
from msgspec.structs import replace

from soba.client.backoff import HubError
from soba.client.event_stream import EventStreamReader
from soba.client.kept_files import with_hub_files
from soba.client.posted_run import PostedRun
from soba.client.request_inputs import with_attachments
from soba.client.tool_results import post_tool_result
from soba.core import events
from soba.core.accounting import UsageTotals
from soba.core.clock import event_time
from soba.core.errors import ConfigError, SessionError, SobaError, ToolError
from soba.core.events import Emit, Event
from soba.core.hub_protocol import RunRequest
from soba.core.images import Image
from soba.core.protocols import ToolContext, ToolProtocol, ToolResult
from soba.core.results import Result, RunError, RunStatus
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.core.text import head_and_tail, replace_surrogates
from soba.engine.output.conversion import with_converted_output
from soba.engine.remote.partial_receipt import PartialReceipt
from soba.engine.run_tracing import traced
from soba.engine.tool_pipeline import call_tool
from soba.system.http import httpx_proxy_options, is_loopback

_CANCEL_SECONDS = 10
"""How long a cancellation may take to reach the hub, and a caller that has left may wait."""
_EXIT_SECONDS = 5
"""How long a cancellation may hold up a program that is exiting."""
_LONG_RETRY_SECONDS = 300
"""How long to retry during a run."""
_MAX_TOOL_RESULT_BYTES = 1 << 20
# The hub pings every ten seconds, so a much longer silence means that the connection is dead.
_HTTP_TIMEOUT = httpx2.Timeout(30, connect=10)


@contextlib.asynccontextmanager
async def open_remote(
    hub: str, key: str | None, template: RunRequest, tools: Sequence[ToolProtocol]
) -> AsyncIterator["RemoteSession"]:
    """Open a session on the hub at the URL `hub`, and cancel any unfinished run on leaving.

    `template` holds the options that every run's request repeats. Raises ConfigError if the URL
    or the key is malformed; the hub is not contacted until the first run.
    """
    connect = hub_connector(hub, key)
    async with connect() as http:
        session = RemoteSession(http, connect, template, tools)
        try:
            yield session
        finally:
            await session.cancel_and_wait()


def hub_connector(hub: str, key: str | None) -> Callable[[], httpx2.AsyncClient]:
    """Return what makes a client for a hub. Raises ConfigError for a malformed URL or key."""
    try:
        address = httpx2.URL(hub)
    except httpx2.InvalidURL as error:
        raise ConfigError(f"`hub` is not a URL: {error}.") from error
    if address.scheme not in ("http", "https"):
        raise ConfigError("`hub` must be an http:// or https:// URL.")
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError("A hub needs the app's key, in `key` or SOBA_HUB_KEY.")
    options = httpx_proxy_options(hub)
    options.setdefault("verify", hub.startswith("https://") or not is_loopback(hub))
    return functools.partial(
        httpx2.AsyncClient,
        base_url=hub,
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        **options,
        timeout=_HTTP_TIMEOUT,
    )


class RemoteSession:
    """Sends prompts to a hub one at a time, relays their events and runs the app's tools."""

    def __init__(
        self,
        http: httpx2.AsyncClient,
        connect: Callable[[], httpx2.AsyncClient],
        template: RunRequest,
        tools: Sequence[ToolProtocol],
    ) -> None:
        """`connect` makes another client like `http`."""
        self.id = template.session or ""
        self.totals = UsageTotals()
        """The tokens and the cost of the runs that have ended."""
        self.runtime_id = self.model = ""
        """The runtime and the model that the latest run was routed to."""
        self._http = http
        self._connect = connect
        self._template = template
        self._tools = {tool.spec.name: tool for tool in tools}
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Result] | None = None
        self._cancel_requested = asyncio.Event()
        self._cancelled = False
        self._abandoned = asyncio.Event()
        """Set when nobody wants the result of the current run any more."""
        self._listener: Emit | None = None
        self._listener_error: Exception | None = None

    @property
    def running(self) -> bool:
        """Whether a run is in progress, including one that is being cancelled."""
        return bool(self._task and not self._task.done())

    def cancel(self) -> None:
        """Ask the hub to cancel the current run, if there is one. Safe to call from any thread."""
        if self.running and not self._loop.is_closed():
            self._cancelled = True
            self._loop.call_soon_threadsafe(self._cancel_requested.set)

    async def cancel_and_wait(self) -> None:
        """Cancel the current run, if there is one, and wait a limited time for it to end."""
        if self._task and self.running:
            self._abandoned.set()
            self.cancel()
            await asyncio.wait([self._task])

    async def run(
        self,
        prompt: str,
        listener: Emit | None = None,
        images: Sequence[Image] = (),
        check: str | None = None,
        inputs: RunInputs = NO_INPUTS,
    ) -> Result:
        """Run `prompt` through the hub, passing each event to `listener`, and return the result.

        If the caller is cancelled or `listener` raises, the run is cancelled and ends first.
        """
        prompt = _checked_prompt(prompt)
        if self.running and not self._cancelled:
            raise SessionError("The session is busy: wait for its run to end, or cancel it.")
        await self.cancel_and_wait()
        if self._http.is_closed:
            raise SessionError("The session is closed.")
        with self._traced(prompt, listener) as self._listener:
            self._listener_error, self._cancelled = None, False
            self._cancel_requested, self._abandoned = asyncio.Event(), asyncio.Event()
            self._task = asyncio.create_task(self._run(prompt, check, images, inputs))
            try:
                result = await asyncio.shield(self._task)
            except asyncio.CancelledError:
                await self.cancel_and_wait()
                raise
        if self._listener_error:
            raise self._listener_error
        return result

    async def start(self, prompt: str, images: Sequence[Image], inputs: RunInputs) -> bytes:
        """Create a run that this session neither follows nor cancels. Returns the hub's answer."""
        run = await self._new_run(_checked_prompt(prompt), None, images, inputs)
        await run.create(self._http, lambda: False)
        return run.answer

    def request(self, prompt: str, check: str | None, inputs: RunInputs) -> RunRequest:
        """The request for the next run, without its images and files."""
        return replace(
            self._template,
            prompt=prompt,
            session=self.id or None,
            check=check or self._template.check,
            messages=None if self.id != (self._template.session or "") else self._template.messages,
            output_schema=inputs.output.schema if inputs.output else None,
            keep_files=inputs.keep_files,
            metadata=dict(inputs.metadata) or None,
        )

    def _traced(
        self, prompt: str, listener: Emit | None
    ) -> contextlib.AbstractContextManager[Emit | None]:
        return traced(prompt, listener, remote=True)

    async def _new_run(
        self, prompt: str, check: str | None, images: Sequence[Image], inputs: RunInputs
    ) -> PostedRun:
        request = self.request(prompt, check, inputs)
        request = await with_attachments(
            self._http, request, images, inputs.files, lambda: self._cancelled
        )
        return PostedRun(request)

    async def _run(
        self, prompt: str, check: str | None, images: Sequence[Image], inputs: RunInputs
    ) -> Result:
        run, receipt = await self._new_run(prompt, check, images, inputs), PartialReceipt()
        may_have_started = True
        try:
            async with asyncio.timeout(None) as deadline:
                result = await self._follow(run, receipt, deadline, inputs)
            if result:
                return result
            error, may_have_started = RunError("cancelled", "The run was cancelled."), False
        except TimeoutError:
            unknown = "its machine has yet to stop it" if run.cancel_sent else "it may continue"
            message = f"The hub did not report the end of the cancelled run, so {unknown}."
            error = RunError("cancelled" if run.cancel_sent else "hub_lost", message)
        except SobaError as failure:
            if not (run.id or (self._cancelled and isinstance(failure, HubError))):
                raise
            error = RunError(failure.code, str(failure))
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
            # The event loop is ending, and has cancelled the tasks that would tell the hub. They
            # may also be closing the session's client.
            with contextlib.suppress(TimeoutError, SobaError):
                async with asyncio.timeout(_EXIT_SECONDS), self._connect() as http:
                    await run.cancel(http, _EXIT_SECONDS)
            raise
        status: RunStatus = "cancelled" if self._cancelled else "failed"
        verified = False if run.request.check else None
        result = Result(status=status, error=error, session_id=self.id, verified=verified)
        result = receipt.fill(result) if may_have_started else replace(result, cost=0.0)
        result = with_hub_files(result, run.id, self._connect)
        self._emit(
            events.RunFinished(run_id=run.id, seq=run.seq + 1, time=event_time(), result=result)
        )
        return result

    async def _follow(
        self, run: PostedRun, receipt: PartialReceipt, deadline: asyncio.Timeout, inputs: RunInputs
    ) -> Result | None:
        """Create the run and relay its events. Returns None if a cancel kept it from starting."""
        created = asyncio.Event()
        tasks = [asyncio.create_task(self._forward_cancellation(run, created, deadline))]
        try:
            if not await run.create(self._http, lambda: self._cancelled):
                return None
            self.id = run.session_id
            created.set()
            # The queue survives a restart of the hub, so a run that may wait outlasts an outage.
            patience = _LONG_RETRY_SECONDS + run.request.wait_seconds
            reader = EventStreamReader(self._http, run.route, patience)
            tasks.append(asyncio.create_task(self._shorten_retries_on_cancel(reader)))
            async with contextlib.aclosing(reader.read()) as stream:
                async for event in stream:
                    run.seq = reader.seq
                    receipt.add(event)
                    if isinstance(event, events.RunFinished):
                        self._complete_result(event, run.id, inputs)
                    self._emit(event)
                    if isinstance(event, events.ToolRequested):
                        tasks.append(asyncio.create_task(self._run_tool(run.route, event)))
                    elif isinstance(event, events.RunFinished):
                        return event.result
            raise AssertionError("the stream ends only by raising")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _complete_result(self, event: events.RunFinished, run_id: str, inputs: RunInputs) -> None:
        """Give the hub's result the app's own type of `output`, and its `read_file`."""
        if inputs.output:
            plain = event.result
            event.result = with_converted_output(plain, inputs.output)
            if event.result.status == plain.status:
                event.set_plain_result(plain)
        event.result = with_hub_files(event.result, run_id, self._connect)

    def _emit(self, event: Event) -> None:
        if isinstance(event, events.Routed):
            self.runtime_id, self.model = event.runtime, event.model
        elif isinstance(event, events.RunFinished):
            # The cost in an incomplete receipt is only a lower bound.
            result = event.result
            self.totals.add(result if result.receipt_complete else replace(result, cost=None))
        try:
            if self._listener:
                self._listener(event)
        except Exception as error:
            self._listener, self._listener_error = None, error
            self._abandoned.set()
            self.cancel()

    async def _forward_cancellation(
        self, run: PostedRun, created: asyncio.Event, deadline: asyncio.Timeout
    ) -> None:
        await self._cancel_requested.wait()
        deadline.reschedule(self._loop.time() + _CANCEL_SECONDS)
        await created.wait()
        await run.cancel(self._http, _LONG_RETRY_SECONDS)
        if not (self._abandoned.is_set() or deadline.expired()):
            # The caller awaits the result, with its receipt, however long the machine takes.
            deadline.reschedule(None)
            await self._abandoned.wait()
            deadline.reschedule(self._loop.time() + _CANCEL_SECONDS)

    async def _shorten_retries_on_cancel(self, reader: EventStreamReader) -> None:
        await self._cancel_requested.wait()
        reader.timeout = _CANCEL_SECONDS

    async def _run_tool(self, route: str, call: events.ToolRequested) -> None:
        async def unavailable(request: object) -> NoReturn:
            raise ToolError("A tool that runs in the app cannot do that.")

        result = ToolResult(f"There is no tool `{call.name}`.", is_error=True)
        if tool := self._tools.get(call.name):
            result = await call_tool(
                tool,
                call.arguments,
                ToolContext(
                    call.call_id, _MAX_TOOL_RESULT_BYTES, lambda _: None, unavailable, unavailable
                ),
            )
        result = replace(result, text=head_and_tail(result.text, _MAX_TOOL_RESULT_BYTES))
        await post_tool_result(self._http, route, call.call_id, result, _LONG_RETRY_SECONDS)


def _checked_prompt(prompt: str) -> str:
    if not isinstance(prompt, str) or not prompt.strip():
        raise ConfigError("The task is empty.")
    return replace_surrogates(prompt)
