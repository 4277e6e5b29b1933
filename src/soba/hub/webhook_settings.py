"""An app's webhook address and signing secret. Only the operator's command line changes them."""

import base64
import secrets
import time
from typing import Any
from urllib.parse import urlsplit

import sqlalchemy as sa

from soba.config.endpoint import redact_url
from soba.config.extras import require_extra
from soba.core.errors import ConfigError
from soba.hub.tables import webhook_deliveries as deliveries
from soba.hub.tables import webhooks
from soba.system.http import is_loopback

_MAX_URL_LENGTH = 2000
_OLD_SECRET_SECONDS = 86_400


def set_url(db: sa.Connection, app_id: str, url: str) -> str:
    """Set an app's address, make what waits for it due now, and return its signing secret."""
    require_extra("hub", "standardwebhooks")
    _check_url(url)
    fresh = {"url": url, "gone": False, "paused_until": 0, "error": None, "dropped": 0}
    change = webhooks.update().filter_by(app_id=app_id).values(**fresh)
    if secret := db.scalar(change.returning(webhooks.c.secret)):
        waiting = deliveries.update().filter_by(app_id=app_id, claim=None)
        db.execute(waiting.values(due=deliveries.c.created, failures=0))
    else:
        remove(db, app_id)  # any that a run queued while an earlier address was being removed
        secret = _new_secret()
        db.execute(webhooks.insert().values(app_id=app_id, secret=secret, **fresh))
    return str(secret)


def rotate_secret(db: sa.Connection, app_id: str) -> str:
    """Give an app a new signing secret, and return it. For a day, the old one signs as well."""
    old = {"old_secret": webhooks.c.secret, "old_secret_until": time.time() + _OLD_SECRET_SECONDS}
    change = webhooks.update().filter_by(app_id=app_id)
    if not db.execute(change.values(secret=(secret := _new_secret()), **old)).rowcount:
        raise ConfigError("The app has no webhook. Give it one with --webhook URL.")
    return secret


def remove(db: sa.Connection, app_id: str) -> None:
    """Delete an app's address, its secrets and its undelivered webhooks."""
    db.execute(webhooks.delete().filter_by(app_id=app_id))
    db.execute(deliveries.delete().filter_by(app_id=app_id))


def describe(db: sa.Connection, app_id: str) -> dict[str, Any]:
    """An app's address and the state of its deliveries, with no secret."""
    found = db.execute(webhooks.select().filter_by(app_id=app_id)).first()
    counts = sa.select(sa.func.count(), sa.func.max(deliveries.c.failures))
    pending, failures = db.execute(counts.filter_by(app_id=app_id)).one() if found else (0, 0)
    error = None
    if found and found.gone:
        error = f"{found.error}: stopped until --webhook is set again"
    elif found and failures:
        error = found.error
    return {
        "webhook": redact_url(found.url) if found else None,
        "webhook_pending": pending,
        "webhook_dropped": found.dropped if found else 0,
        "webhook_error": error,
    }


def _new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def _check_url(url: str) -> None:
    """Raise ConfigError unless webhooks can go to `url`. No message quotes it."""
    import httpx2

    if len(url) > _MAX_URL_LENGTH:
        raise ConfigError(f"A webhook's URL has at most {_MAX_URL_LENGTH:,} characters.")
    if not url.isprintable() or any(character in url for character in " \\#"):
        raise ConfigError("A webhook's URL cannot hold a space, a control character, \\ or #.")
    try:
        parsed = httpx2.URL(url)
        is_valid = parsed.scheme in ("http", "https") and parsed.host and urlsplit(url).port != 0
    except (ValueError, httpx2.InvalidURL):
        is_valid = False
    if not is_valid:
        raise ConfigError("--webhook takes a URL such as https://example.com/webhook, or `none`.")
    if parsed.scheme == "http" and not is_loopback(url):
        raise ConfigError("A webhook's URL must start with https://, unless it is on loopback.")
