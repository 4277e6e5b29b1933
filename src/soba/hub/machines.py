"""Paired machines, and the match across all that may serve one user."""

import secrets
import time
from random import random
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.hub_protocol import GrantSummary, WorkerStatus
from soba.core.offers import (
    MachineOffers,
    MatchResult,
    Offer,
    RejectedRuntime,
    RuntimeRequirements,
    UnavailableRuntime,
)
from soba.hub import accounts
from soba.hub.errors import ApiError, not_found
from soba.hub.tables import machines
from soba.routing.match import match

HOSTED = ""
"""Stands for the hub itself where a machine's id is wanted."""

LEASE_SECONDS = 30
_MOST_MATCHED = 25
_RENEWED_AT_ONCE = 500
_decode = msgspec.json.Decoder(WorkerStatus).decode


class Paired(Struct, frozen=True):
    machine: str
    token: str
    app: str
    """The app's name."""
    shared: bool
    holder: str
    """The same for every pairing of one user in one app."""


class Machine(Struct, frozen=True):
    id: str
    name: str
    online: bool
    shared: bool
    offers: tuple[Offer, ...]
    withheld: tuple[UnavailableRuntime, ...]
    grant: GrantSummary | None


def pair(db: sa.Connection, code: str, name: str) -> Paired:
    if not (holder := accounts.holder_of(db, "pairing", code, use_up=True)):
        raise ApiError(403, "invalid_code", "The pairing code is wrong, used or expired.")
    machine_id, token = accounts.new_id("mac"), f"soba_machine_{secrets.token_urlsafe(32)}"
    db.execute(
        machines.insert().values(
            id=machine_id,
            app_id=holder.app_id,
            user_id=holder.user,
            name=name,
            token_hash=accounts.digest(token),
            online_until=0,
            created=time.time(),
        )
    )
    app = accounts.find_app(db, holder.app_id or "")
    whose = accounts.digest(f"{app.id} {holder.user or ''}")
    return Paired(machine_id, token, app.name, holder.user is None, whose)


def by_token(db: sa.Connection, token: str) -> sa.Row[Any] | None:
    return db.execute(
        machines.select().where(machines.c.token_hash == accounts.digest(token))
    ).first()


def owned(
    db: sa.Connection, machine_id: str, app_id: str | None, user: str | None = None
) -> sa.Row[Any]:
    """A machine, if it is that app's and that user's. None for either is the operator's reach."""
    found = db.execute(machines.select().where(machines.c.id == machine_id)).first()
    if not found or app_id not in (None, found.app_id) or user not in (None, found.user_id):
        raise not_found("machine")
    return found


def described(row: sa.Row[Any]) -> Machine:
    shared = row.user_id is None
    status = _decode(row.status) if row.status else None
    report, grant = (
        (_allowed(status.report, shared), status.grant) if status else (MachineOffers(), None)
    )
    online = row.online_until > time.time()
    return Machine(row.id, row.name, online, shared, report.offers, report.withheld, grant)


_LATEST = (
    sa.select(*machines.c["id", "name", "user_id", "status", "online_until"])
    .where(machines.c.app_id == sa.bindparam("app"))
    # In the index's whole order, or PostgreSQL sorts all of an app's shared machines each time.
    .order_by(machines.c.user_id.desc(), machines.c.online_until.desc())
    .limit(_MOST_MATCHED)
)
_SERVING = sa.union_all(
    _LATEST.where(machines.c.user_id == sa.bindparam("user")).subquery().select(),
    _LATEST.where(machines.c.user_id.is_(None)).subquery().select(),
)


def serving(db: sa.Connection, app_id: str, user: str) -> list[Machine]:
    """A user's own machines, and then some of the app's shared ones: those last heard from."""
    rows = db.execute(_SERVING, {"app": app_id, "user": user})
    return [described(row) for row in sorted(rows, key=lambda r: (not r.user_id, -r.online_until))]


