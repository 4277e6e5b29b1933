"""Model runtimes that stay open between completions, with their connections and processes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from soba.config.endpoint import find_endpoint
from soba.config.loader import Config
from soba.runtimes.model_runtime import ModelRuntime

_IDLE_SECONDS = 300


class _Entry:
    def __init__(self) -> None:
        self.runtime: ModelRuntime | None = None
        self.opening = asyncio.Lock()
        self.users = 0
        self.expiry: asyncio.Task[None] | None = None


class RuntimePool:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], _Entry] = {}

    @contextlib.asynccontextmanager
    async def borrowed(
        self, config: Config, provider: str, model: str | None
    ) -> AsyncIterator[ModelRuntime]:
        endpoint = find_endpoint(config, provider)
        key = (endpoint.provider, endpoint.key, model)
        entry = self._entries.setdefault(key, _Entry())
        entry.users += 1
        if entry.expiry:
            entry.expiry.cancel()
        try:
            async with entry.opening:
                entry.runtime = entry.runtime or await ModelRuntime.open(
                    config, endpoint, lambda _: None, model=model
                )
                await entry.runtime.client(lambda _: None)
            yield entry.runtime
        finally:
            entry.users -= 1
            if not entry.users:
                entry.expiry = asyncio.create_task(self._expire(key))

    async def aclose(self) -> None:
        for entry in list(self._entries.values()):
            if entry.expiry:
                entry.expiry.cancel()
            if entry.runtime:
                await entry.runtime.aclose()

    async def _expire(self, key: tuple[object, ...]) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        if runtime := self._entries.pop(key).runtime:
            await runtime.aclose()
