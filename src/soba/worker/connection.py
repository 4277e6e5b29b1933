"""The WebSocket connection to a grant's hub, which reconnects until the grant is revoked."""

import asyncio
import contextlib
import random

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from soba.core import hub_protocol
from soba.core.errors import ConfigError
from soba.core.hub_protocol import HubMessage
from soba.system.http import is_loopback, websocket_proxy
from soba.worker.grant_worker import GrantWorker
from soba.worker.hub_socket import HubSocket

_decode = msgspec.json.Decoder(HubMessage).decode
_REFRESH_SECONDS = 60
_MAX_BACKOFF_SECONDS = 15
_DRAIN_SECONDS = 3


def validate_hub_url(address: str) -> str:
    """Return a hub's URL without its trailing slash.

    Raises ConfigError unless the URL is https://, or http:// on this machine.
    """
    if not address.startswith(("https://", "http://")):
        raise ConfigError("A hub's address starts with https://.")
    if address.startswith("http://") and not is_loopback(address):
        raise ConfigError("A hub that is not on this machine must be reached over https://.")
    return address.rstrip("/")


async def keep_connected(worker: GrantWorker) -> None:
    """Serve a grant over a connection to its hub, returning only if the grant is revoked.

    On cancellation the runs are stopped, and get a few seconds to send their last events.
    """
    await worker.state.refresh_offers()
    refreshing = asyncio.create_task(_refresh_offers_forever(worker))
    connecting = asyncio.create_task(_connect_until_revoked(worker))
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


async def _connect_until_revoked(worker: GrantWorker) -> None:
    grant, failures = worker.state.grant, 0
    address = f"ws{validate_hub_url(grant.hub).removeprefix('http')}/v1/worker"
    while True:
        try:
            async with connect(
                address,
                additional_headers={"Authorization": f"Bearer {grant.token}"},
                proxy=websocket_proxy(grant.hub),
                max_size=hub_protocol.MAX_MESSAGE_BYTES,
                compression=None,
                ping_interval=10,
                ping_timeout=20,
                close_timeout=1,
            ) as socket:
                worker.state.log(f"Connected to {grant.hub}")
                failures = 0
                await _exchange_messages(worker, socket)
        except (OSError, WebSocketException) as error:
            code = error.rcvd.code if isinstance(error, ConnectionClosed) and error.rcvd else None
            if code == hub_protocol.REVOKED:
                worker.state.log(
                    "The hub has revoked this grant. Unless you ended or replaced it here, "
                    f"tidy up with: soba-worker unpair {grant.id}"
                )
                return
            if not failures:
                worker.state.log(f"No connection to {grant.hub}: {error}. Trying again.")
            failures = (
                20
                if code in (hub_protocol.INCOMPATIBLE, hub_protocol.REPLACED)
                else min(20, failures + 1)
            )
        await asyncio.sleep(min(_MAX_BACKOFF_SECONDS, 0.05 * 2**failures) * random.uniform(0.5, 1))


async def _exchange_messages(worker: GrantWorker, socket: ClientConnection) -> None:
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

    tasks = asyncio.create_task(send_updates()), asyncio.create_task(worker.fetcher.fetch(send))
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
