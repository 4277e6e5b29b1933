"""The WebSocket connection to a grant's hub, which reconnects until the grant is revoked."""

import asyncio
import contextlib
import random
from collections.abc import Callable

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from soba.core import hub_protocol
from soba.core.errors import ConfigError
from soba.core.hub_protocol import HubMessage
from soba.system.http import is_loopback, websocket_proxy
from soba.worker.grant_worker import GrantWorker
from soba.worker.grants import Grant
from soba.worker.hub_socket import HubSocket
from soba.worker.worker_process import ConnectionState

_decode = msgspec.json.Decoder(HubMessage).decode
_REFRESH_SECONDS = 60
_MAX_BACKOFF_SECONDS = 15
_DRAIN_SECONDS = 3
_REFUSAL_SECONDS = 0.5
"""A hub sends no welcome. It accepts any socket, and soon closes it on a worker it refuses."""
_TOKEN_CHECK_SECONDS = 15

ReportState = Callable[[ConnectionState], None]


def validate_hub_url(address: str) -> str:
    """Return a hub's URL without its trailing slash.

    Raises ConfigError unless the URL is https://, or http:// on this machine.
    """
    if not address.startswith(("https://", "http://")):
        raise ConfigError("A hub's address starts with https://.")
    if address.startswith("http://") and not is_loopback(address):
        raise ConfigError("A hub that is not on this machine must be reached over https://.")
    return address.rstrip("/")


async def is_revoked(grant: Grant) -> bool:
    """Whether the hub says that it has revoked a grant. Asking disturbs no other connection."""
    try:
        async with asyncio.timeout(_TOKEN_CHECK_SECONDS), _open_socket(grant) as socket:
            # A hub checks the token first, and then refuses this version before it registers it.
            await socket.send(msgspec.json.encode(hub_protocol.WorkerStatus(version=0)))
            await socket.recv()
    except (OSError, WebSocketException, ConfigError) as error:
        return _close_code(error) == hub_protocol.REVOKED
    return False


def _open_socket(grant: Grant) -> connect:
    return connect(
        f"ws{validate_hub_url(grant.hub).removeprefix('http')}/v1/worker",
        additional_headers={"Authorization": f"Bearer {grant.token}"},
        proxy=websocket_proxy(grant.hub),
        max_size=hub_protocol.MAX_MESSAGE_BYTES,
        compression=None,
        ping_interval=10,
        ping_timeout=20,
        close_timeout=1,
    )


def _close_code(error: Exception) -> int | None:
    return error.rcvd.code if isinstance(error, ConnectionClosed) and error.rcvd else None


async def keep_connected(worker: GrantWorker, report: ReportState) -> None:
    """Serve a grant over a connection to its hub, returning only if the grant is revoked.

    On cancellation the runs are stopped, and get a few seconds to send their last events.
    """
    await worker.state.refresh_offers()
    refreshing = asyncio.create_task(_refresh_offers_forever(worker))
    connecting = asyncio.create_task(_connect_until_revoked(worker, report))
    try:
        await asyncio.shield(connecting)
    finally:
        await worker.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while worker.attempts and not connecting.done():
                    await asyncio.sleep(0.02)
        for task in (refreshing, connecting):
            task.cancel()
        await asyncio.wait([refreshing, connecting])


async def _refresh_offers_forever(worker: GrantWorker) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.state.offers_stale.wait(), _REFRESH_SECONDS)
        await worker.state.refresh_offers()


async def _connect_until_revoked(worker: GrantWorker, report: ReportState) -> None:
    grant, failures = worker.state.grant, 0
    while True:
        try:
            async with _open_socket(grant) as socket:
                worker.state.log(f"Connected to {grant.hub}")
                failures = 0
                await _exchange_messages(worker, socket, report)
        except (OSError, WebSocketException) as error:
            code = _close_code(error)
            if code == hub_protocol.REVOKED:
                worker.state.log(
                    "The hub has revoked this grant. Unless you ended or replaced it here, "
                    f"tidy up with: soba-worker unpair {grant.id}"
                )
                report(ConnectionState("ended", "The hub has revoked this grant."))
                return
            report(ConnectionState("retrying", f"No connection to {grant.hub}: {error}."))
            if not failures:
                worker.state.log(f"No connection to {grant.hub}: {error}. Trying again.")
            failures = (
                20
                if code in (hub_protocol.INCOMPATIBLE, hub_protocol.REPLACED)
                else min(20, failures + 1)
            )
        await asyncio.sleep(min(_MAX_BACKOFF_SECONDS, 0.05 * 2**failures) * random.uniform(0.5, 1))


async def _exchange_messages(
    worker: GrantWorker, socket: ClientConnection, report: ReportState
) -> None:
    """Send status changes and events, and handle the hub's messages, until the socket closes."""

    hub = HubSocket(socket)
    send = hub.send

    async def send_updates() -> None:
        sent_status = None
        while True:
            worker.state.send_pending.clear()
            if (status := worker.status()) != sent_status:
                await send(sent_status := status)
            for attempt in list(worker.attempts.values()):
                if batch := attempt.next_batch():
                    await send(batch)
            await worker.state.send_pending.wait()

    async def report_if_kept() -> None:
        with contextlib.suppress(ConnectionClosed):
            await asyncio.sleep(_REFUSAL_SECONDS)
            await (await socket.ping())
            report(ConnectionState("connected"))

    jobs = send_updates(), worker.fetcher.fetch(send), report_if_kept()
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        while True:
            data = await socket.recv()
            try:
                message = _decode(data)
            except (ValueError, RecursionError):
                continue
            worker.handle_message(message, hub)
    finally:
        for task in tasks:
            task.cancel()
        worker.on_disconnect()
