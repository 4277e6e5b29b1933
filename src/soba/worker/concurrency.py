"""The limit on how many runs and completions a worker serves at once, across all grants."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator


class ConcurrencyLimiter:
    """A semaphore that is shared by all grants.

    With several grants, none may hold every slot (unless there is only one slot), so a stuck app
    cannot stall the rest.
    """

    def __init__(self, max_slots: int) -> None:
        self.grant_count = 1
        self._max_slots = max_slots
        self._held: Counter[str] = Counter()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def slot(self, grant_id: str) -> AsyncIterator[None]:
        """Wait until the grant may take a slot, and hold it for the length of the block."""
        while not self._has_room(grant_id):
            self._freed.clear()
            await self._freed.wait()
        self._held[grant_id] += 1
        try:
            yield
        finally:
            self._held[grant_id] -= 1
            self._freed.set()

    def _has_room(self, grant_id: str) -> bool:
        max_per_grant = max(1, self._max_slots - 1 if self.grant_count > 1 else self._max_slots)
        return self._held.total() < self._max_slots and self._held[grant_id] < max_per_grant
