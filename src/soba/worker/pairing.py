"""Pairing this machine with an app, which creates a grant, and unpairing, which ends it."""

import contextlib
import re
import secrets
import socket
from pathlib import Path
from typing import Any

import httpx2
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from soba.config.home import HomePaths
from soba.core.errors import ConfigError, StorageError
from soba.core.hub_protocol import Id, Name
from soba.core.offers import Access
from soba.core.text import strip_control_characters
from soba.system.files import make_private_dir
from soba.system.http import httpx_proxy_options
from soba.worker import grants
from soba.worker.connection import validate_hub_url
from soba.worker.grants import Grant

_TIMEOUT_SECONDS = 15


class _PairResponse(Struct):
    machine: Id
    token: Name
    app: Name
    shared: bool = False
    holder: str = ""


def pair(
    home: HomePaths, requested: Grant, code: str, name: str | None, access: Access | None = None
) -> tuple[Grant, bool]:
    """Redeem a pairing code at the hub, and save the resulting grant.

    `requested` holds the owner's choices; the hub supplies the other fields. With no `access`, an
    earlier grant's is kept, so that pairing again never widens it by default.

    Returns the grant, and whether it replaced an earlier one.
    """
    response = _post(
        requested.hub, "/v1/pair", json={"code": code, "name": name or socket.gethostname()}
    )
    try:
        paired = msgspec.json.decode(response.content, type=_PairResponse)
    except ValueError:
        message = f"HTTP {response.status_code}, and not as a hub does."
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = str(response.json()["error"]["message"])
        raise ConfigError(
            f"{requested.hub} answered: {strip_control_characters(message)[:300]}"
        ) from None
    # The id names this grant's folders, which must not become another hub's.
    if any(grant.id == paired.machine for grant in grants.load_grants(home)):
        raise ConfigError("The hub gave an id that another grant has.")
    app = strip_control_characters(paired.app)
    slug = re.sub(r"[^a-z0-9]+", "-", app.lower()).strip("-")[:30] or "app"
    identity = (requested.hub, paired.holder or None)
    earlier = next(
        (one for one in grants.load_grants(home) if (one.hub, one.holder) == identity), None
    )
    new_folder = Path.home() / "soba-apps" / f"{slug}-{secrets.token_hex(3)}"
    folder = Path(requested.folder or (earlier.folder if earlier else new_folder))
    try:
        make_private_dir(folder)
    except OSError as error:
        raise StorageError(f"Cannot create {folder}: {error.strerror}.") from error
    from_hub = {"id": paired.machine, "token": paired.token, "app": app, "shared": paired.shared}
    access = access or (earlier or requested).access
    grant = replace(
        requested, folder=str(folder.resolve()), access=access, holder=paired.holder, **from_hub
    )
    if earlier:
        grants.SpendingLedger(home, grant).add(grants.SpendingLedger(home, earlier).spent)
        unpair(home, earlier)
    grants.save_grant(home, grant.id, grant)
    return grant, earlier is not None


def unpair(home: HomePaths, grant: Grant) -> bool:
    """Remove a grant, and return whether the hub was notified. It is removed either way."""
    grants.save_grant(home, grant.id, None)
    with contextlib.suppress(ConfigError):
        response = _post(
            grant.hub, "/v1/unpair", headers={"Authorization": f"Bearer {grant.token}"}
        )
        return response.status_code in (204, 401)
    return False


def _post(hub: str, route: str, **keywords: Any) -> httpx2.Response:
    try:
        return httpx2.post(
            validate_hub_url(hub) + route,
            **httpx_proxy_options(hub),
            timeout=_TIMEOUT_SECONDS,
            **keywords,
        )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ConfigError(f"Cannot reach {hub}: {error}.") from error
