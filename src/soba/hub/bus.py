"""Messages between connections.

What matters is in the database, and a message about it only says that it is worth looking now.
So a lost one delays, and never drops. Completions alone travel here whole, as they are not stored.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Protocol

_MOST_BYTES = 64 << 20


def of_run(run_id: str) -> str:
    return f"run.{run_id}"


def of_machine(machine_id: str) -> str:
    return f"machine.{machine_id or 'hosted'}"


class Overrun(Exception):
    """A subscriber fell too far behind."""


class Subscription:
    def __init__(self, most_bytes: int) -> None:
        self._messages: list[bytes] = []
        self._room = self._most = most_bytes
        self._news = asyncio.Event()

    def put(self, message: bytes) -> None:
        self._room -= len(message)
        if message and self._room >= 0:
            self._messages.append(message)
        self._news.set()

    async def take(self, seconds: float | None = None) -> list[bytes]:
        """All that has come but nudges, after waiting up to `seconds` for anything."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
        self._news.clear()
        if self._room < 0:
            raise Overrun
        messages, self._messages, self._room = self._messages, [], self._most
        return messages


class Beyond(Protocol):
    """The way to the other replicas. None of these waits, and they take effect in order."""

    @property
    def connected(self) -> bool: ...

    def send(self, subject: str, message: bytes) -> None: ...

    def listen(self, subject: str) -> None: ...

    def ignore(self, subject: str) -> None: ...


class Bus:
    def __init__(self) -> None:
        self.beyond: Beyond | None = None
        self._subscribers: dict[str, set[Subscription]] = {}

    def nudge(self, subject: str) -> None:
        """Wake every subscriber, on every replica."""
        self.deliver(subject)
        if self.beyond:
            self.beyond.send(subject, b"")

    def send(self, subject: str, message: bytes) -> None:
        """To a subject that has one subscriber, on whichever replica that is."""
        if not self.deliver(subject, message) and self.beyond:
            self.beyond.send(subject, message)

    def reaches(self, subject: str) -> bool:
        """False if a message to it is sure not to arrive now."""
        return subject in self._subscribers or bool(self.beyond and self.beyond.connected)

    def deliver(self, subject: str, message: bytes = b"") -> bool:
        """To this replica's subscribers, if it has any."""
        for subscription in self._subscribers.get(subject, ()):
            subscription.put(message)
        return subject in self._subscribers

    @contextlib.contextmanager
    def subscribe(self, subject: str, most_bytes: int = _MOST_BYTES) -> Iterator[Subscription]:
        subscription = Subscription(most_bytes)
        if self.beyond and subject not in self._subscribers:
            self.beyond.listen(subject)
        self._subscribers.setdefault(subject, set()).add(subscription)
        try:
            yield subscription
        finally:
            self._subscribers[subject].remove(subscription)
            if not self._subscribers[subject]:
                del self._subscribers[subject]
                if self.beyond:
                    self.beyond.ignore(subject)
