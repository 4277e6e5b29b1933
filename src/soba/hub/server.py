"""Putting the hub together, and keeping it running."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable

import sqlalchemy as sa
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute

from soba.core.hub_protocol import MAX_MESSAGE_BYTES
from soba.hub import dispatch, hosted, pages
from soba.hub.database import DatabaseUnavailable
from soba.hub.errors import ApiError
from soba.hub.http import answer, hub_of, refuse
from soba.hub.offers import HostedOffers
from soba.hub.routes import OPERATIONS, Operation, openapi
from soba.hub.state import Hub
from soba.hub.worker_connections import Links

_READY_SECONDS = 3
_NOTICE_SECONDS = 5
_LAST_WORDS_SECONDS = 3
_log = logging.getLogger("soba.hub")


def _measured(operation: Operation) -> Route:
    async def handle(request: Request) -> Response:
        hub, start = hub_of(request), time.perf_counter()
        try:
            response = await operation.handler(request)
        except ApiError as refusal:
            response = await refuse(request, refusal)
        hub.latency.labels(operation.path).observe(time.perf_counter() - start)
        hub.requests.labels(operation.path, response.status_code).inc()
        return response

    # A user's id may hold a slash, which arrives decoded.
    return Route(
        operation.path.replace("{user}", "{user:path}"), handle, methods=[operation.method]
    )


async def _health(request: Request) -> Response:
    return answer({"status": "ok"})


async def _readiness(request: Request) -> Response:
    """A replica without NATS stays ready: all would fail at once, and runs do not need it."""
    hub = hub_of(request)
    if hub.draining.is_set():
        raise ApiError(503, "draining", "This replica is stopping.")
    try:
        await asyncio.wait_for(hub.db.run(lambda db: db.scalar(sa.select(1))), _READY_SECONDS)
    except TimeoutError:
        raise DatabaseUnavailable from None
    return answer({"status": "degraded" if hub.cut_off else "ok"})


async def _metrics(request: Request) -> Response:
    return Response(generate_latest(hub_of(request).metrics), media_type=CONTENT_TYPE_LATEST)


async def _openapi(request: Request) -> Response:
    return answer(openapi())


def application(hub: Hub, links: Links) -> Starlette:
    routes = [
        *map(_measured, OPERATIONS),
        WebSocketRoute("/v1/worker", links.serve),
        Route("/readyz", _readiness),
        Route("/healthz", _health),
        Route("/metrics", _metrics),
        Route("/openapi.json", _openapi),
        *pages.ROUTES,
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), refuse)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    app.state.hub = hub
    return app


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """Signals are the command's business."""
        return contextlib.nullcontext()


async def serve(hub: Hub, listener: socket.socket, ready: Callable[[], Awaitable[None]]) -> None:
    """Until `hub.draining` is set, and the drain is over. Runs on machines go on without it."""
    links, own_runs = Links(hub), hosted.HostedRuns(hub)
    offers = HostedOffers(hub)
    await offers.refresh()
    if hub.db.shared and not hub.bus.beyond:
        _log.warning("With no --nats, this must be the only replica, or completions will fail.")
    server = _Server(
        uvicorn.Config(
            application(hub, links),
            # No access log: the address of a sign-in link is its secret.
            access_log=False,
            log_level="warning",
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_ping_interval=10,
            ws_ping_timeout=20,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=3,
        )
    )

    async def sweep() -> None:
        lost = await hub.db.run(
            lambda db: dispatch.sweep(db, hub.policy, hub.db.well_for, hub.hosted)
        )
        hub.announce(lost)
        hub.count_endings(lost)

    async def forget() -> None:
        while await hub.db.run(dispatch.forget, hub.policy.retention):
            pass

    chores = [
        asyncio.create_task(_repeat(own_runs.serve, 1)),
        asyncio.create_task(_repeat(links.tend, 1)),
        asyncio.create_task(_repeat(links.beat, 1)),
        asyncio.create_task(_repeat(sweep, 1)),
        asyncio.create_task(_repeat(forget, min(60, hub.policy.retention))),
        asyncio.create_task(_repeat(offers.refresh_when_due, 0)),
    ]
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await ready()
        await hub.draining.wait()
        await _drain(hub, links, own_runs)
    finally:
        hub.closing.set()
        server.should_exit = True
        for chore in chores:
            chore.cancel()
        await asyncio.gather(serving, *chores, return_exceptions=True)
        await hub.db.settle(_LAST_WORDS_SECONDS)
        await hub.pool.aclose()


async def _drain(hub: Hub, links: Links, own_runs: hosted.HostedRuns) -> None:
    """Go on serving while there is work that no other replica could take over."""
    # Time for a load balancer to see that this replica is not ready.
    notice = time.monotonic() + _NOTICE_SECONDS * bool(hub.bus.beyond)

    def needed() -> bool:
        hub.leaving = time.monotonic() >= notice
        return own_runs.busy or links.busy or hub.completions > 0 or not hub.leaving

    await _while(lambda: needed() and not hub.closing.is_set(), hub.policy.drain)
    own_runs.abandon()
    await _while(lambda: own_runs.busy, _LAST_WORDS_SECONDS)


async def _while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except DatabaseUnavailable:  # which the database has logged
            pass
        except Exception:
            _log.exception("A chore failed, and is tried again")
        await asyncio.sleep(seconds)
