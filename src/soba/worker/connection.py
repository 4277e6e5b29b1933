"""The connection to one hub, which is made again for as long as the grant stands."""

import asyncio
import contextlib
import random

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from soba.core import hub_protocol
from soba.core.errors import ConfigError
from soba.core.hub_protocol import EventBatch, HubMessage, WorkerMessage
from soba.system.http import is_loopback, websocket_proxy
from soba.worker.grant_worker import GrantWorker

_decode = msgspec.json.Decoder(HubMessage).decode
_SURVEY_SECONDS = 60
_LONGEST_PAUSE = 15
_FAREWELL_SECONDS = 3


def checked_address(address: str) -> str:
    if not address.startswith(("https://", "http://")):
        raise ConfigError("A hub's address starts with https://.")
    if address.startswith("http://") and not is_loopback(address):
        raise ConfigError("A hub that is not on this machine must be reached over https://.")
    return address.rstrip("/")


async def keep_connected(post: GrantWorker) -> None:
    """Returns only if the machine is revoked. Cancelling ends the work in order."""
    await post.survey()
    surveying = asyncio.create_task(_keep_surveying(post))
    dialling = asyncio.create_task(_dial(post))
    try:
        await asyncio.shield(dialling)
    finally:
        await post.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                while post.attempts and not dialling.done():
                    await asyncio.sleep(0.02)
        for task in (surveying, dialling):
            task.cancel()
        await asyncio.wait([surveying, dialling])


async def _keep_surveying(post: GrantWorker) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(post.stale.wait(), _SURVEY_SECONDS)
        await post.survey()


async def _dial(post: GrantWorker) -> None:
    grant, failures = post.grant, 0
    address = f"ws{checked_address(grant.hub).removeprefix('http')}/v1/worker"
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
                post.log(f"Connected to {grant.hub}")
                failures = 0
                await _converse(post, socket)
        except (OSError, WebSocketException) as error:
            code = error.rcvd.code if isinstance(error, ConnectionClosed) and error.rcvd else None
            if code == hub_protocol.REVOKED:
                post.log(
                    "The hub has revoked this grant. Unless you ended or replaced it here, "
                    f"tidy up with: soba-worker unpair {grant.id}"
                )
                return
            if not failures:
                post.log(f"No connection to {grant.hub}: {error}. Trying again.")
            failures = (
                20
                if code in (hub_protocol.INCOMPATIBLE, hub_protocol.REPLACED)
                else min(20, failures + 1)
            )
        await asyncio.sleep(min(_LONGEST_PAUSE, 0.05 * 2**failures) * random.uniform(0.5, 1))


async def _converse(post: GrantWorker, socket: ClientConnection) -> None:
    async def send(message: WorkerMessage) -> None:
        with contextlib.suppress(ConnectionClosed):  # which the reader reports
            await socket.send(msgspec.json.encode(message))

    async def speak() -> None:
        told = None
        while True:
            post.news.clear()
            if (status := post.status()) != told:
                await send(told := status)
            for attempt in list(post.attempts.values()):
                if attempt.outbox.waiting and not attempt.in_flight:
                    attempt.in_flight, outbox = True, attempt.outbox
                    await send(
                        EventBatch(attempt.run, attempt.number, outbox.acknowledged, outbox.batch())
                    )
            await post.news.wait()

    speaking = asyncio.create_task(speak())
    try:
        while True:
            data = await socket.recv()
            try:
                order = _decode(data)
            except (ValueError, RecursionError):
                continue
            post.obey(order, send)
    finally:
        speaking.cancel()
        post.disconnected()
