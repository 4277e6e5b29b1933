"""The Python API: a session, and shortcuts for a single run."""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, cast

from msgspec import Struct
from msgspec.structs import replace

from soba.config.loader import StrPath, load
from soba.config.providers import env_value
from soba.config.validation import validate_check
from soba.core.approvals import USER_MESSAGE_PREFIX, ApprovalRequest, Decision
from soba.core.errors import ConfigError
from soba.core.events import Emit, RunFinished
from soba.core.models import CostClass
from soba.core.offers import Need, RuntimeRequirements
from soba.core.protocols import Approver
from soba.core.results import Result, Usage
from soba.core.run_inputs import NO_INPUTS, RunInputs
from soba.engine.app_tools import Tool, adapt_app_tool, run_in_daemon_thread
from soba.events import Event
from soba.session.app_options import parse_app_options
from soba.session.attachments import load_images
from soba.session.local import LocalSession, open_local
from soba.session.options import HookFunction, SessionOptions
from soba.session.rewind_result import RewindResult
from soba.session.run_keywords import with_run_keywords
from soba.session.stand_in import StandIn, find_stand_in

if TYPE_CHECKING:
    from soba.client.session import RemoteSession
    from soba.session.input_files import FileContent

Approve = Callable[[ApprovalRequest], bool | Decision | Awaitable[bool | Decision]]
Images = Iterable[StrPath | bytes]
Files = Mapping[str, "FileContent"]
Hooks = Mapping[str, HookFunction | Sequence[HookFunction]]
OnEvent = Callable[[Event], Any]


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
        if on_event is None or not _is_async(on_event):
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


class _SessionKeywords(TypedDict, total=False):
    """The keywords of `open_session`, which the single-run shortcuts pass on to it."""

    workspace: StrPath
    config_path: StrPath | None
    overrides: Mapping[str, Any] | None
    tools: Iterable[Tool | Callable[..., Any]]
    approve: Approve | None
    hooks: Hooks | None
    session: str | None
    add_dirs: Iterable[StrPath]
    save: bool
    accept: Sequence[CostClass] | None
    runtimes: Sequence[str] | None
    model: str | StandIn | None
    needs: Sequence[Need]
    max_cost: float | None
    handoff: bool
    check: str | None
    system: str | None
    instructions: str | None
    builtin_tools: Sequence[str] | None
    max_turns: int | None
    messages: Sequence[Mapping[str, str]] | None
    output: Any
    keep_files: bool
    metadata: Mapping[str, str] | None
    hub: str | Literal[False] | None
    key: str | None
    user: str | None
    wait_seconds: float
    priority: Literal["interactive", "batch"]


