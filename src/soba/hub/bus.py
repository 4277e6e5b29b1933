"""Publish and subscribe between the hub's connections, within a replica and across replicas.

Durable state is in the database, and a notification only tells subscribers to read it now, so a
lost notification causes a delay and loses no data. Completions, which are not stored, and previews,
which are stored later, travel on the bus itself.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

_MAX_UNREAD_BYTES = 64 << 20


def run_subject(run_id: str) -> str:
    """Return the subject that is notified when a run changes, and that carries its previews."""
    return f"run.{run_id}"


def machine_subject(machine_id: str) -> str:
    """Return the subject that is notified when a machine, or the hub itself, has work."""
    return f"machine.{machine_id or 'hosted'}"


class BusQueueOverflow(Exception):
    """A subscriber let more unread bytes pile up than its limit allows."""


class BusSubscription:
    """One subscriber's queue of unread messages, bounded by their total size."""

    def __init__(self, max_bytes: int) -> None:
        self._messages: list[bytes] = []
        self._free_bytes = self._max_bytes = max_bytes
        self._arrived = asyncio.Event()

    def put(self, message: bytes) -> None:
        """Queue a message and wake the subscriber. An empty message only wakes it."""
        self._free_bytes -= len(message)
        if message and self._free_bytes >= 0:
            self._messages.append(message)
        self._arrived.set()

    async def receive(self, timeout: float | None = None) -> list[bytes]:
        """Wait up to `timeout` seconds to be woken, and return the queued messages.

        The list is empty after a timeout or a bare notification. Raises `BusQueueOverflow` if a
        message was dropped.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        self._arrived.clear()
        if self._free_bytes < 0:
            raise BusQueueOverflow
        messages, self._messages, self._free_bytes = self._messages, [], self._max_bytes
        return messages


class ClusterTransport(Protocol):
    """Carries bus messages between replicas. No call blocks, and they take effect in order."""

    @property
    def connected(self) -> bool:
        """Whether messages can reach the other replicas now."""

    def send(self, subject: str, message: bytes) -> None:
        """Publish a message to the other replicas. It may be lost."""

    def subscribe(self, subject: str) -> None:
        """Start delivering the other replicas' messages on a subject to the local bus."""

    def unsubscribe(self, subject: str) -> None:
        """Stop delivering the other replicas' messages on a subject."""


class MessageBus:
    """Delivers messages by subject, locally and through the cluster transport if there is one."""

    def __init__(self) -> None:
        self.transport: ClusterTransport | None = None
        self._subscribers: dict[str, set[Callable[[bytes], None]]] = {}

    def notify(self, subject: str) -> None:
        """Wake every subscriber to a subject, on every replica."""
        self.publish(subject, b"")

    def publish(self, subject: str, message: bytes) -> None:
        """Send a message to every subscriber to a subject, on every replica."""
        self.deliver_locally(subject, message)
        if self.transport:
            self.transport.send(subject, message)

    def send(self, subject: str, message: bytes) -> None:
        """Send a message to a subject's only subscriber, on whichever replica it is."""
        if not self.deliver_locally(subject, message) and self.transport:
            self.transport.send(subject, message)

    def can_reach(self, subject: str) -> bool:
        """Return False if a message to this subject is certain not to arrive now."""
        return subject in self._subscribers or bool(self.transport and self.transport.connected)

    def deliver_locally(self, subject: str, message: bytes = b"") -> bool:
        """Deliver to this replica's subscribers only, and return whether there are any."""
        for deliver in self._subscribers.get(subject, ()):
            deliver(message)
        return subject in self._subscribers

    @contextlib.contextmanager
    def subscribe(
        self, subject: str, max_bytes: int = _MAX_UNREAD_BYTES
    ) -> Iterator[BusSubscription]:
        """Subscribe to a subject for the duration of a `with` block."""
        subscription = BusSubscription(max_bytes)
        with self.listen(subject, subscription.put):
            yield subscription

    @contextlib.contextmanager
    def listen(self, subject: str, deliver: Callable[[bytes], None]) -> Iterator[None]:
        """Call `deliver` with each message on a subject, for the duration of a `with` block.

        It may publish, but must not raise, or add or remove a listener.
        """
        if self.transport and subject not in self._subscribers:
            self.transport.subscribe(subject)
        self._subscribers.setdefault(subject, set()).add(deliver)
        try:
            yield
        finally:
            self._subscribers[subject].remove(deliver)
            if not self._subscribers[subject]:
                del self._subscribers[subject]
                if self.transport:
                    self.transport.unsubscribe(subject)
