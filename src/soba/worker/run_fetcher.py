"""Asking a hub for its queued runs, one for each free slot."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from soba.core.hub_protocol import Priority, RunsQueued, TakeRuns
from soba.worker.concurrency import ConcurrencyLimiter, Slot, SlotPriority

_MAX_RUNS_PER_REQUEST = 8
"""Opening a session blocks the event loop briefly, and the hub's pings must still be answered."""
_RESERVATION_SECONDS = 10


class RunFetcher:
    """Reserves slots for the runs that a hub has queued, and then asks for those runs.

    Until it asks, a run stays on the hub, which can therefore move or end it safely.
    """

    def __init__(self, limiter: ConcurrencyLimiter, grant_id: str) -> None:
        self._limiter = limiter
        self._grant_id = grant_id
        self._queued = RunsQueued()
        self._has_queued = asyncio.Event()
        self._answered = asyncio.Event()
        self._reserved: list[Slot] = []

    def update(self, queued: RunsQueued) -> None:
        """Take the hub's latest count of its queued runs."""
        self._queued = queued
        if queued.interactive or queued.batch:
            self._has_queued.set()
        else:
            self._has_queued.clear()
        for slot in self._reserved:
            slot.priority = SlotPriority.of_run(self._priority, started=False)
        if queued.is_answer:
            self._answered.set()

    def slot_for(self, priority: Priority) -> Slot:
        """The slot of a run that has just arrived: a reserved one, or else one to wait for."""
        if self._reserved and self._reserved[-1].held:
            return self._reserved.pop()
        return Slot(self._grant_id, SlotPriority.of_run(priority, started=False))

    async def fetch(self, send: Callable[[TakeRuns], Awaitable[None]]) -> None:
        """Ask for runs whenever slots are free, until cancelled at the connection's end."""
        try:
            while True:
                await self._has_queued.wait()
                self._reserved.append(slot := self._new_slot())
                await self._limiter.acquire(slot)
                wanted = min(self._queued.interactive or self._queued.batch, _MAX_RUNS_PER_REQUEST)
                if not wanted:
                    self._release_unused()
                    continue
                while len(self._reserved) < wanted and self._limiter.try_acquire(
                    slot := self._new_slot()
                ):
                    self._reserved.append(slot)
                self._answered.clear()
                await send(TakeRuns(len(self._reserved), self._priority))
                # A hub that has lost its database must not keep slots from other apps.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RESERVATION_SECONDS):
                        await self._answered.wait()
                self._release_unused()
                await self._answered.wait()
        finally:
            self._release_unused()
            self.update(RunsQueued())

    @property
    def _priority(self) -> Priority:
        return "interactive" if self._queued.interactive else "batch"

    def _new_slot(self) -> Slot:
        return Slot(self._grant_id, SlotPriority.of_run(self._priority, started=False))

    def _release_unused(self) -> None:
        while self._reserved:
            self._limiter.release(self._reserved.pop())