@contextlib.asynccontextmanager
async def open_session(
    workspace: StrPath = ".",
    *,
    config_path: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    tools: Iterable[Tool | Callable[..., Any]] = (),
    approve: Approve | None = None,
    hooks: Hooks | None = None,
    session: str | None = None,
    add_dirs: Iterable[StrPath] = (),
    save: bool = True,
    accept: Sequence[CostClass] | None = None,
    runtimes: Sequence[str] | None = None,
    model: str | StandIn | None = None,
    needs: Sequence[Need] = (),
    max_cost: float | None = None,
    handoff: bool = False,
    check: str | None = None,
    system: str | None = None,
    instructions: str | None = None,
    builtin_tools: Sequence[str] | None = None,
    max_turns: int | None = None,
    messages: Sequence[Mapping[str, str]] | None = None,
    output: Any = None,
    keep_files: bool = False,
    metadata: Mapping[str, str] | None = None,
    hub: str | Literal[False] | None = None,
    key: str | None = None,
    user: str | None = None,
    wait_seconds: float = 0,
    priority: Literal["interactive", "batch"] = "interactive",
) -> AsyncIterator[Session]:
    """Open a session for an `async with` block, or raise a SobaError.

    Args:
        workspace: The folder to work in.
        config_path: A configuration file with the user's authority.
        overrides: Settings keyed as in the file, with the authority of flags.
        tools: The app's own tools: typed functions, or `Tool` objects.
        approve: Answers each approval request with True, False or a `Decision`. Without it, every
            request is denied.
        hooks: For each event, such as `PreToolUse`, a function or a list of them. Each gets the
            input of a hook's script as a dict, and returns None or a script's JSON answer.
        session: The id of a saved session to resume.
        add_dirs: More folders that tools may read and write.
        save: Whether to keep the runs' records and the session's log, which resuming needs.
        accept: The cost classes that may serve, best first. With this or `runtimes`, the runtime is
            matched against what the machine offers; with neither, it is the configured one.
        runtimes: The runtimes that may serve, best first.
        model: The model, which is never swapped for another, or a `testing.ScriptedModel`.
        needs: What the runtime must have, of `files`, `shell` and `vision`.
        max_cost: The limit on each run's cost, in US dollars.
        handoff: Whether the session may move to another accepted runtime: at a plan's limit, or,
            through a hub, when its machine is off.
        check: The command that defines success. Soba runs it when the model answers, sends a
            failure back to the model, and reports the verdict as `Result.verified`.
        system: The system prompt, in place of Soba's own.
        instructions: Text to add to the system prompt.
        builtin_tools: The names of Soba's own tools to offer, if not all.
        max_turns: The limit on each run's turns. Through a hub, it can only lower the owner's.
        messages: An earlier conversation to begin with, each a `role` and its `content`.
        output: The type or JSON Schema of each run's `Result.output`.
        keep_files: Whether `Result.read_file` can give the files that a run changed.
        metadata: The app's own labels for each run.
        hub: A hub's URL, by default SOBA_HUB_URL. The run is then served there, and only `tools`,
            `session` and the keywords from `accept` onwards apply. False forces a local run.
        key: The app's key on the hub, by default SOBA_HUB_KEY.
        user: The hub user whose machines serve the run.
        wait_seconds: How long a hub's run may wait for a machine that is offline, up to 7 days.
        priority: With `batch`, a hub's run yields its machine to interactive runs and completions.
    """
    if isinstance(add_dirs, str):
        raise ConfigError("`add_dirs` must be a list of folders, not one string.")
    validate_check(check)
    defaults = with_run_keywords(RunInputs(keep_files=keep_files), None, output, metadata)
    app_options = parse_app_options(
        system, instructions, builtin_tools, max_turns, messages, session
    )
    app_tools = [adapt_app_tool(tool) for tool in tools]
    hook_functions = {}
    if hooks not in (None, {}):
        from soba.session.hooks.handlers import validate_functions

        hook_functions = validate_functions(hooks)
    stand_in, hub_url = find_stand_in(model), _hub_url(hub)
    if isinstance(model, StandIn):
        model = None
    # A test needs no SOBA_HUB_URL, even if the app relies on it.
    needs_hub = key is not None or user is not None or wait_seconds or priority != "interactive"
    if hub_url or (stand_in and needs_hub and hub is not False):
        if hook_functions:
            raise ConfigError(
                "A run through a hub happens elsewhere, and has no hooks. Drop `hooks`."
            )
        from soba.client.session import open_remote
        from soba.routing.requests import parse_run_request

        if config_path or overrides or approve or add_dirs or not save or str(workspace) != ".":
            raise ConfigError(
                "Through a hub, folders, settings and approvals are the machine owner's. Drop "
                "`workspace`, `config_path`, `overrides`, `approve`, `add_dirs` and `save`."
            )
        request = parse_run_request(
            user=user,
            accept=accept,
            runtimes=runtimes,
            model=model,
            needs=needs,
            tools=[tool.spec for tool in app_tools],
            max_cost=max_cost,
            session=session,
            handoff=handoff,
            check=check,
            wait_seconds=wait_seconds or None,  # a 0.0 would be sent, and an older hub refuse it
            priority=priority,
            **app_options,
        )
        async with (
            stand_in._open_remote(request, app_tools)
            if stand_in
            else open_remote(hub_url or "", key or env_value("SOBA_HUB_KEY"), request, app_tools)
        ) as remote:
            yield Session(remote, defaults)
        return

    if key is not None or user is not None:
        raise ConfigError("`key` and `user` are for a hub. Give `hub`, or set SOBA_HUB_URL.")
    if wait_seconds or priority != "interactive":
        raise ConfigError(
            "`wait_seconds` and `priority` are for a hub's queue. Give `hub`, or set SOBA_HUB_URL."
        )
    should_match = accept is not None or runtimes is not None
    explicit = {"model": None if should_match else model, "maxCost": max_cost}
    settings = {**(overrides or {}), **{key: v for key, v in explicit.items() if v is not None}}
    config = (stand_in._load_config if stand_in else load)(workspace, config_path, settings)
    requirements = None
    if should_match or needs or handoff:
        from soba.routing.requests import parse_requirements

        requirements = parse_requirements(
            accept=accept,
            runtimes=runtimes,
            model=model,
            needs=needs,
            app_tools=bool(app_tools),
            max_cost=config.settings.max_cost,
        )
    options = SessionOptions(
        tools=app_tools,
        hook_functions=hook_functions,
        approve=_make_approver(approve) if approve else None,
        resume=session,
        added=list(add_dirs),
        check=check,
        save=save,
        record=save,
        requirements=requirements if should_match else None,
        fallback=requirements or RuntimeRequirements(),
        handoff=handoff,
        **app_options,
    )
    async with (stand_in._open_local if stand_in else open_local)(config, options) as local:
        opened = Session(local, defaults)
        try:
            yield opened
        finally:
            await opened._close_forks()


