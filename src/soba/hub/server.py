"""Builds the hub's web application, and runs it with its periodic tasks until shutdown."""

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
from soba.hub import dispatch, hosted_worker, kept_files, queue_deadlines, retention
from soba.hub.database import Database, DatabaseUnavailable
from soba.hub.errors import ApiError
from soba.hub.hosted_offers import HostedOffers
from soba.hub.http import count_refusal, error_response, get_hub, json_response
from soba.hub.openapi_document import build_openapi_document
from soba.hub.pages.routes import ROUTES as PAGE_ROUTES
from soba.hub.routes import OPERATIONS, ApiOperation
from soba.hub.state import Hub
from soba.hub.unknown_routes import ROUTING_ERROR_HANDLERS
from soba.hub.unread_bodies import DiscardUnreadBodies
from soba.hub.webhook_sender import WebhookSender
from soba.hub.websocket_ping import PingableWebSocketProtocol
from soba.hub.worker_connections import WorkerConnections
from soba.system import tracing

_READINESS_TIMEOUT_SECONDS = 3
_LOAD_BALANCER_SECONDS = 5
_FINAL_WRITES_SECONDS = 3
_FROZEN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, or a request could cross its closing."""
_log = logging.getLogger("soba.hub")


def _route_with_metrics(operation: ApiOperation) -> Route:
    """Build an API route that records its latency and response status."""

    async def handle(request: Request) -> Response:
        hub, start = get_hub(request), time.perf_counter()
        name = f"{operation.method} {operation.path}"
        with tracing.server_span(name, request.headers.get("traceparent")) as span:
            try:
                response = await operation.handler(request)
            except Exception as error:
                if operation.starts_work:
                    count_refusal(request, error)
                if not isinstance(error, ApiError):
                    raise
                response = await error_response(request, error)
            if span:
                span.set_attribute("http.request.method", operation.method)
                span.set_attribute("http.route", operation.path)
                span.set_attribute("http.response.status_code", response.status_code)
        hub.latency.labels(operation.path).observe(time.perf_counter() - start)
        hub.requests.labels(operation.path, response.status_code).inc()
        return response

    # A user's id may hold a slash, which arrives decoded.
    return Route(
        operation.path.replace("{user}", "{user:path}"), handle, methods=[operation.method]
    )


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _readiness(request: Request) -> Response:
    """Report whether this replica should get traffic.

    A replica without NATS stays ready, because every replica would fail the check at once, and runs
    do not need NATS.
    """
    hub = get_hub(request)
    if hub.draining.is_set():
        raise ApiError(503, "draining", "This replica is stopping.")
    try:
        await asyncio.wait_for(
            hub.db.run(lambda db: db.scalar(sa.select(1))), _READINESS_TIMEOUT_SECONDS
        )
    except TimeoutError:
        raise DatabaseUnavailable from None
    return json_response({"status": "degraded" if hub.nats_disconnected else "ok"})


async def _metrics(request: Request) -> Response:
    return Response(generate_latest(get_hub(request).metrics), media_type=CONTENT_TYPE_LATEST)


async def _openapi(request: Request) -> Response:
    return json_response(build_openapi_document())


def create_app(hub: Hub, connections: WorkerConnections) -> Starlette:
    """Build the Starlette application: the API, the worker socket, monitoring and the pages."""
    routes = [
        *map(_route_with_metrics, OPERATIONS),
        WebSocketRoute("/v1/worker", connections.serve),
        *kept_files.WORKER_ROUTES,
        Route("/readyz", _readiness),
        Route("/healthz", _health),
        Route("/metrics", _metrics),
        Route("/openapi.json", _openapi),
        *PAGE_ROUTES,
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), error_response)
    app = Starlette(routes=routes, exception_handlers={**handlers, **ROUTING_ERROR_HANDLERS})
    app.router.redirect_slashes = False
    app.state.hub = hub
    return app


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """Install no signal handlers, because `soba hub serve` has its own."""
        return contextlib.nullcontext()


class _Uptime:
    """Notices that this replica has slept or was frozen, and so could not renew any lease."""

    def __init__(self, db: Database) -> None:
        self._db = db
        # The wall clock, as leases use it, and the monotonic one stands still during a suspend.
        self._last_read, self._woke = time.time(), 0.0

    def healthy_seconds(self) -> float:
        """The time since the last outage of the replica or its database. Call it every second."""
        now = time.time()
        if now - self._last_read > _FROZEN_SECONDS:
            self._woke = now
        self._last_read, self._woke = now, min(self._woke, now)
        return min(now - self._woke, self._db.healthy_seconds)


async def serve(hub: Hub, listener: socket.socket, on_ready: Callable[[], Awaitable[None]]) -> None:
    """Serve until `hub.draining` is set and the drain has finished.

    `on_ready` is awaited once the server has been started. Runs on machines continue after this
    returns.
    """
    connections, hosted_runs = WorkerConnections(hub), hosted_worker.HostedWorker(hub)
    offers = HostedOffers(hub)
    await offers.refresh()
    if hub.db.supports_replicas and not hub.bus.transport:
        _log.warning("With no --nats, this must be the only replica, or completions will fail.")
    server = _Server(
        uvicorn.Config(
            DiscardUnreadBodies(create_app(hub, connections), hub.closing),
            # No access log: the address of a sign-in link is its secret.
            access_log=False,
            log_level="warning",
            lifespan="off",
            ws=PingableWebSocketProtocol,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_ping_interval=10,
            ws_ping_timeout=20,
            ws_per_message_deflate=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=3,
        )
    )

    uptime = _Uptime(hub.db)

    async def sweep() -> None:
        lost_runs = await hub.db.run(
            lambda db: dispatch.sweep_lost_runs(
                db, hub.options, uptime.healthy_seconds(), hub.hosted_offers
            )
        )
        hub.notify_changed(lost_runs)
        hub.count_finished(lost_runs)

    async def sweep_queue() -> None:
        while changed := await hub.db.run(
            lambda db: queue_deadlines.sweep(
                db, hub.options, uptime.healthy_seconds(), hub.hosted_offers
            )
        ):
            hub.notify_changed(changed)
            hub.count_finished(changed)

    async def purge() -> None:
        while await hub.db.run(retention.purge_expired, hub.options.retention_seconds):
            pass

    webhooks = WebhookSender(hub.db)
    periodic_tasks = [
        asyncio.create_task(_repeat(webhooks.drop_expired, 10)),
        asyncio.create_task(_repeat(webhooks.send_due, 0.02)),
        asyncio.create_task(_repeat(hosted_runs.serve, 1)),
        asyncio.create_task(_repeat(connections.renew_leases, 1)),
        asyncio.create_task(_repeat(connections.heartbeat, 1)),
        asyncio.create_task(_repeat(sweep, 1)),
        asyncio.create_task(_repeat(sweep_queue, 1)),
        asyncio.create_task(_repeat(hub.budgets.maintain_leases, 1)),
        asyncio.create_task(_repeat(hub.health.flush, 1)),
        asyncio.create_task(_repeat(purge, min(60, hub.options.retention_seconds))),
        asyncio.create_task(_repeat(offers.refresh_when_due, 0)),
    ]
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await on_ready()
        await hub.draining.wait()
        await _drain(hub, connections, hosted_runs)
    finally:
        hub.closing.set()
        server.should_exit = True
        for task in periodic_tasks:
            task.cancel()
        await asyncio.gather(serving, *periodic_tasks, return_exceptions=True)
        webhooks.close()
        hub.health.start_flush()
        await hub.db.wait_for_background(_FINAL_WRITES_SECONDS)
        await hub.pool.aclose()


async def _drain(
    hub: Hub, connections: WorkerConnections, hosted_runs: hosted_worker.HostedWorker
) -> None:
    """Keep serving, up to the drain timeout, while there is work that no other replica can take."""
    # Time for a load balancer to see that this replica is not ready.
    refuse_work_at = time.monotonic() + (_LOAD_BALANCER_SECONDS if hub.bus.transport else 0)

    def must_keep_serving() -> bool:
        hub.refusing_work = time.monotonic() >= refuse_work_at
        return (
            hosted_runs.busy
            or connections.busy
            or hub.active_completions > 0
            or not hub.refusing_work
        )

    await _wait_while(
        lambda: must_keep_serving() and not hub.closing.is_set(), hub.options.drain_seconds
    )
    hosted_runs.abandon()
    await _wait_while(lambda: hosted_runs.busy, _FINAL_WRITES_SECONDS)


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


async def _repeat(job: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await job()
        except DatabaseUnavailable:  # `Database` has already logged it
            pass
        except Exception:
            _log.exception("A chore failed, and is tried again")
        await asyncio.sleep(seconds)
