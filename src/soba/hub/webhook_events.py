"""Queues a webhook in the transaction that causes it, so that it is queued exactly once.

A payload has only what the hub or the app chose, and nothing that a model or a machine wrote.
"""

import time
from typing import Any

import msgspec
import sqlalchemy as sa

from soba.core.clock import event_time
from soba.hub.accounts import new_id
from soba.hub.machine_leases import LEASE_SECONDS
from soba.hub.runs import RunRow
from soba.hub.tables import machines, webhook_deliveries, webhooks
from soba.hub.websocket_ping import SILENCE_SECONDS

QUEUED_FLAG = "webhook_queued"
"""The key that is set in the `info` of a connection whose transaction has queued a webhook."""

_HAS_WEBHOOK = sa.select(webhooks.c.app_id).where(webhooks.c.app_id == sa.bindparam("app"))
_MACHINE_WITH_WEBHOOK = (
    sa.select(*machines.c["id", "app_id", "user_id", "connection", "online_until", "dismissed"])
    .add_columns((machines.c.online_until <= machines.c.last_seen).label("asleep"))
    .join(webhooks, webhooks.c.app_id == machines.c.app_id)
    .where(machines.c.id == sa.bindparam("machine"))
    .with_for_update(of=machines)
)


def run_finished(db: sa.Connection, run: RunRow, status: str) -> None:
    """Queue `run_finished`."""
    _queue_for_run(db, run, "run_finished", status=status)


def tool_requested(db: sa.Connection, run: RunRow, seq: int) -> None:
    """Queue `tool_requested`. It names the event by `seq`, because a model writes a call's id."""
    _queue_for_run(db, run, "tool_requested", seq=seq)


def machine_connected(
    db: sa.Connection, machine_id: str, connection: str, healthy_seconds: float
) -> None:
    """Queue `machine_online`, unless the absence was brief or the hub's own doing.

    Call it before the connection is stored. `healthy_seconds` is the time since the hub's outage.
    """
    machine = db.execute(_MACHINE_WITH_WEBHOOK, {"machine": machine_id}).first()
    if not machine or machine.connection == connection:  # the latter, if committed twice
        return
    # A replica that is killed leaves its connections stored.
    hub_hung_up = not machine.asleep if machine.connection else machine.dismissed
    if hub_hung_up and healthy_seconds < LEASE_SECONDS:
        return
    if time.time() - machine.online_until >= SILENCE_SECONDS:
        _queue_machine_online(db, machine)


def machine_woke(db: sa.Connection, machine_id: str, connection: str) -> None:
    """Queue `machine_online` for a machine that answers again. Call it before that is stored."""
    machine = db.execute(_MACHINE_WITH_WEBHOOK, {"machine": machine_id}).first()
    if machine and machine.connection == connection and machine.asleep:
        _queue_machine_online(db, machine)


def _queue_machine_online(db: sa.Connection, machine: sa.Row[Any]) -> None:
    _queue(db, machine.app_id, machine.user_id, "machine_online", machine_id=machine.id)


def _queue_for_run(db: sa.Connection, run: RunRow, kind: str, **data: object) -> None:
    if db.scalar(_HAS_WEBHOOK, {"app": run.app_id}):
        _queue(db, run.app_id, run.user_id, kind, run_id=run.id, session_id=run.session_id, **data)


def _queue(db: sa.Connection, app_id: str, user: str | None, kind: str, **data: object) -> None:
    data = {"app_id": app_id, "user": user, **data}
    body = msgspec.json.encode({"type": kind, "timestamp": event_time(), "data": data})
    now = time.time()
    db.execute(
        webhook_deliveries.insert().values(
            id=new_id("msg"),
            app_id=app_id,
            user_id=user,
            body=body,
            failures=0,
            due=now,
            created=now,
        )
    )
    db.info[QUEUED_FLAG] = True
