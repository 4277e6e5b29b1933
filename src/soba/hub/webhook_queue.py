"""The stored deliveries of webhooks: claiming them, scheduling retries, and giving up.

A transaction that changes an app's row of `webhooks` locks it before any of the app's deliveries.
"""

import random
import time
from collections.abc import Collection, Mapping

import sqlalchemy as sa
from msgspec import Struct

from soba.hub.accounts import new_id
from soba.hub.tables import webhook_deliveries as deliveries
from soba.hub.tables import webhooks

TIMEOUT_SECONDS = 15
"""How long an address has to answer."""
MAX_IN_FLIGHT = 8
"""How many requests one replica makes to one app at a time."""
MAX_BACKLOG = 10_000
MAX_AGE_DAYS = 3

_CLAIM_SECONDS = 2 * TIMEOUT_SECONDS
# The first six retries fall within the ten minutes that a tool call waits. The last one repeats.
_RETRY_SECONDS = (5, 10, 30, 60, 120, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600)
_OVERLOADED_STATUSES = (429, 502, 503, 504)
_MAX_PAUSE_SECONDS = 300

_NOW = sa.bindparam("now", type_=sa.Double)
_ADDRESSES_WITH_WORK = webhooks.select().where(
    ~webhooks.c.gone,
    webhooks.c.paused_until <= _NOW,
    sa.exists().where(deliveries.c.app_id == webhooks.c.app_id, deliveries.c.due <= _NOW),
)
_DUE = (
    sa.select(*deliveries.c["id", "body", "failures"])
    .where(deliveries.c.app_id == sa.bindparam("app"), deliveries.c.due <= _NOW)
    .order_by(deliveries.c.due)
    .with_for_update(skip_locked=True)
)


class Delivery(Struct, frozen=True):
    """A webhook that one replica has claimed, with all that it needs to send it."""

    id: str
    app_id: str
    body: bytes
    failures: int
    claim: str
    url: str
    secrets: tuple[str, ...]


class Failure(Struct, frozen=True):
    """Why an attempt failed. `reason` is safe to show: it has nothing of the URL or the answer."""

    reason: str
    status: int | None = None
    retry_after: float = 0

    @property
    def is_gone(self) -> bool:
        """Whether the address asks for no more webhooks."""
        return self.status == 410


def claim_due(db: sa.Connection, in_flight: Mapping[str, int]) -> list[Delivery]:
    """Claim the deliveries that are due, given how many each app has in flight on this replica.

    A claim only puts the delivery off, so one whose replica dies becomes due again by itself.
    """
    now = time.time()
    claimed: list[Delivery] = []
    for address in db.execute(_ADDRESSES_WITH_WORK, {"now": now}).all():
        room = MAX_IN_FLIGHT - in_flight.get(address.app_id, 0)
        if not (rows := db.execute(_DUE.limit(room), {"app": address.app_id, "now": now}).all()):
            continue
        claim, chosen = new_id("try"), deliveries.c.id.in_(row.id for row in rows)
        db.execute(deliveries.update().where(chosen).values(claim=claim, due=now + _CLAIM_SECONDS))
        secrets: tuple[str, ...] = (address.secret,)
        if (address.old_secret_until or 0) > now:
            secrets += (address.old_secret,)
        claimed += (
            Delivery(row.id, address.app_id, row.body, row.failures, claim, address.url, secrets)
            for row in rows
        )
    return claimed


def release(db: sa.Connection, claimed: Collection[Delivery]) -> None:
    """Make deliveries due again, for a replica that stops before it has their answers."""
    for delivery in claimed:
        change = deliveries.update().filter_by(id=delivery.id, claim=delivery.claim)
        db.execute(change.values(claim=None, due=time.time()))


def record_success(db: sa.Connection, delivery: Delivery) -> None:
    """Forget a delivery that the app has accepted."""
    db.execute(deliveries.delete().filter_by(id=delivery.id))


def record_failure(db: sa.Connection, delivery: Delivery, failure: Failure) -> None:
    """Schedule the next attempt, and pause or stop the address if its answer asks for that."""
    this_address = {"app_id": delivery.app_id, "url": delivery.url}
    address = db.execute(webhooks.select().filter_by(**this_address).with_for_update()).first()
    if not address:  # the operator has changed it meanwhile
        return release(db, [delivery])
    now = time.time()
    delay = _RETRY_SECONDS[min(delivery.failures, len(_RETRY_SECONDS) - 1)] * random.uniform(1, 1.1)
    due = now + max(delay, min(failure.retry_after, _RETRY_SECONDS[-1]))
    change = deliveries.update().filter_by(id=delivery.id, claim=delivery.claim)
    if not db.execute(change.values(claim=None, due=due, failures=delivery.failures + 1)).rowcount:
        return None
    paused_until = address.paused_until
    if failure.status in _OVERLOADED_STATUSES:
        pause = min(max(1, failure.retry_after), _MAX_PAUSE_SECONDS)
        paused_until = max(paused_until, now + pause)
    changes = {"error": failure.reason, "gone": failure.is_gone, "paused_until": paused_until}
    if not address.gone:
        db.execute(webhooks.update().filter_by(**this_address).values(**changes))
    return None


def drop_expired(db: sa.Connection) -> dict[str, int]:
    """Give up on deliveries that are too old or too many, and return how many for each app."""
    now = time.time()
    too_old = deliveries.c.created < now - MAX_AGE_DAYS * 86_400
    own = deliveries.c.app_id == webhooks.c.app_id
    # The newest delivery that is past the limit, or null.
    overflow = (
        sa.select(deliveries.c.created)
        .where(own)
        .order_by(deliveries.c.created.desc())
        .offset(MAX_BACKLOG)
        .limit(1)
        .scalar_subquery()
    )
    affected = (
        sa.select(webhooks.c.app_id, webhooks.c.gone, overflow)
        .where(overflow.is_not(None) | sa.exists().where(own, too_old))
        .with_for_update(of=webhooks, skip_locked=True)
    )
    dropped = {}
    for app_id, gone, cutoff in db.execute(affected).all():
        # One that the hub was stopped too soon to try gets its try, however old it is.
        expired = too_old if gone else too_old & (deliveries.c.failures > 0)
        hopeless = expired | (deliveries.c.created <= (cutoff or 0))
        delete = deliveries.delete().filter_by(app_id=app_id).where(hopeless)
        if count := db.execute(delete).rowcount:
            dropped[app_id] = count
            change = webhooks.update().filter_by(app_id=app_id)
            db.execute(change.values(dropped=webhooks.c.dropped + count))
    return dropped
