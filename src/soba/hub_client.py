"""`soba.Hub`: an app's client for a hub, which keeps no connection open between calls."""

import asyncio
import datetime
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar, Unpack

from soba.api.callbacks import OnEvent
from soba.api.opening import SessionKeywords, open_session
from soba.api.session import Files, Images, Session
from soba.client.attached_run import AttachedSession, find_run
from soba.client.hub_requests import decode_answer, fetch, path_segment
from soba.client.session import hub_connector
from soba.config.providers import env_value
from soba.core.errors import ConfigError
from soba.core.hub_responses import (
    DailyUsage,
    MachineInfo,
    MachineList,
    PairingLink,
    RunList,
    RunState,
    UsageReport,
)
from soba.core.offers import RuntimeMatchResult
from soba.core.results import Result, RunStatus
from soba.core.run_inputs import RunInputs
from soba.engine.app_tools import Tool, adapt_app_tool
from soba.session.attachments import load_images
from soba.session.local import LocalSession
from soba.session.run_keywords import with_run_keywords

T = TypeVar("T")

_PAGE_SIZE = 100


class Hub:
    """A client for a hub. It holds no connection, so threads and processes can share one.

    Every method blocks, and raises a SobaError if the hub refuses or stays unreachable. In
    asynchronous code, use `aattach`, and `asyncio.to_thread` for the others.
    """

    def __init__(self, url: str | None = None, key: str | None = None) -> None:
        """`url` is by default SOBA_HUB_URL, and `key` SOBA_HUB_KEY. The hub is not contacted."""
        if not (url := url or env_value("SOBA_HUB_URL")):
            raise ConfigError("Give the hub's `url`, or set SOBA_HUB_URL.")
        self._url, self._key = url, key or env_value("SOBA_HUB_KEY")
        self._connect = hub_connector(self._url, self._key)

    def link(self, user: str) -> PairingLink:
        """Return a pairing `code` for a user's machine, and a `url` that signs the user in."""
        return self._fetch(PairingLink, f"/v1/users/{path_segment(user, 'user')}/link", body={})

    def machines(self, user: str) -> list[MachineInfo]:
        """Return the machines that can serve a user, with their offers."""
        return self._fetch(MachineList, f"/v1/users/{path_segment(user, 'user')}/machines").data

    def route(self, **keywords: Unpack[SessionKeywords]) -> RuntimeMatchResult:
        """Explain which runtimes match a run with the keywords of `open_session`. Nothing runs."""
        if keywords.get("session"):
            raise ConfigError("`route` explains the match of a new session. Drop `session`.")
        request = _wait(_route_request(self._with_address(keywords)))
        return self._fetch(RuntimeMatchResult, "/v1/route", body=request)

    def start(
        self,
        prompt: str,
        *,
        images: Images = (),
        files: Files | None = None,
        **keywords: Unpack[SessionKeywords],
    ) -> RunState:
        """Start a run with the keywords of `soba.run`, and return its state without waiting.

        `tools` are only declared here. `attach` answers their calls, and has `on_event`.
        """
        starting = _start_run(prompt, images, files, self._with_address(keywords))
        return decode_answer(_wait(starting), RunState)

    def attach(
        self,
        run_id: str,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        on_event: OnEvent | None = None,
        output: Any = None,
    ) -> Result:
        """Follow a run to its result, from any process. Leaving early does not cancel it.

        Args:
            run_id: The `id` of a run, which may have ended.
            tools: They answer the calls to them that are still pending. Other calls are left.
            on_event: Gets each event, from the first.
            output: The type of `Result.output`, which is otherwise plain JSON.
        """
        if _in_event_loop():
            raise ConfigError("attach() would block this event loop. Use: await hub.aattach(...)")
        return asyncio.run(self.aattach(run_id, tools=tools, on_event=on_event, output=output))

    async def aattach(
        self,
        run_id: str,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        on_event: OnEvent | None = None,
        output: Any = None,
    ) -> Result:
        """The asynchronous `attach`. Cancelling it does not cancel the run."""
        app_tools = [adapt_app_tool(tool) for tool in tools]
        async with self._connect() as http:
            state = await find_run(http, run_id, answers_calls=bool(app_tools))
            attached = AttachedSession(http, self._connect, state, app_tools)
            # Only the hub knows whether the run keeps its files, so `read_file` may always ask.
            session = Session(attached, RunInputs(keep_files=True))
            try:
                return await session.run("-", on_event=on_event, output=output)
            finally:
                await attached.cancel_and_wait()

    def runs(
        self,
        user: str | None = None,
        *,
        state: Literal["queued", "running", RunStatus] | None = None,
        after: str | None = None,
        limit: int = _PAGE_SIZE,
    ) -> list[RunState]:
        """Return the newest `limit` runs, of one user or of all, from before the run `after`."""
        found: list[RunState] = []
        while True:
            size = min(_PAGE_SIZE, limit - len(found))
            query = {"user": user, "state": state, "after": after, "limit": size}
            page = self._fetch(RunList, "/v1/runs", query=query)
            found += page.data
            if not page.has_more or len(found) >= limit:
                return found
            after = found[-1].id

    def usage(
        self,
        user: str | None = None,
        *,
        since: datetime.date | str | None = None,
        until: datetime.date | str | None = None,
    ) -> list[DailyUsage]:
        """Return one user's usage, or the app's, by day, cost class and model.

        The period includes both days, in UTC. It is by default the last 366 days.
        """
        query = {"user": user, "since": _day(since), "until": _day(until)}
        return self._fetch(UsageReport, "/v1/usage", query=query).data

    def _with_address(self, keywords: SessionKeywords) -> SessionKeywords:
        if "on_event" in keywords:
            raise ConfigError("Nothing waits for the run here. Give `on_event` to `attach`.")
        if "hub" in keywords or "key" in keywords:
            raise ConfigError("A `Hub` has its own address and key. Drop `hub` and `key`.")
        return keywords | {"hub": self._url, "key": self._key}

    def _fetch(self, kind: type[T], route: str, **options: Any) -> T:
        async def ask() -> T:
            async with self._connect() as http:
                return await fetch(http, kind, route, **options)

        return _wait(ask())


async def _start_run(
    prompt: str, images: Images, files: Files | None, keywords: SessionKeywords
) -> bytes:
    """Create a run for `Hub.start`, and return the hub's answer."""
    async with open_session(**keywords) as session:
        assert not isinstance(session._inner, LocalSession)
        inputs = with_run_keywords(session._defaults, files, None, None)
        return await session._inner.start(prompt, load_images(images), inputs)


async def _route_request(keywords: SessionKeywords) -> object:
    """The request that a run with these keywords would send, for `Hub.route`."""
    async with open_session(**keywords) as session:
        assert not isinstance(session._inner, LocalSession)
        return session._inner.request("-", None, session._defaults)


def _day(value: datetime.date | str | None) -> datetime.date | str | None:
    """A `datetime`, which is a `date` too, as its day in UTC. Anything else as it is."""
    return value.astimezone(datetime.UTC).date() if isinstance(value, datetime.datetime) else value


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _wait(work: Coroutine[Any, Any, T]) -> T:
    """Run a short request to its end, even where a loop is running, as in a notebook."""
    if not _in_event_loop():
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
