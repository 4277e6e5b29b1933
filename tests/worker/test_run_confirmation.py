"""When a run may take a step, given the hub's answers and the machine's clocks."""

import asyncio
import time
import types

import pytest

from soba.core.events import Notice
from soba.core.hub_protocol import EventsAck
from soba.worker import run_attempt, run_confirmation, sleep_detection
from soba.worker.run_attempt import RunAttempt


@pytest.fixture
def clocks(monkeypatch):
    """Clocks that move only when the test moves them."""
    now = types.SimpleNamespace(awake=100.0, wall=time.time())
    fake = types.SimpleNamespace(monotonic=lambda: now.awake, time=lambda: now.wall)
    for module in (sleep_detection, run_confirmation):
        monkeypatch.setattr(module, "time", fake)
    detector = sleep_detection.SleepDetector()
    monkeypatch.setattr(run_confirmation, "sleep_count", detector.read)
    monkeypatch.setattr(run_attempt, "_WATCH_SECONDS", 0)

    def stay_awake(seconds):
        for _ in range(seconds):
            now.awake, now.wall = now.awake + 1, now.wall + 1
            detector.read()

    now.stay_awake = stay_awake
    return now


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def step(attempt):
    task = asyncio.create_task(attempt.confirm())
    await settle()
    return task


async def answer(attempt, **fields):
    attempt.on_ack(EventsAck("run", 1, attempt.events.acknowledged, **fields))
    await settle()


async def started(folder):
    attempt = RunAttempt(folder, "run", 1)
    assert attempt.next_batch() is None
    first = await step(attempt)
    assert not first.done() and attempt.next_batch().events == []
    await answer(attempt)
    assert first.done() and (await step(attempt)).done()
    return attempt


def test_after_a_suspend_only_the_answer_to_a_later_empty_batch_counts(tmp_path, clocks):
    async def main():
        attempt = await started(tmp_path)
        clocks.stay_awake(20)
        assert attempt.next_batch().events == []
        attempt.events.add(Notice(code="a", message="b"))
        clocks.wall += 10  # the monotonic clock stands still
        steps = [await step(attempt), await step(attempt)]
        await answer(attempt)  # from before the suspend
        assert attempt.next_batch().events
        await answer(attempt)
        assert not any(one.done() for one in steps) and attempt.next_batch().events == []
        await answer(attempt)
        assert all(one.done() for one in steps)
        attempt.discard()

    asyncio.run(main())


@pytest.mark.parametrize("how", ["stop", "over", "cancel"])
def test_a_run_that_must_stop_is_not_confirmed(tmp_path, clocks, how):
    async def main():
        attempt = await started(tmp_path)
        attempt.task = asyncio.create_task(asyncio.Event().wait())
        clocks.wall += 10
        waiting = await step(attempt)
        attempt.next_batch()
        if how == "cancel":
            attempt.task.cancel()
        await answer(attempt, stop=how == "stop", over=how == "over")
        assert attempt.task.cancelled() and not waiting.done()

    asyncio.run(main())


def test_a_run_out_of_touch_waits_after_the_grace_period_and_then_gives_up(tmp_path, clocks):
    async def main():
        attempt, limits = await started(tmp_path), []
        attempt.session = types.SimpleNamespace(stop_at_limit=lambda code, _: limits.append(code))
        attempt.on_disconnect()
        clocks.stay_awake(119)
        assert (await step(attempt)).done()
        clocks.stay_awake(2)
        waiting = await step(attempt)
        clocks.awake += 10_000  # a stop, which does not count towards the limit
        await settle()
        clocks.stay_awake(599)
        await settle()
        assert not limits
        clocks.stay_awake(2)
        await settle()
        assert limits == ["unconfirmed"] and not waiting.done()

    asyncio.run(main())
