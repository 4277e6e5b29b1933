"""Resolving a name, and telling public addresses from those of this machine and its networks."""

import asyncio
import ipaddress
import socket
import threading
from concurrent.futures import Future

from soba.config.host_entries import IpAddress, normalize_host

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Azure serves its virtual machines' configuration at an address from the public ranges.
_AZURE_PLATFORM = ipaddress.IPv4Address("168.63.129.16")


async def resolve(name: str) -> list[str]:
    """Look up the addresses of `name`, in the system's order of preference. Raises OSError."""
    found: Future[list[str]] = Future()

    def look_up() -> None:
        if not found.set_running_or_notify_cancel():
            return
        try:
            records = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            found.set_result([normalize_host(str(r[4][0]).partition("%")[0]) for r in records])
        except Exception as error:
            found.set_exception(error)

    # A lookup cannot be cancelled. In the loop's executor, a slow one would hold up Soba's exit.
    threading.Thread(target=look_up, daemon=True).start()
    return list(dict.fromkeys(await asyncio.wrap_future(found)))


def non_public_kind(address: IpAddress) -> str | None:
    """Describe an address that is not on the internet, as in "a private address", or give None."""
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return non_public_kind(ipaddress.IPv4Address(address.packed[-4:]))
        if embedded := address.ipv4_mapped or address.sixtofour:
            return non_public_kind(embedded)
    if address.is_loopback or address.is_unspecified:
        return "a loopback address"
    if address.is_link_local:
        return "a link-local address"
    is_unassigned = address.version == 6 and address not in _GLOBAL_UNICAST
    if not address.is_global or address.is_multicast or is_unassigned or address == _AZURE_PLATFORM:
        return "a private address"
    return "an address of this machine" if _is_own(address) else None


def _is_own(address: IpAddress) -> bool:
    """Whether one of the machine's interfaces has `address`. Nothing is sent."""
    try:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return False
    return True
