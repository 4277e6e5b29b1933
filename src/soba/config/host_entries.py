"""The entries of `network.allow`, and the destinations that they cover.

Every host is reduced to one spelling before it is compared, shown, recorded or looked up.
"""

import ipaddress
import re
import socket

from msgspec import Struct

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

LOCALHOST_NAMES = ("localhost", "127.0.0.1", "::1")

_UNSPECIFIED = ("0.0.0.0", "::")
_MAX_NAME_LENGTH = 253
_MAX_TEXT_LENGTH = 1000
_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_EXAMPLES = "example.com, *.example.com, example.com:8443, 192.0.2.7 or localhost:5432"


class Destination(Struct, frozen=True):
    """Where a connection goes. Build one from outside text with `parse_destination`."""

    host: str
    """A lower-case ASCII name with no final dot, or an address in its usual form, unbracketed."""
    port: int

    def __str__(self) -> str:
        return _join(self.host, self.port)

    @property
    def address(self) -> IpAddress | None:
        """The host as an address, or None if it is a name."""
        return _as_address(self.host)

    @property
    def is_localhost(self) -> bool:
        """Whether the host is one of the usual spellings of localhost."""
        return self.host in LOCALHOST_NAMES


class HostEntry(Struct, frozen=True):
    """One entry of `network.allow`. `str()` spells it as the setting takes it."""

    host: str
    """As in a `Destination`, or a name after `*.`, which stands for its subdomains at any depth."""
    port: int | None = None
    """None covers every port."""

    def __str__(self) -> str:
        return self.host if self.port is None else _join(self.host, self.port)

    @property
    def local_port(self) -> int | None:
        """The port that the entry opens on the machine's localhost, if it is such an entry."""
        return self.port if self.host in LOCALHOST_NAMES else None

    def covers(self, destination: Destination) -> bool:
        """Whether the entry allows connections to `destination`."""
        if self.port not in (None, destination.port):
            return False
        if self.local_port:
            return destination.is_localhost
        if self.host.startswith("*."):
            return destination.host.endswith(self.host[1:])
        return destination.host == self.host


def parse_entry(text: str) -> HostEntry:
    """Parse an entry of `network.allow`. Raises ValueError, with a message for the user."""
    try:
        return _parse_entry(text.strip())
    except ValueError as error:
        shown = text if len(text) <= 80 else f"{text[:80]}..."
        raise ValueError(
            f"{shown!r} is not a host to allow: {error}. Entries look like {_EXAMPLES}"
        ) from None


def parse_destination(authority: str, default_port: int | None = None) -> Destination:
    """Parse the `host:port` of a URL or a request. Raises ValueError, with the reason."""
    written, port = _split_port(authority)
    if not (port := port or default_port):
        raise ValueError("it has no port")
    host = normalize_host(written)
    # Connecting to the unspecified address reaches localhost.
    return Destination("localhost" if host in _UNSPECIFIED else host, port)


def normalize_host(text: str) -> str:
    """Return the one spelling of a name or an address. Raises ValueError if it is neither."""
    if ":" in text:
        address = _as_address(text)
        if not isinstance(address, ipaddress.IPv6Address) or address.scope_id:
            raise ValueError("it is not a valid IPv6 address")
        return str(address.ipv4_mapped or address)
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > _MAX_NAME_LENGTH or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("it is not a valid name")
    if not _NUMBER.fullmatch(labels[-1]):
        return name
    try:  # resolvers take 0x7f.1 and 2130706433 for 127.0.0.1
        return socket.inet_ntoa(socket.inet_aton(name))
    except OSError:
        raise ValueError("it is not a valid IPv4 address") from None


def _parse_entry(text: str) -> HostEntry:
    if "://" in text:
        raise ValueError("it is a URL, so leave out the scheme and the path")
    if "/" in text:
        raise ValueError("it cannot have a path or be a range of addresses")
    if re.search(r"[\s,]", text):
        raise ValueError("each host needs an entry of its own")
    written, port = _split_port(text)
    name = written.removeprefix("*.")
    if "*" in name:
        raise ValueError("`*` stands only for the subdomains of a name")
    host = normalize_host(name)
    if _as_address(host):
        if name != written:
            raise ValueError("an address has no subdomains")
        if ":" not in name and name != host:  # whoever writes 8080 or 010.0.0.1 means another
            raise ValueError("an IPv4 address is four decimal numbers with no leading zeros")
        if host in _UNSPECIFIED:
            raise ValueError("that address names no machine")
    if name != written:
        return HostEntry(f"*.{host}", port)
    if host == "localhost" and port is None:
        raise ValueError("localhost needs a port")
    return HostEntry(host, port)


def _split_port(text: str) -> tuple[str, int | None]:
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError("it is too long")
    if bracketed := re.fullmatch(r"\[([^]]*:[^]]*)](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if port is None:
        return host, None
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError("its port must be a number from 1 to 65535")
    return host, int(port)


def _to_ascii(name: str) -> str:
    import idna

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError:
        raise ValueError("it is not a valid name") from None


def _as_address(host: str) -> IpAddress | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
