"""When the pool shares a runtime, and when it opens another."""

import asyncio

from soba.config.credentials import save_key
from soba.config.loader import load
from soba.runtimes import model_runtime_pool
from soba.runtimes.model_runtime_pool import ModelRuntimePool
from support.command import write_json


def configure(home, provider):
    write_json(home / ".soba/config.json", {"registry": {"customProviders": [provider]}})
    return load()


def test_a_new_key_or_configuration_applies_to_the_next_request(server, home):
    async def scenario():
        pool, config = ModelRuntimePool(), configure(home, server.provider())

        async def borrow(config):
            async with pool.borrow(config, "lab", "scripted") as runtime:
                return runtime

        save_key(config.home, "lab", "first")
        first = await borrow(config)
        assert first.endpoint.key == "first" and await borrow(config) is first
        save_key(config.home, "lab", "second")
        assert (await borrow(config)).endpoint.key == "second"
        changed = configure(home, server.provider() | {"headers": {"X-Team": "platform"}})
        assert (await borrow(changed)).endpoint.provider.headers == {"X-Team": "platform"}
        await pool.aclose()

    asyncio.run(scenario())


def test_a_runtime_is_closed_only_once_nobody_has_it(server, home, monkeypatch):
    monkeypatch.setattr(model_runtime_pool, "_IDLE_SECONDS", 0.01)

    async def scenario():
        pool, config = ModelRuntimePool(), configure(home, server.provider())
        closed = asyncio.Event()
        async with pool.borrow(config, "lab", "scripted") as first:
            close = first.aclose

            async def aclose():
                await close()
                closed.set()

            first.aclose = aclose
        async with pool.borrow(config, "lab", "scripted") as second:
            await asyncio.sleep(0.05)
            assert second is first and not closed.is_set()
        await closed.wait()
        async with pool.borrow(config, "lab", "scripted") as third:
            assert third is not first
        await pool.aclose()

    asyncio.run(scenario())
