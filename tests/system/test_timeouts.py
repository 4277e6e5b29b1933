"""The timeout on setting up a sandbox, which must outlast a stopped process."""

import asyncio
import time

import pytest

from soba.system.timeouts import running_timeout


def test_a_pause_longer_than_the_timeout_does_not_end_the_wait_but_running_does():
    async def main():
        async with running_timeout(0.15):
            time.sleep(0.2)
            for _ in range(5):
                await asyncio.sleep(0)
            outlasted.append(True)
            await asyncio.Future()

    outlasted = []
    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert outlasted == [True]
