"""The worker's slots, under seeded sequences of runs that start, wait, yield and are cancelled."""

import asyncio
import random

import pytest

from soba.worker import concurrency
from soba.worker.concurrency import ConcurrencyLimiter, RunSlot, Slot, SlotPriority


@pytest.mark.parametrize("seed", range(10))
def test_slots_are_never_exceeded_or_lost(seed, monkeypatch):
    monkeypatch.setitem(concurrency.MAX_SUSPENDED_RUNS, "model", 5)
    chance, limiter, slots = random.Random(seed), ConcurrencyLimiter(3), []
    limiter.set_grant_count(2)
    open_runs = set()

    async def pause():
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)
            holders = [slot.grant_id for slot in slots if slot.held]
            assert len(holders) <= 3 and all(holders.count(grant) <= 2 for grant in "ab")
            assert len(open_runs) <= 5 + 3

    async def wait_for_app(run_slot):
        await pause()
        async with run_slot.released():
            await pause()

    async def run():
        priority = chance.choice(["interactive", "batch"])
        slots.append(
            slot := Slot(chance.choice("ab"), SlotPriority.of_run(priority, started=False))
        )
        run_slot = RunSlot(limiter, slot, priority)
        try:
            await run_slot.acquire()
            open_runs.add(slot)
            for _ in range(3):
                await run_slot.yield_if_batch()
                assert slot.held
                async with asyncio.TaskGroup() as calls:
                    for _ in range(chance.randrange(3)):
                        calls.create_task(wait_for_app(run_slot))
                assert slot.held
        finally:
            open_runs.discard(slot)
            run_slot.close()

    async def main():
        tasks = []
        for _ in range(60):
            tasks.append(asyncio.create_task(run()))
            await pause()
            if chance.random() < 0.3:
                chance.choice(tasks).cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    endings = {type(ending) for ending in asyncio.run(main())}
    assert endings == {type(None), asyncio.CancelledError}
    assert all(limiter.try_acquire(Slot(grant, SlotPriority.NEW_RUN)) for grant in "aab")


def test_too_many_waiting_runs_keep_out_only_new_runs(monkeypatch):
    monkeypatch.setitem(concurrency.MAX_SUSPENDED_RUNS, "model", 1)
    limiter = ConcurrencyLimiter(1)

    async def run(answered):
        run_slot = RunSlot(limiter, Slot("a", SlotPriority.NEW_RUN), "interactive")
        await run_slot.acquire()
        async with run_slot.released():
            await answered.wait()
        run_slot.close()

    def has_room(priority):
        found = limiter.try_acquire(slot := Slot("a", priority))
        limiter.release(slot)
        return found

    async def main():
        answers = [asyncio.Event(), asyncio.Event()]
        first, second = (asyncio.create_task(run(one)) for one in answers)
        await asyncio.sleep(0)
        assert has_room(SlotPriority.COMPLETION) and not has_room(SlotPriority.NEW_RUN)
        answers[0].set()
        await first
        assert has_room(SlotPriority.NEW_RUN)
        answers[1].set()
        await second

    asyncio.run(main())
