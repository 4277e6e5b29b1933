"""Tickets, which are secrets that expire: pairing codes, sign-in links and browser cookies."""

import secrets
import time
from typing import Literal

import sqlalchemy as sa
from msgspec import Struct

from soba.hub.accounts import sha256_hex
from soba.hub.tables import keys, tickets

TicketKind = Literal["pairing", "link", "cookie"]
LIFETIME_SECONDS: dict[TicketKind, int] = {"pairing": 900, "link": 900, "cookie": 7 * 86_400}

# Look-alike characters are left out. A code has twelve characters, which make 59 bits.
_PAIRING_CODE_ALPHABET = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"


class TicketOwner(Struct, frozen=True):
    """The app and user that a ticket was issued to.

    `app_id` is None for the operator. A pairing code with no `user` is for a shared machine.
    """

    app_id: str | None = None
    user: str | None = None
    key_id: str | None = None
    """The API key that requested the ticket. Revoking the key invalidates the ticket."""


def issue(db: sa.Connection, kind: TicketKind, owner: TicketOwner) -> str:
    """Create a ticket and return its secret. Only the secret's hash is stored."""
    secret = secrets.token_urlsafe(32)
    if kind == "pairing":
        secret = "-".join(
            "".join(secrets.choice(_PAIRING_CODE_ALPHABET) for _ in range(4)) for _ in range(3)
        )
    owner_columns = {"app_id": owner.app_id, "user_id": owner.user, "key_id": owner.key_id}
    expires = time.time() + LIFETIME_SECONDS[kind]
    db.execute(
        tickets.insert().values(
            hash=_hash(kind, secret), kind=kind, expires=expires, **owner_columns
        )
    )
    return secret


def find_owner(
    db: sa.Connection, kind: TicketKind, secret: str, *, consume: bool, seconds_left: float = 0
) -> TicketOwner | None:
    """Return the owner of a ticket that is valid for `seconds_left` more, or None.

    With `consume`, also delete the ticket.
    """
    valid = (
        tickets.c.hash == _hash(kind, secret),
        tickets.c.kind == kind,
        tickets.c.expires > time.time() + seconds_left,
        ~sa.exists().where(keys.c.id == tickets.c.key_id, keys.c.revoked.is_not(None)),
    )
    owner_columns = (tickets.c.app_id, tickets.c.user_id, tickets.c.key_id)
    query = (
        tickets.delete().where(*valid).returning(*owner_columns)
        if consume
        else sa.select(*owner_columns).where(*valid)
    )
    found = db.execute(query).first()
    return TicketOwner(*found) if found else None


def _hash(kind: TicketKind, secret: str) -> str:
    """Hash a ticket. People type pairing codes, so their case and hyphens are ignored."""
    return sha256_hex("".join(filter(str.isalnum, secret)).upper() if kind == "pairing" else secret)
