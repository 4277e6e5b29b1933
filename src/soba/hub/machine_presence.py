"""Tells a sleeping machine from a busy one, by pinging its connection while it has work."""

import asyncio

import sqlalchemy as sa

from soba.hub import bus, machine_leases, queue_deadlines, webhook_events
from soba.hub.state import Hub
from soba.hub.websocket_ping import PingableWebSocketProtocol


class MachinePresence:
    """Keeps one connected machine's online state in step with its answers to pings.

    The connection of a machine that falls asleep stays open until its keepalive times out.
    """

    def __init__(
        self, hub: Hub, machine_id: str, connection: str, protocol: PingableWebSocketProtocol
    ) -> None:
        self.asleep = False
        """Whether the last ping went unanswered, so that the machine is stored as offline."""
        self._hub = hub
        self._machine_id = machine_id
        self._connection = connection
        self._protocol = protocol
        self._storing = asyncio.Lock()

    @property
    def last_heard(self) -> float:
        """When anything last came from the machine."""
        return self._protocol.last_heard

    async def ping(self) -> bool:
        """Return whether the machine answers now, and store the change if that is one."""
        hub = self._hub
        answered = await self._protocol.ping()
        if answered and not self.asleep:
            return True
        async with self._storing:
            self.asleep = not answered
            if self.asleep:  # its runs may now end, and their previews must be stored first
                await hub.previews.release_machine(self._machine_id)
            await hub.db.run_with_retry(self._store, answered)
        while self.asleep and (
            left := await hub.db.run_with_retry(
                queue_deadlines.leave_sleeping_machine, self._machine_id, hub.hosted_offers
            )
        ):
            hub.notify_changed(left)
            hub.count_finished(left)
        hub.bus.deliver_locally(bus.machine_subject(self._machine_id))
        return answered

    def _store(self, db: sa.Connection, awake: bool) -> None:
        if awake:
            webhook_events.machine_woke(db, self._machine_id, self._connection)
        away = machine_leases.set_awake(
            db, self._machine_id, self._connection, awake, self.last_heard
        )
        if awake and away:
            queue_deadlines.machine_returned(db, self._machine_id, away)
