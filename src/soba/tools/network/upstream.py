"""The user's own proxy, which Soba's environment names and commands never learn of."""

import base64
import ipaddress
import os
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from soba.config.host_entries import Destination, parse_destination, parse_entry

_DEFAULT_PORTS = {"http": 80, "https": 443}


class UpstreamProxy(Struct, frozen=True):
    """An HTTP proxy that connections are chained to."""

    variable: str
    """The environment variable that names it. Messages quote this, and never its value."""
    destination: Destination
    uses_tls: bool
    headers: tuple[tuple[bytes, bytes], ...]
    """The Proxy-Authorization header, if its URL has credentials."""


def configured_proxy(scheme: str) -> UpstreamProxy | None:
    """The proxy for `http` or `https`, if any. Raises ValueError if Soba cannot use it."""
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    if not (variable := next((name for name in names if os.environ.get(name, "").strip()), None)):
        return None
    value = os.environ[variable].strip()
    try:
        url = urlsplit(value if "://" in value else f"http://{value}")
        destination = parse_destination(url.netloc.rpartition("@")[2], _DEFAULT_PORTS[url.scheme])
    except (KeyError, ValueError):
        raise ValueError(f"{variable} is not the URL of an http:// or https:// proxy") from None
    headers = []
    if url.username or url.password:
        pair = b":".join(
            unquote_to_bytes(os.fsencode(p or "")) for p in (url.username, url.password)
        )
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(pair)))
    return UpstreamProxy(variable, destination, url.scheme == "https", tuple(headers))


def proxy_for(destination: Destination, scheme: str) -> UpstreamProxy | None:
    """The proxy to reach `destination` through, or None. Raises as `configured_proxy` does."""
    address = destination.address
    if destination.is_localhost or (address and address.is_loopback):
        return None
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if any(_exempts(pattern, destination) for pattern in exempt.replace(",", " ").split()):
        return None
    return configured_proxy(scheme)


def _exempts(pattern: str, destination: Destination) -> bool:
    """Whether an item of NO_PROXY matches: `*`, a range, or a host with its subdomains."""
    if pattern == "*":
        return True
    with suppress(ValueError):
        if "/" in pattern:
            address = destination.address
            return bool(address and address in ipaddress.ip_network(pattern, strict=False))
        host = pattern.lstrip("*.")
        return parse_entry(host).covers(destination) or parse_entry(f"*.{host}").covers(destination)
    return False
