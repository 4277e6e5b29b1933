"""Apps, their keys and their spending, and the tickets that people and machines hold."""

import hashlib
import secrets
import time
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from soba.hub.errors import ApiError, not_found
from soba.hub.tables import apps, keys, spending, tickets

DEFAULT_RATE_LIMIT = 6000

Kind = Literal["pairing", "link", "cookie"]
LIFETIMES: dict[Kind, int] = {"pairing": 900, "link": 900, "cookie": 7 * 86_400}

# No letter that can be taken for another. Twelve of them make 59 bits.
_CODE_LETTERS = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"


class Caller(Struct, frozen=True):
    app_id: str
    key_id: str


class Holder(Struct, frozen=True):
    """Whose a ticket is. With no app, the operator's."""

    app_id: str | None = None
    user: str | None = None
    key_id: str | None = None
    """The key that it came from, and ends with."""


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def digest(secret: str) -> str:
    """Every secret is random and long, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def month() -> str:
    return time.strftime("%Y-%m", time.gmtime())


def create_app(db: sa.Connection, name: str, budget: float, rate_limit: int) -> tuple[str, str]:
    """Its id, and its first key."""
    app_id = new_id("app")
    fields = {"monthly_budget": budget, "rate_limit": rate_limit, "rate_minute": 0, "rate_count": 0}
    db.execute(apps.insert().values(id=app_id, name=name, created=time.time(), **fields))
    return app_id, create_key(db, app_id)[1]


def find_app(db: sa.Connection, wanted: str) -> sa.Row[Any]:
    """By id, or by a name that only one has."""
    found = db.execute(apps.select().where((apps.c.id == wanted) | (apps.c.name == wanted))).all()
    if len(found) > 1:
        raise ApiError(409, "ambiguous", "Several apps have that name. Give the id.")
    if not found:
        raise not_found("app")
    return found[0]


def create_key(db: sa.Connection, app_id: str) -> tuple[str, str]:
    """Its id, and the key itself, which is never seen again."""
    key_id, key = new_id("key"), f"soba_{secrets.token_urlsafe(32)}"
    db.execute(
        keys.insert().values(id=key_id, app_id=app_id, hash=digest(key), created=time.time())
    )
    return key_id, key


def revoke_key(db: sa.Connection, key_id: str) -> str:
    """Returns the id of its app."""
    change = keys.update().where(keys.c.id == key_id, keys.c.revoked.is_(None))
    app_id = db.scalar(change.values(revoked=time.time()).returning(keys.c.app_id))
    if not app_id:
        raise not_found("key in use")
    return str(app_id)


_BY_HASH = sa.select(keys.c.app_id, keys.c.id).where(
    keys.c.hash == sa.bindparam("hash"), keys.c.revoked.is_(None)
)
# A replica whose clock is a moment behind counts towards the minute that another has begun.
_SAME = (apps.c.rate_minute - sa.bindparam("minute")).between(0, 1)
_COUNT = (
    apps.update()
    .where(apps.c.id == sa.bindparam("app"))
    .values(
        rate_minute=sa.case((_SAME, apps.c.rate_minute), else_=sa.bindparam("minute")),
        rate_count=sa.case((_SAME, apps.c.rate_count + 1), else_=1),
    )
    .returning(apps.c.rate_count, apps.c.rate_limit)
)
# All of an app's requests queue for its row, and a count is not worth a wait for the disk.
_COUNT_LIGHTLY = _COUNT.returning(sa.func.set_config("synchronous_commit", "off", True))


def admit(db: sa.Connection, key: str, counted: bool = True) -> Caller:
    """Check a key, and count the request against its app's limit for this minute."""
    if not (found := db.execute(_BY_HASH, {"hash": digest(key)}).first()):
        raise ApiError(401, "invalid_api_key", "The key is missing, wrong or revoked.")
    if not counted:
        return Caller(*found)
    minute, second = divmod(int(time.time()), 60)
    counting = _COUNT_LIGHTLY if db.dialect.name == "postgresql" else _COUNT
    app = db.execute(counting, {"app": found.app_id, "minute": minute}).one()
    if app.rate_count > app.rate_limit:
        message = f"This app may make {app.rate_limit} requests a minute."
        raise ApiError(429, "rate_limit_exceeded", message, wait=60 - second)
    return Caller(*found)


def still_admitted(db: sa.Connection, caller: Caller) -> bool:
    return db.scalar(sa.select(keys.c.revoked).where(keys.c.id == caller.key_id)) is None


_SPEND = sa.text(
    "INSERT INTO spending (app_id, month, cost_class, dollars, requests) "
    "VALUES (:app, :month, :cost_class, :dollars, 1) "
    "ON CONFLICT (app_id, month, cost_class) DO UPDATE "
    "SET dollars = spending.dollars + excluded.dollars, requests = spending.requests + 1"
)
_SPENT = sa.select(spending.c.dollars).filter_by(
    app_id=sa.bindparam("app"), month=sa.bindparam("month"), cost_class="hosted"
)
_LEFT = sa.select(apps.c.monthly_budget - sa.func.coalesce(_SPENT.scalar_subquery(), 0)).where(
    apps.c.id == sa.bindparam("app")
)


def spend(db: sa.Connection, app_id: str, cost_class: str, dollars: float) -> None:
    """Count one model request."""
    db.execute(
        _SPEND, {"app": app_id, "month": month(), "cost_class": cost_class, "dollars": dollars}
    )


def budget_left(db: sa.Connection, app_id: str) -> float:
    """What the hub's own providers may still spend on an app this month."""
    return float(db.scalar(_LEFT, {"app": app_id, "month": month()}) or 0)


def issue(db: sa.Connection, kind: Kind, holder: Holder) -> str:
    secret = secrets.token_urlsafe(32)
    if kind == "pairing":
        secret = "-".join(
            "".join(secrets.choice(_CODE_LETTERS) for _ in range(4)) for _ in range(3)
        )
    whose = {"app_id": holder.app_id, "user_id": holder.user, "key_id": holder.key_id}
    expires = time.time() + LIFETIMES[kind]
    db.execute(
        tickets.insert().values(hash=_hash(kind, secret), kind=kind, expires=expires, **whose)
    )
    return secret


def holder_of(db: sa.Connection, kind: Kind, secret: str, *, use_up: bool) -> Holder | None:
    valid = (
        tickets.c.hash == _hash(kind, secret),
        tickets.c.kind == kind,
        tickets.c.expires > time.time(),
        ~sa.exists().where(keys.c.id == tickets.c.key_id, keys.c.revoked.is_not(None)),
    )
    whose = (tickets.c.app_id, tickets.c.user_id, tickets.c.key_id)
    query = (
        tickets.delete().where(*valid).returning(*whose)
        if use_up
        else sa.select(*whose).where(*valid)
    )
    found = db.execute(query).first()
    return Holder(*found) if found else None


def _hash(kind: Kind, secret: str) -> str:
    """A person types a pairing code, in any case and with or without its hyphens."""
    return digest("".join(filter(str.isalnum, secret)).upper() if kind == "pairing" else secret)
