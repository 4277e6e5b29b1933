"""Pairing this machine with an app, which creates a grant, and unpairing, which ends it."""

import contextlib
import os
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
_FIELDS_FROM_HUB = ("id", "token", "app", "shared", "holder")
_MACHINE_ID = re.compile(r"mac_[a-z0-9_]+")
"""What every hub's ids look like. One cannot pass for an app's name, a flag or a worker's file."""


class _PairResponse(Struct):
    machine: Id
    token: Name
    app: Name
    shared: bool = False
    holder: str = ""


def pair(
    home: HomePaths, requested: Grant, code: str, name: str | None, access: Access | None = None
) -> tuple[Grant, Grant | None]:
    """Redeem a pairing code at the hub, and save the resulting grant.

    `requested` holds the owner's choices; the hub supplies the other fields. With no `access`, an
    earlier grant's is kept, so that pairing again never widens it by default.

    Returns the grant, and the earlier one that it replaced, if any.
    """
    grant = redeem_code(home, requested, code, name)
    earlier = earlier_grant(home, grant)
    grant = replace(grant, access=access or (earlier or requested).access)
    if earlier and not grant.folder:
        grant = with_users_apart(earlier, replace(grant, folder=earlier.folder))
    return save_pairing(home, grant, earlier), earlier


def check_hub(address: str) -> None:
    """Raise ConfigError unless a hub answers at `address`. No code is spent."""
    response = _post(address, "/v1/unpair")  # with no token, every release refuses it alike
    if response.status_code != 401 or not _error_message(response):
        raise _refusal(address, response)


def redeem_code(home: HomePaths, requested: Grant, code: str, name: str | None) -> Grant:
    """Spend a pairing code, and return `requested` with the hub's fields. Nothing is saved."""
    response = _post(
        requested.hub, "/v1/pair", json={"code": code, "name": name or socket.gethostname()}
    )
    try:
        paired = msgspec.json.decode(response.content, type=_PairResponse)
    except ValueError:
        raise _refusal(requested.hub, response) from None
    if not _MACHINE_ID.fullmatch(paired.machine):
        raise ConfigError("The hub gave an id that is not a machine's.")
    # The id names the grant's sessions and spending, which outlast it.
    is_taken = any(grant.id == paired.machine for grant in grants.load_grants(home))
    if is_taken or (grants.worker_folder(home) / paired.machine).exists():
        raise ConfigError("The hub gave an id that another grant has, or had.")
    return replace(
        requested,
        id=paired.machine,
        token=paired.token,
        app=strip_control_characters(paired.app),
        shared=paired.shared,
        holder=paired.holder,
    )


def earlier_grant(home: HomePaths, grant: Grant) -> Grant | None:
    """The saved grant for the same hub, app and user as a new one, if there is one."""
    identity = (grant.hub, grant.holder or None, grant.shared)
    saved = grants.load_grants(home)
    return next((one for one in saved if (one.hub, one.holder, one.shared) == identity), None)


def with_terms(grant: Grant, terms: Grant) -> Grant:
    """Return `grant` with all that the owner has chosen in `terms`."""
    return replace(terms, **{name: getattr(grant, name) for name in _FIELDS_FROM_HUB})


def exposes_user_folders(before: Grant, after: Grant) -> bool:
    """Whether new terms could let a shared grant's users read each other's folders."""
    opens_folder = after.shared and after.access == "read" and before.access != "read"
    return opens_folder and any(next(os.walk(after.folder), ("", []))[1])


def with_users_apart(before: Grant, after: Grant) -> Grant:
    """Return `after`, with a new folder if its own would show users each other's files."""
    if exposes_user_folders(before, after):
        return replace(after, folder=str(_new_folder(after)))
    return after


def save_pairing(home: HomePaths, grant: Grant, earlier: Grant | None) -> Grant:
    """Give a new grant its folder and save it, in place of `earlier`, whose spending it takes."""
    grant = replace(grant, folder=create_folder(Path(grant.folder or _new_folder(grant))))
    if earlier:
        grants.SpendingLedger(home, grant).add(grants.SpendingLedger(home, earlier).spent)
    grants.save_grant(home, (earlier or grant).id, grant)
    if earlier:  # last, so that giving up on a slow hub loses neither grant
        notify_unpaired(earlier)
    return grant


def _new_folder(grant: Grant) -> Path:
    slug = re.sub(r"[^a-z0-9]+", "-", grant.app.lower()).strip("-")[:30] or "app"
    return Path.home() / "soba-apps" / f"{slug}-{secrets.token_hex(3)}"


def create_folder(folder: Path) -> str:
    """Create a grant's folder if it is missing, and return its real path. Raises StorageError."""
    try:
        make_private_dir(folder)
    except OSError as error:
        raise StorageError(f"Cannot create {folder}: {error.strerror}.") from error
    return str(folder.resolve())


def unpair(home: HomePaths, grant: Grant) -> bool:
    """Remove a grant, and return whether the hub was notified. It is removed either way."""
    grants.save_grant(home, grant.id, None)
    return notify_unpaired(grant)


def notify_unpaired(grant: Grant) -> bool:
    """Have the hub forget a grant's machine, and return whether it could be told."""
    with contextlib.suppress(ConfigError):
        response = _post(
            grant.hub, "/v1/unpair", headers={"Authorization": f"Bearer {grant.token}"}
        )
        return response.status_code in (204, 401)
    return False


def _error_message(response: httpx2.Response) -> str | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(response.json()["error"]["message"])
    return None


def _refusal(hub: str, response: httpx2.Response) -> ConfigError:
    message = _error_message(response) or f"HTTP {response.status_code}, and not as a hub does."
    return ConfigError(f"{hub} answered: {strip_control_characters(message)[:300]}")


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
