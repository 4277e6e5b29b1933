"""Ending real child processes."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import asynccontextmanager
from functools import partial

import pytest

from soba.system.process import (
    finishes_within,
    send_signal,
    signal_child,
    start_process,
    stop_process,
)

PIPE = asyncio.subprocess.PIPE
LONG = 20
OBEYS_TERM = "echo ready; exec sleep 60"
IGNORES_TERM = "trap '' TERM; echo ready; exec sleep 60"
REPORTS_TERM = "trap 'echo term' TERM; echo ready; while :; do sleep 0.01; done 2>/dev/null"


@asynccontextmanager
async def running(script):
    """A shell in its own session, once it has printed its first line."""
    process = await start_process(
        "/bin/sh", "-c", script, stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    try:
        assert await process.stdout.readline() == b"ready\n"
        yield process
    finally:
        signal_child(process, signal.SIGKILL, group=True)
        process.stdin.close()
        await process.communicate()


def to_group(process):
    return partial(send_signal, process.pid, group=True)


@pytest.mark.parametrize(
    ("script", "term_timeout", "ended_by"),
    [
        (OBEYS_TERM, LONG, signal.SIGTERM),
        (IGNORES_TERM, 0.1, signal.SIGKILL),
        (OBEYS_TERM, 0, signal.SIGKILL),
    ],
)
def test_kill_follows_term_only_after_the_grace_period(script, term_timeout, ended_by):
    async def main():
        async with running(script) as process:
            send, start = partial(signal_child, process), time.monotonic()
            assert not await stop_process(
                send, process.wait, term_timeout=term_timeout, kill_timeout=LONG
            )
            assert process.returncode == -ended_by
            assert (time.monotonic() - start >= term_timeout) == (ended_by == signal.SIGKILL)

    asyncio.run(main())


def test_a_process_that_exits_by_itself_gets_no_term():
    async def main():
        async with running("echo ready; read line; exit 3") as process:
            process.stdin.close()
            send = partial(signal_child, process)
            assert await stop_process(send, process.wait, exit_timeout=LONG, term_timeout=LONG)
            assert process.returncode == 3

    asyncio.run(main())


def test_what_a_reaped_leader_left_in_its_group_is_killed():
    async def main():
        async with running("trap '' TERM; sleep 60 & echo ready") as process:
            while process.returncode is None:
                await asyncio.sleep(0.01)
            await stop_process(to_group(process), process.stdout.read, term_timeout=0.05)
            # The pipe ends only with the last process that holds it.
            assert await finishes_within(process.stdout.read, LONG)

    asyncio.run(main())


def test_output_is_drained_while_a_process_ends():
    async def main():
        flood = "trap 'head -c 1000000 /dev/zero; exit 7' TERM; echo ready; read line"
        async with running(flood) as process:

            async def drain():
                await process.stdout.read()
                await process.wait()

            await stop_process(partial(signal_child, process), drain, term_timeout=LONG)
            assert process.returncode == 7

    asyncio.run(main())


@pytest.mark.parametrize("kill_on_cancel", [True, False])
def test_a_cancel_in_the_grace_period_kills_unless_told_not_to(kill_on_cancel):
    async def main():
        async with running(REPORTS_TERM) as process:
            stopping = asyncio.create_task(
                stop_process(
                    to_group(process),
                    process.wait,
                    term_timeout=LONG,
                    kill_on_cancel=kill_on_cancel,
                )
            )
            assert await process.stdout.readline() == b"term\n"
            stopping.cancel()
            with pytest.raises(asyncio.CancelledError):
                await stopping
            timeout = LONG if kill_on_cancel else 0.1
            assert await finishes_within(process.wait, timeout) == kill_on_cancel

    asyncio.run(main())


def test_a_task_that_is_being_cancelled_still_gives_the_grace_period():
    async def main():
        async with running(IGNORES_TERM) as process:
            asyncio.current_task().cancel()
            with pytest.raises(asyncio.CancelledError):
                await asyncio.sleep(LONG)
            start = time.monotonic()
            await stop_process(to_group(process), process.wait, term_timeout=0.1, kill_timeout=LONG)
            assert time.monotonic() - start >= 0.1 and process.returncode == -signal.SIGKILL

    asyncio.run(main())


@pytest.mark.parametrize("group", [False, True])
def test_a_reaped_child_is_not_signalled_though_its_id_is_in_use(group):
    with subprocess.Popen(["true"]) as reaped:
        pass
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        reaped.pid = other.pid
        assert not signal_child(reaped, signal.SIGKILL, group=group)
    assert other.returncode == 0
    assert not send_signal(other.pid, 0, group=group)


def test_a_cancelled_start_leaves_no_process():
    async def main():
        source, sink = os.pipe()
        starting = asyncio.create_task(
            start_process("sleep", "60", stdout=sink, start_new_session=True)
        )
        await asyncio.sleep(0)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting
        os.close(sink)
        os.set_blocking(source, False)
        assert os.read(source, 1) == b""
        os.close(source)

    asyncio.run(main())
