"""The limit on how many runs and completions a worker serves at once, across all grants."""

import asyncio
import contextlib
import enum
from collections import Counter
from collections.abc import AsyncIterator

from soba.core.hub_protocol import Priority

MAX_SUSPENDED_RUNS = {"model": 256, "agent": 16}
"""How many runs of each family may wait with no slot before each further one keeps a new run out.

That bounds the memory that an app can fill. An agent's run keeps a large process.
"""


class SlotPriority(enum.IntEnum):
    """Who gets a free slot first. Work that has begun goes before new work of its kind."""

    COMPLETION = 0
    STARTED_RUN = 1
    NEW_RUN = 2
    STARTED_BATCH_RUN = 3
    NEW_BATCH_RUN = 4

    @classmethod
    def of_run(cls, priority: Priority, *, started: bool) -> "SlotPriority":
        """The slot priority of a run with this request priority."""
        if priority == "batch":
            return cls.STARTED_BATCH_RUN if started else cls.NEW_BATCH_RUN
        return cls.STARTED_RUN if started else cls.NEW_RUN


class ConcurrencyLimiter:
    """A semaphore with priorities, which is shared by all grants.

    With several grants, none may hold every slot (unless there is only one slot), so a stuck app
    cannot stall the rest.
    """

    def __init__(self, max_slots: int) -> None:
        self.max_slots = max_slots
        self._grant_count = 1
        self._held: Counter[str] = Counter()
        self._waiting: dict[Slot, asyncio.Future[None]] = {}
        self._suspended: dict[str, list[Slot]] = {family: [] for family in MAX_SUSPENDED_RUNS}
        """For each family of runtime, the open runs that have given up their slot, in order."""

    def set_grant_count(self, count: int) -> None:
        """Say how many grants share the slots."""
        self._grant_count = count
        self._hand_out()

    def try_acquire(self, slot: "Slot") -> bool:
        """Give `slot` a place if one is free. Whoever still waits cannot use that place."""
        if not slot.held and self._has_room(slot, self._held):
            slot.held = True
            self._held[slot.grant_id] += 1
        return slot.held

    async def acquire(self, slot: "Slot") -> None:
        """Wait until `slot` is held. Equal priorities are served in order of arrival."""
        if self.try_acquire(slot):
            return
        self._waiting[slot] = granted = asyncio.get_running_loop().create_future()
        try:
            await granted
        except asyncio.CancelledError:
            self._waiting.pop(slot, None)
            self.release(slot)
            raise

    def release(self, slot: "Slot") -> None:
        """Free the place of `slot`, if it has one."""
        if slot.held:
            slot.held = False
            self._held[slot.grant_id] -= 1
            self._hand_out()

    def suspend(self, slot: "Slot", family: str) -> None:
        """Free the place of a run that stays open."""
        if slot not in self._suspended[family]:
            self._suspended[family].append(slot)
        self.release(slot)

    def end_suspension(self, slot: "Slot", family: str) -> None:
        """Note that a run which `suspend` was given has a place again, or has ended."""
        if slot in self._suspended[family]:
            self._suspended[family].remove(slot)
            self._hand_out()

    def is_wanted(self, slot: "Slot") -> bool:
        """Whether work of a higher priority is waiting, and could use the place of `slot`."""
        others = self._held - Counter([slot.grant_id])
        return any(
            waiting.priority < slot.priority and self._has_room(waiting, others)
            for waiting in self._waiting
        )

    def _hand_out(self) -> None:
        for slot in sorted(self._waiting, key=lambda waiting: waiting.priority):
            if self._held.total() >= self.max_slots:
                break
            if not self._waiting[slot].cancelled() and self.try_acquire(slot):
                self._waiting.pop(slot).set_result(None)

    def _has_room(self, slot: "Slot", held: Counter[str]) -> bool:
        # Only new runs are kept out: the waiting runs may depend on a completion, or on each other.
        if slot.priority in (SlotPriority.NEW_RUN, SlotPriority.NEW_BATCH_RUN):
            held = held + Counter(
                excess.grant_id
                for family, suspended in self._suspended.items()
                for excess in suspended[MAX_SUSPENDED_RUNS[family] :]
            )
        max_per_grant = max(1, self.max_slots - 1) if self._grant_count > 1 else self.max_slots
        return held.total() < self.max_slots and held[slot.grant_id] < max_per_grant


class Slot:
    """One piece of work's claim on a `ConcurrencyLimiter`. Its priority may change as it waits."""

    def __init__(self, grant_id: str, priority: SlotPriority) -> None:
        self.grant_id = grant_id
        self.priority = priority
        self.held = False


class RunSlot:
    """A run's slot, which it gives up while it waits for others or yields to them."""

    def __init__(self, limiter: ConcurrencyLimiter, slot: Slot, priority: Priority) -> None:
        self.family = "model"
        """The family of the run's runtime."""
        self._limiter = limiter
        self._slot = slot
        self._priority = priority
        self._closed = False
        self._waits = 0
        self._resuming = asyncio.Lock()

    async def acquire(self) -> None:
        """Wait for the slot with which the run starts, unless it was reserved."""
        await self._limiter.acquire(self._slot)
        self._slot.priority = SlotPriority.of_run(self._priority, started=True)

    def close(self) -> None:
        """Give the slot up for good."""
        self._closed = True
        self._limiter.end_suspension(self._slot, self.family)
        self._limiter.release(self._slot)

    @contextlib.asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Hold no slot during the block, and wait for one after the last such block."""
        self._waits += 1
        self._suspend()
        try:
            yield
        finally:
            self._waits -= 1
        await self._resume()

    async def yield_if_batch(self) -> None:
        """Let interactive work go first, if this is a batch run under Soba's loop.

        An agent is not held up between its steps, as its own timeouts go on running.
        """
        is_batch = self._priority == "batch" and self.family == "model"
        if is_batch and self._limiter.is_wanted(self._slot):
            self._suspend()
        await self._resume()

    def _suspend(self) -> None:
        if self._slot.held:
            self._limiter.suspend(self._slot, self.family)

    async def _resume(self) -> None:
        async with self._resuming:
            if not (self._slot.held or self._waits or self._closed):
                await self._limiter.acquire(self._slot)
                if self._waits or self._closed:  # either may have changed during the wait
                    self._limiter.release(self._slot)
                if self._slot.held:
                    self._limiter.end_suspension(self._slot, self.family)
