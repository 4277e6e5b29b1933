"""Sends the webhooks that are due, each app's independently of every other's."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from soba.core.formatting import plural
from soba.hub import webhook_queue
from soba.hub.database import Database
from soba.hub.webhook_events import QUEUED_FLAG
from soba.hub.webhook_queue import Delivery, Failure

_POLL_SECONDS = 1
"""How often to look for retries, and for deliveries that another replica has left."""
_LOG_SECONDS = 60
_MAX_LOOKUP_THREADS = 64
_log = logging.getLogger("soba.hub")


class WebhookSender:
    """One replica's sender. Create it in the running event loop, and close it at shutdown."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._loop = asyncio.get_running_loop()
        self._may_have_work = asyncio.Event()
        self._in_flight: dict[asyncio.Task[None], Delivery] = {}
        self._quiet_until: dict[str, float] = {}
        # Host names are looked up in this pool. The default one is so small that a single app's
        # dead name server could fill it. It also bounds how many images are resized at once.
        self._loop.set_default_executor(ThreadPoolExecutor(_MAX_LOOKUP_THREADS))
        db.on_commit(QUEUED_FLAG, self._wake_from_thread)

    async def send_due(self) -> None:
        """Start the deliveries that are due, then wait until there may be more."""
        self._may_have_work.clear()
        busy = Counter(delivery.app_id for delivery in self._in_flight.values())
        for delivery in await self._db.run(webhook_queue.claim_due, busy):
            self._in_flight[task := asyncio.create_task(self._deliver(delivery))] = delivery
            task.add_done_callback(self._on_done)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._may_have_work.wait()

    async def drop_expired(self) -> None:
        """Give up on the deliveries that are past the limits, and log that."""
        for app_id, count in (await self._db.run(webhook_queue.drop_expired)).items():
            _log.warning(
                "Gave up on %s for %s: they are kept for %s days, and only the newest %s.",
                *(plural(count, "webhook"), app_id),
                *(webhook_queue.MAX_AGE_DAYS, f"{webhook_queue.MAX_BACKLOG:,}"),
            )

    def close(self) -> None:
        """Abandon the requests in flight, and leave their deliveries to be sent again at once."""
        if self._in_flight:
            self._db.run_in_background(webhook_queue.release, list(self._in_flight.values()))
        for task in self._in_flight:
            task.cancel()

    def _wake_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._may_have_work.set)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        del self._in_flight[task]
        self._may_have_work.set()

    async def _deliver(self, delivery: Delivery) -> None:
        from soba.hub.webhook_request import post

        if failure := await post(delivery):
            await self._db.run_with_retry(webhook_queue.record_failure, delivery, failure)
            self._log_failure(delivery.app_id, failure)
        else:
            await self._db.run_with_retry(webhook_queue.record_success, delivery)

    def _log_failure(self, app_id: str, failure: Failure) -> None:
        if failure.is_gone:
            _log.warning(
                "The webhook of %s answered 410, so no more are sent. "
                "To resume: soba hub app set %s --webhook URL",
                *(app_id, app_id),
            )
        elif time.monotonic() >= self._quiet_until.get(app_id, 0):
            self._quiet_until[app_id] = time.monotonic() + _LOG_SECONDS
            _log.warning("A webhook for %s failed, and will be retried: %s", app_id, failure.reason)
