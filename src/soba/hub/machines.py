"""Paired machines: pairing, look-up, and the runtimes that each may offer."""

import functools
import secrets
import time
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from soba.core.hub_protocol import DETECT_FEATURE, WorkerStatus
from soba.core.hub_responses import MachineInfo
from soba.core.offers import MachineOffers, UnavailableRuntime
from soba.hub import accounts, tickets
from soba.hub.errors import ApiError, not_found
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.tables import machines

HOSTED = ""
"""The machine id that means the hub itself, for runs on its own providers."""

_MAX_CANDIDATES = 25
_MAX_CACHED_STATUSES = 128
_MAX_CACHED_STATUS_BYTES = 128 << 10
_decode_status = msgspec.json.Decoder(WorkerStatus).decode


class PairMachineResponse(Struct, frozen=True):
    """A newly paired machine's id and token, and the app that it serves."""

    machine: str
    token: str
    app: str
    """The app's name."""
    shared: bool
    holder: str
    """The same for every pairing of one user in one app."""


def pair(db: sa.Connection, code: str, name: str) -> PairMachineResponse:
    """Consume a pairing code, and register a machine for the code's app and user."""
    if not (owner := tickets.find_owner(db, "pairing", code, consume=True)):
        raise ApiError(403, "invalid_code", "The pairing code is wrong, used or expired.")
    machine_id, token = accounts.new_id("mac"), f"soba_machine_{secrets.token_urlsafe(32)}"
    db.execute(
        machines.insert().values(
            id=machine_id,
            app_id=owner.app_id,
            user_id=owner.user,
            name=name,
            token_hash=accounts.sha256_hex(token),
            online_until=0,
            created=time.time(),
        )
    )
    app = accounts.find_app(db, owner.app_id or "")
    owner_hash = accounts.sha256_hex(f"{app.id} {owner.user or ''}")
    return PairMachineResponse(machine_id, token, app.name, owner.user is None, owner_hash)


def find_by_token(db: sa.Connection, token: str) -> sa.Row[Any] | None:
    """Return the row of the machine that has this token, or None."""
    return db.execute(
        machines.select().where(machines.c.token_hash == accounts.sha256_hex(token))
    ).first()


def find_owned(
    db: sa.Connection, machine_id: str, app_id: str | None, user: str | None = None
) -> sa.Row[Any]:
    """Return a machine's row, failing with 404 unless it belongs to that app and user.

    None matches any app or any user, as the operator needs.
    """
    found = db.execute(machines.select().where(machines.c.id == machine_id)).first()
    if not found or app_id not in (None, found.app_id) or user not in (None, found.user_id):
        raise not_found("machine")
    return found


def describe(row: sa.Row[Any]) -> MachineInfo:
    """Convert a machine's row to the form that the API and the pages show."""
    shared = row.user_id is None
    status = status_of(row)
    reported, grant = (status.report, status.grant) if status else (MachineOffers(), None)
    online = row.online_until > time.time()
    # The first release did not record it, but ended the lease when the connection closed.
    last_seen = int(row.last_seen or min(row.online_until, time.time())) or None
    return MachineInfo(
        row.id, row.name, online, shared, reported.offers, reported.withheld, grant, last_seen
    )


def status_of(row: sa.Row[Any]) -> WorkerStatus | None:
    """Return a machine's last status, less the offers that it may not make."""
    if not (stored := row.status):
        return None
    read = _read_status_cached if len(stored) <= _MAX_CACHED_STATUS_BYTES else _read_status
    return read(stored, row.user_id is None)


def _read_status(stored: bytes, shared: bool) -> WorkerStatus:
    status = _decode_status(stored)
    return replace(status, report=_filter_offers(status.report, shared))


# The key is the stored status itself, so an entry is never out of date.
_read_status_cached = functools.lru_cache(_MAX_CACHED_STATUSES)(_read_status)

_RECENTLY_ONLINE = (
    sa.select(
        *machines.c["id", "name", "user_id", "status", "connection", "online_until", "last_seen"]
    )
    .where(machines.c.app_id == sa.bindparam("app"))
    # In the index's whole order, or PostgreSQL sorts all of an app's shared machines each time.
    .order_by(machines.c.user_id.desc(), machines.c.online_until.desc())
    .limit(_MAX_CANDIDATES)
)
_OWN_AND_SHARED = PreparedStatement(
    sa.union_all(
        _RECENTLY_ONLINE.where(machines.c.user_id == sa.bindparam("user")).subquery().select(),
        _RECENTLY_ONLINE.where(machines.c.user_id.is_(None)).subquery().select(),
    )
)


def list_for_user(db: sa.Connection, app_id: str, user: str) -> list[MachineInfo]:
    """List a user's own machines and then the app's shared ones."""
    return [describe(row) for row in rows_for_user(db, app_id, user)]


def rows_for_user(db: sa.Connection, app_id: str, user: str) -> list[sa.Row[Any]]:
    """Read the rows of a user's own machines and then of the app's shared ones.

    Each group is limited to the machines that were most recently online.
    """
    rows = _OWN_AND_SHARED.execute(db, app=app_id, user=user)
    return sorted(rows, key=lambda row: (not row.user_id, -row.online_until))


def connections_to_ask(rows: list[sa.Row[Any]]) -> list[tuple[str, str]]:
    """Return the id and the connection of each online machine that can detect offers on request."""
    return [
        (row.id, row.connection)
        for row in rows
        if row.connection
        and row.online_until > time.time()
        and (status := status_of(row))
        and DETECT_FEATURE in status.features
    ]


def _filter_offers(reported: MachineOffers, shared: bool) -> MachineOffers:
    """Withhold the offers that a machine may not make.

    Only the hub may offer the `hosted` cost class. A subscription serves only its owner, so a
    shared machine may not offer one.
    """
    barred = ("hosted", "subscription") if shared else ("hosted",)
    offers, withheld = [], list(reported.withheld)
    for offer in reported.offers:
        if offer.cost_class in barred:
            reason = f"This machine cannot offer a `{offer.cost_class}` runtime."
            withheld.append(UnavailableRuntime(offer.id, reason, "pair it as one user's own"))
        else:
            models = tuple(model for model in offer.models if model.cost_class not in barred)
            embedders = tuple(m for m in offer.embedding_models if m.cost_class not in barred)
            offers.append(replace(offer, models=models, embedding_models=embedders))
    return MachineOffers(tuple(offers), tuple(withheld))
