"""Records each machine's current connection, and the lease that marks the machine as online."""

import time

import msgspec
import sqlalchemy as sa

from soba.core.hub_protocol import WorkerStatus
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.tables import machines

LEASE_SECONDS = 30
_RENEWAL_BATCH_SIZE = 500


def register_connection(
    db: sa.Connection, machine_id: str, connection: str, status: WorkerStatus
) -> float:
    """Make this the machine's current connection, and return the seconds that it was offline."""
    change = machines.update().where(machines.c.id == machine_id)
    db.execute(change.values(status=msgspec.json.encode(status), connection=connection))
    return set_awake(db, machine_id, connection, True, time.time())


def set_awake(
    db: sa.Connection, machine_id: str, connection: str, awake: bool, last_heard: float
) -> float:
    """Store a connected machine as online or offline, and return the seconds that it was offline.

    A sleeping machine has been offline since it was last heard.
    """
    now, where = time.time(), {"id": machine_id, "connection": connection}
    earlier = db.scalar(sa.select(machines.c.online_until).filter_by(**where).with_for_update())
    until = now + LEASE_SECONDS if awake else last_heard
    db.execute(
        machines.update().filter_by(**where).values(online_until=until, last_seen=last_heard)
    )
    return 0 if earlier is None else max(0, now - earlier)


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


def release_connection(
    db: sa.Connection,
    machine_id: str,
    connection: str,
    until: float,
    last_heard: float,
    dismissed: bool,
) -> None:
    """Record that a connection has closed, leaving the machine online until `until`.

    The connection id is cleared, so a renewal that arrives late cannot extend the lease.
    `dismissed` says that it was the hub that closed it.
    """
    change = machines.update().filter_by(id=machine_id, connection=connection)
    db.execute(
        change.values(
            connection=None, online_until=until, last_seen=last_heard, dismissed=dismissed
        )
    )


def renew(db: sa.Connection, held: list[tuple[str, str, float]]) -> list[str]:
    """Extend leases, each given as (machine id, connection id, when it was last heard).

    Returns the ids of the machines whose connection is no longer the current one.
    """
    by_second: dict[int, list[tuple[str, str]]] = {}
    for machine_id, connection, last_heard in held:
        by_second.setdefault(int(last_heard), []).append((machine_id, connection))
    replaced: list[str] = []
    for second, pairs in by_second.items():
        for first in range(0, len(pairs), _RENEWAL_BATCH_SIZE):
            ids, connections = zip(
                *(batch := pairs[first : first + _RENEWAL_BATCH_SIZE]), strict=True
            )
            change = machines.update().where(
                machines.c.id.in_(ids), machines.c.connection.in_(connections)
            )
            change = change.values(online_until=time.time() + LEASE_SECONDS, last_seen=second)
            renewed = set(db.scalars(change.returning(machines.c.connection)))
            replaced += [
                machine_id for machine_id, connection in batch if connection not in renewed
            ]
    return replaced


_LIVE_CONNECTION = PreparedStatement(
    sa.select(machines.c.connection).where(
        machines.c.id == sa.bindparam("id"), machines.c.online_until > sa.bindparam("now")
    )
)


def live_connection(db: sa.Connection, machine_id: str) -> str | None:
    """Return the id of a machine's connection, or None if it is offline or has none."""
    found = _LIVE_CONNECTION.first(db, id=machine_id, now=time.time())
    return found.connection if found else None
