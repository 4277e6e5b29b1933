"""A pool that keeps model runtimes, with their connections and processes, open between requests."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from soba.config.credentials import saved_keys
from soba.config.endpoint import ProviderEndpoint, find_endpoint
from soba.config.loader import Config
from soba.runtimes.model_runtime import ModelRuntime

_IDLE_SECONDS = 300


class _PoolEntry:
    def __init__(self) -> None:
        self.runtime: ModelRuntime | None = None
        self.open_lock = asyncio.Lock()
        self.borrowers = 0
        self.last_returned = 0.0
        self.expiry_task: asyncio.Task[None] | None = None

    @property
    def idle_seconds(self) -> float:
        return 0 if self.borrowers else time.monotonic() - self.last_returned


class ModelRuntimePool:
    """Shares one open `ModelRuntime` per provider, key and model, and closes it once idle."""

    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], _PoolEntry] = {}
        self._endpoints: dict[str, tuple[Config, dict[str, str], ProviderEndpoint]] = {}

    @contextlib.asynccontextmanager
    async def borrow(
        self, config: Config, provider: str, model: str | None
    ) -> AsyncIterator[ModelRuntime]:
        """Yield the runtime for a model, first opening it and starting its client if needed."""
        endpoint = self._find_endpoint(config, provider)
        key = (endpoint.provider, endpoint.key, model)
        if not (entry := self._entries.get(key)):
            entry = self._entries[key] = _PoolEntry()
        entry.borrowers += 1
        try:
            async with entry.open_lock:
                entry.runtime = entry.runtime or await ModelRuntime.open(
                    config, endpoint, lambda _: None, model=model
                )
                await entry.runtime.client(lambda _: None)
            yield entry.runtime
        finally:
            entry.borrowers -= 1
            entry.last_returned = time.monotonic()
            if not entry.expiry_task:
                entry.expiry_task = asyncio.create_task(self._close_when_idle(key))

    async def aclose(self) -> None:
        """Close every runtime, including those still in use."""
        for entry in list(self._entries.values()):
            if entry.expiry_task:
                entry.expiry_task.cancel()
            if entry.runtime:
                await entry.runtime.aclose()

    def _find_endpoint(self, config: Config, provider: str) -> ProviderEndpoint:
        """Resolve a provider, again only if the configuration or the saved keys have changed."""
        keys, known = saved_keys(config.home), self._endpoints.get(provider)
        if not known or known[0] is not config or known[1] != keys:
            known = config, keys, find_endpoint(config, provider, in_use=True)
            self._endpoints[provider] = known
        return known[2]

    async def _close_when_idle(self, key: tuple[object, ...]) -> None:
        entry = self._entries[key]
        while (idle := entry.idle_seconds) < _IDLE_SECONDS:
            await asyncio.sleep(_IDLE_SECONDS - idle)
        if runtime := self._entries.pop(key).runtime:
            await runtime.aclose()
