"""Records each machine's current connection, and the lease that marks the machine as online."""

import time

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import WorkerStatus
from soba.hub.tables import machines

LEASE_SECONDS = 30
_RENEWAL_BATCH_SIZE = 500


def register_connection(
    db: sa.Connection, machine_id: str, connection: str, status: WorkerStatus
) -> bool:
    """Make this the machine's current connection, and return whether it replaced another."""
    earlier = lock_connection(db, machine_id)
    fields = {"connection": connection, "online_until": time.time() + LEASE_SECONDS}
    change = machines.update().where(machines.c.id == machine_id)
    db.execute(change.values(status=msgspec.json.encode(status), **fields))
    return bool(earlier)


_LOCK_CONNECTION = (
    sa.select(sa.func.coalesce(machines.c.connection, ""))
    .where(machines.c.id == sa.bindparam("id"))
    .with_for_update()
)


def lock_connection(db: sa.Connection, machine_id: str) -> str | None:
    """Lock a machine's row, and return the id of its current connection.

    Returns an empty string if it has no connection, and None if there is no such machine.
    """
    found: str | None = db.scalar(_LOCK_CONNECTION, {"id": machine_id})
    return found


def store_status(db: sa.Connection, machine_id: str, connection: str, status: WorkerStatus) -> None:
    """Save a machine's latest status, unless this connection has been replaced."""
    change = machines.update().filter_by(id=machine_id, connection=connection)
    db.execute(change.values(status=msgspec.json.encode(status)))


def release_connection(db: sa.Connection, machine_id: str, connection: str, until: float) -> None:
    """Record that a connection has closed, leaving the machine online until `until`.

    The connection id is cleared, so a renewal that arrives late cannot extend the lease.
    """
    change = machines.update().filter_by(id=machine_id, connection=connection)
    db.execute(change.values(connection=None, online_until=until))


def renew(db: sa.Connection, held: list[tuple[str, str]]) -> list[str]:
    """Extend the leases of these (machine id, connection id) pairs.

    Returns the ids of the machines whose connection is no longer the current one.
    """
    replaced: list[str] = []
    for first in range(0, len(held), _RENEWAL_BATCH_SIZE):
        ids, connections = zip(*held[first : first + _RENEWAL_BATCH_SIZE], strict=True)
        change = machines.update().where(
            machines.c.id.in_(ids), machines.c.connection.in_(connections)
        )
        change = change.values(online_until=time.time() + LEASE_SECONDS)
        renewed = set(db.scalars(change.returning(machines.c.connection)))
        replaced += [
            machine_id
            for machine_id, connection in zip(ids, connections, strict=True)
            if connection not in renewed
        ]
    return replaced


def live_connection(db: sa.Connection, machine_id: str) -> str | None:
    """Return the id of a machine's connection, or None if it is offline or has none."""
    live = sa.select(machines.c.connection).filter_by(id=machine_id)
    found: str | None = db.scalar(live.where(machines.c.online_until > time.time()))
    return found
