"""An agent's process never outlives its run."""

import asyncio
import os
import signal

from soba.runtimes.agents import process

STUBBORN = "trap 'touch got-term' TERM; echo {}; while :; do sleep 0.01; done"


def test_a_cancel_while_it_is_being_stopped_still_kills_it(workspace, monkeypatch):
    monkeypatch.setattr(process, "_GRACE_SECONDS", 0.5)
    started = []

    async def use():
        command = ["sh", "-c", STUBBORN]
        async with process.start_agent_process("It", command, os.environ, workspace) as agent:
            started.append(agent.process)
            await agent.receive()

    async def main():
        task = asyncio.create_task(use())
        while not ((workspace / "got-term").exists() or task.done()):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert started[0].returncode == -signal.SIGKILL