@contextlib.asynccontextmanager
async def _open_for_one_run(keywords: _SessionKeywords) -> AsyncIterator[Session]:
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
    **keywords: Unpack[_SessionKeywords],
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
    **keywords: Unpack[_SessionKeywords],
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
    **keywords: Unpack[_SessionKeywords],
) -> AsyncGenerator[Event, None]:
    """Run `prompt` in a session of its own, and yield its events.

    Takes the keywords of `open_session`.
    """
    if _hub_url(keywords.get("hub")):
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


async def start_on_hub(
    prompt: str, images: Images, files: Files | None, keywords: _SessionKeywords
) -> bytes:
    """Create a run for `Hub.start`, and return the hub's answer."""
    async with open_session(**keywords) as session:
        assert not isinstance(session._inner, LocalSession)
        inputs = with_run_keywords(session._defaults, files, None, None)
        return await session._inner.start(prompt, load_images(images), inputs)


async def hub_request(keywords: _SessionKeywords) -> object:
    """The request that a run with these keywords would send, for `Hub.route`."""
    async with open_session(**keywords) as session:
        assert not isinstance(session._inner, LocalSession)
        return session._inner.request("-", None, session._defaults)


def _hub_url(hub: str | Literal[False] | None) -> str | None:
    return None if hub is False else hub or env_value("SOBA_HUB_URL")


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _make_approver(approve: Approve) -> Approver:
    """Adapt an app's `approve` callback, sync or async, to the `Approver` interface."""

    async def ask(request: ApprovalRequest) -> Decision:
        answer = (
            approve(request)
            if _is_async(approve)
            else await run_in_daemon_thread(lambda: approve(request))
        )
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Decision):
            return _with_user_message(answer)
        # Only True allows: the "n" that a prompt returns is truthy too.
        return Decision(answer is True)

    return ask


def _with_user_message(decision: Decision) -> Decision:
    """Move the words after the documented prefix of a `reason` to `user_message`."""
    if decision.user_message or not decision.reason.startswith(USER_MESSAGE_PREFIX):
        return decision
    words = decision.reason.removeprefix(USER_MESSAGE_PREFIX)
    return replace(decision, reason="", user_message=words)