def route(
    db: sa.Connection,
    app_id: str,
    user: str,
    wish: RuntimeRequirements,
    hosted: MachineOffers,
    only: str | None = None,
) -> MatchResult:
    """`only` is the machine that a session is on."""
    if only is None:
        # Shared machines take turns by chance, or the first would get all of an app's runs.
        candidates = sorted(serving(db, app_id, user), key=lambda m: m.shared and 1 + random())
    else:
        rows = db.execute(
            machines.select().where(machines.c.id == only, machines.c.app_id == app_id)
        )
        candidates = [described(row) for row in rows]
    reports = {one.id: MachineOffers(one.offers, one.withheld) for one in candidates if one.online}
    passed = [
        RejectedRuntime("*", f"{one.name} is offline.", one.id)
        for one in candidates
        if not one.online
    ]
    if not candidates and only != HOSTED:
        gone = "The session's machine was unpaired, or paired anew. Start a new session."
        passed.append(RejectedRuntime("*", gone if only else "No machine is paired for this user."))
    if hosted.offers and only in (None, HOSTED):
        if accounts.budget_left(db, app_id) <= 0:
            reason, fix = "The app has no budget left.", "ask the hub's operator"
            hosted = MachineOffers(
                (), tuple(UnavailableRuntime(offer.id, reason, fix) for offer in hosted.offers)
            )
        reports[HOSTED] = hosted
    found = match(reports, wish)
    return replace(found, passed_over=(*found.passed_over, *passed))


def _allowed(report: MachineOffers, shared: bool) -> MachineOffers:
    """A machine cannot speak for the hub's own class, and a plan serves only its owner."""
    barred = ("hosted", "subscription") if shared else ("hosted",)
    offers, withheld = [], list(report.withheld)
    for offer in report.offers:
        if offer.cost_class in barred:
            reason = f"This machine cannot offer a `{offer.cost_class}` runtime."
            withheld.append(UnavailableRuntime(offer.id, reason, "pair it as one user's own"))
        else:
            models = tuple(model for model in offer.models if model.cost_class not in barred)
            offers.append(replace(offer, models=models))
    return MachineOffers(tuple(offers), tuple(withheld))


def connect(db: sa.Connection, machine_id: str, connection: str, status: WorkerStatus) -> bool:
    """From now on this is the machine's connection. Returns whether it had one before."""
    earlier = hold(db, machine_id)
    fields = {"connection": connection, "online_until": time.time() + LEASE_SECONDS}
    change = machines.update().where(machines.c.id == machine_id)
    db.execute(change.values(status=msgspec.json.encode(status), **fields))
    return bool(earlier)


_HOLD = (
    sa.select(sa.func.coalesce(machines.c.connection, ""))
    .where(machines.c.id == sa.bindparam("id"))
    .with_for_update()
)


def hold(db: sa.Connection, machine_id: str) -> str | None:
    """A machine's latest connection, or None if there is no such machine."""
    found: str | None = db.scalar(_HOLD, {"id": machine_id})
    return found


def report(db: sa.Connection, machine_id: str, connection: str, status: WorkerStatus) -> None:
    change = machines.update().filter_by(id=machine_id, connection=connection)
    db.execute(change.values(status=msgspec.json.encode(status)))


def leave(db: sa.Connection, machine_id: str, connection: str, until: float) -> None:
    """With no connection, the machine's lease cannot be renewed by one that is late."""
    change = machines.update().filter_by(id=machine_id, connection=connection)
    db.execute(change.values(connection=None, online_until=until))


def renew(db: sa.Connection, held: list[tuple[str, str]]) -> list[str]:
    """Of these machines and connections, extend the latest, and return the machines of the rest."""
    lost: list[str] = []
    for first in range(0, len(held), _RENEWED_AT_ONCE):
        ids, connections = zip(*held[first : first + _RENEWED_AT_ONCE], strict=True)
        change = machines.update().where(
            machines.c.id.in_(ids), machines.c.connection.in_(connections)
        )
        change = change.values(online_until=time.time() + LEASE_SECONDS)
        kept = set(db.scalars(change.returning(machines.c.connection)))
        lost += [one for one, its in zip(ids, connections, strict=True) if its not in kept]
    return lost


def connection_of(db: sa.Connection, machine_id: str) -> str | None:
    live = sa.select(machines.c.connection).filter_by(id=machine_id)
    found: str | None = db.scalar(live.where(machines.c.online_until > time.time()))
    return found
