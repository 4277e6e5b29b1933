"""Making a grant, and ending one."""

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
from soba.core.hub_protocol import Access, Id, Name
from soba.core.text import strip_control_characters
from soba.system.files import make_private_dir
from soba.system.http import httpx_proxy_options
from soba.worker import grants
from soba.worker.connection import checked_address
from soba.worker.grants import Grant

_SECONDS = 15


class _Paired(Struct):
    machine: Id
    token: Name
    app: Name
    shared: bool = False
    holder: str = ""


def pair(
    home: HomePaths, terms: Grant, code: str, name: str | None, access: Access | None = None
) -> tuple[Grant, bool]:
    """`terms` is what the owner wants, less what the hub supplies. Also says if it replaced one.

    With no `access`, an earlier grant's is kept, or its folder would be opened wider unasked.
    """
    response = _post(
        terms.hub, "/v1/pair", json={"code": code, "name": name or socket.gethostname()}
    )
    try:
        paired = msgspec.json.decode(response.content, type=_Paired)
    except ValueError:
        said = f"HTTP {response.status_code}, and not as a hub does."
        with contextlib.suppress(ValueError, KeyError, TypeError):
            said = str(response.json()["error"]["message"])
        raise ConfigError(f"{terms.hub} answered: {strip_control_characters(said)[:300]}") from None
    # The id names this grant's folders, which must not become another hub's.
    if any(grant.id == paired.machine for grant in grants.read(home)):
        raise ConfigError("The hub gave an id that another grant has.")
    app = strip_control_characters(paired.app)
    slug = re.sub(r"[^a-z0-9]+", "-", app.lower()).strip("-")[:30] or "app"
    same = (terms.hub, paired.holder or None)
    earlier = next((one for one in grants.read(home) if (one.hub, one.holder) == same), None)
    fresh = Path.home() / "soba-apps" / f"{slug}-{secrets.token_hex(3)}"
    folder = Path(terms.folder or (earlier.folder if earlier else fresh))
    try:
        make_private_dir(folder)
    except OSError as error:
        raise StorageError(f"Cannot create {folder}: {error.strerror}.") from error
    own = {"id": paired.machine, "token": paired.token, "app": app, "shared": paired.shared}
    access = access or (earlier or terms).access
    grant = replace(terms, folder=str(folder.resolve()), access=access, holder=paired.holder, **own)
    if earlier:
        grants.SpendingLedger(home, grant).add(grants.SpendingLedger(home, earlier).spent)
        unpair(home, earlier)
    grants.put(home, grant.id, grant)
    return grant, earlier is not None


def unpair(home: HomePaths, grant: Grant) -> bool:
    """The grant ends here whatever the hub says. Returns whether the hub was told."""
    grants.put(home, grant.id, None)
    with contextlib.suppress(ConfigError):
        response = _post(
            grant.hub, "/v1/unpair", headers={"Authorization": f"Bearer {grant.token}"}
        )
        return response.status_code in (204, 401)
    return False


def _post(hub: str, route: str, **keywords: Any) -> httpx2.Response:
    try:
        return httpx2.post(
            checked_address(hub) + route,
            **httpx_proxy_options(hub),
            timeout=_SECONDS,
            **keywords,
        )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ConfigError(f"Cannot reach {hub}: {error}.") from error
