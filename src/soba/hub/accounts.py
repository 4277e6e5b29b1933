"""Apps' API keys: creation, revocation, authentication and rate limits."""

import hashlib
import secrets
import time
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from soba.hub.ending_causes import Ending
from soba.hub.errors import ApiError, not_found
from soba.hub.prepared_statement import PreparedStatement
from soba.hub.tables import apps, keys

DEFAULT_RATE_LIMIT = 6000
KEY_PREFIX = "soba_"
_SHOWN_CHARACTERS = len(KEY_PREFIX) + 4
_BAD_KEY = 401, "invalid_api_key", "The key is missing, wrong or revoked."
_LAST_USED_SECONDS = 30
"""How stale a key's `last_used` may become before a request writes it again."""


class ApiCaller(Struct, frozen=True):
    """The app that made an API request, and the key that it used."""

    app_id: str
    key_id: str


class CallerRefused(ApiError):
    """The refusal of a known app's request, for its revoked key or its rate limit."""

    def __init__(
        self, app_id: str, cause: str, status: int, code: str, message: str, wait: int | None = None
    ) -> None:
        super().__init__(status, code, message, retry_after=wait, ending=Ending(cause))
        self.app_id = app_id


def new_id(prefix: str) -> str:
    """Return a random id, such as `run_3f9a…`."""
    return f"{prefix}_{secrets.token_hex(10)}"


def sha256_hex(text: str) -> str:
    """Hash text for storage or comparison. Secrets are random and long, so a fast hash will do."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def find_app(db: sa.Connection, id_or_name: str) -> sa.Row[Any]:
    """Look up an app by its id, or by a name that no other app has."""
    found = db.execute(
        apps.select().where((apps.c.id == id_or_name) | (apps.c.name == id_or_name))
    ).all()
    if len(found) > 1:
        raise ApiError(409, "ambiguous", "Several apps have that name. Give the id.")
    if not found:
        raise not_found("app")
    return found[0]


def create_key(db: sa.Connection, app_id: str) -> tuple[str, str]:
    """Create an API key, and return its id and the key. Only its hash and prefix are stored."""
    key_id, key = new_id("key"), f"{KEY_PREFIX}{secrets.token_urlsafe(32)}"
    stored = {"hash": sha256_hex(key), "prefix": key[:_SHOWN_CHARACTERS]}
    db.execute(keys.insert().values(id=key_id, app_id=app_id, created=time.time(), **stored))
    return key_id, key


def revoke_key(db: sa.Connection, key_id: str) -> str:
    """Revoke an active API key, and return the id of its app."""
    change = keys.update().where(keys.c.id == key_id, keys.c.revoked.is_(None))
    app_id = db.scalar(change.values(revoked=time.time()).returning(keys.c.app_id))
    if not app_id:
        raise not_found("key in use")
    return str(app_id)


_KEY_BY_HASH = PreparedStatement(
    sa.select(*keys.c["app_id", "id", "last_used", "revoked"]).filter_by(hash=sa.bindparam("hash"))
)
# A replica whose clock is a moment behind counts towards the minute that another has begun.
_SAME_MINUTE = (apps.c.rate_minute - sa.bindparam("minute")).between(0, 1)
_COUNT = (
    apps.update()
    .where(apps.c.id == sa.bindparam("app"))
    .values(
        rate_minute=sa.case((_SAME_MINUTE, apps.c.rate_minute), else_=sa.bindparam("minute")),
        rate_count=sa.case((_SAME_MINUTE, apps.c.rate_count + 1), else_=1),
    )
    .returning(apps.c.rate_count, apps.c.rate_limit)
)
_COUNT_REQUEST = PreparedStatement(_COUNT)
# All of an app's requests queue for its row's lock, so the count does not wait for a disk flush.
_COUNT_REQUEST_ASYNC_COMMIT = PreparedStatement(
    _COUNT.returning(sa.func.set_config("synchronous_commit", "off", True))
)


def authenticate(db: sa.Connection, key: str, rate_limited: bool = True) -> ApiCaller:
    """Check an API key and, if `rate_limited`, count the request against the app's limit."""
    if not (found := _KEY_BY_HASH.first(db, hash=sha256_hex(key))):
        raise ApiError(*_BAD_KEY)
    if found.revoked is not None:
        raise CallerRefused(found.app_id, "revoked_key", *_BAD_KEY)
    caller, now = ApiCaller(found.app_id, found.id), time.time()
    if is_stale := abs(now - (found.last_used or 0)) > _LAST_USED_SECONDS:
        # A key from an earlier release gets its prefix here, the only place that sees it again.
        change = keys.update().filter_by(id=found.id, last_used=found.last_used)
        db.execute(change.values(last_used=now, prefix=key[:_SHOWN_CHARACTERS]))
    if not rate_limited:
        return caller
    minute, second = divmod(int(now), 60)
    statement = _COUNT_REQUEST_ASYNC_COMMIT if db.dialect.name == "postgresql" else _COUNT_REQUEST
    app = statement.first(db, app=found.app_id, minute=minute)
    if app.rate_count > app.rate_limit:
        if is_stale:
            db.commit()  # or the error would roll the key's use back
        message = f"This app may make {app.rate_limit} requests a minute."
        code = "rate_limit_exceeded"
        raise CallerRefused(found.app_id, code, 429, code, message, 60 - second)
    return caller


def is_key_active(db: sa.Connection, caller: ApiCaller) -> bool:
    """Return whether the caller's key is still unrevoked."""
    return db.scalar(sa.select(keys.c.revoked).where(keys.c.id == caller.key_id)) is None
