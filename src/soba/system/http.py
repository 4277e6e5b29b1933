"""Proxy settings for every HTTP and WebSocket client that Soba uses.

One rule applies to all of them: this machine is reached directly, and any other host through the
proxy that the environment names. No client library exempts loopback by itself.
"""

import importlib.util
import ipaddress
import os
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlsplit

from soba.core.errors import ConfigError

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class UnusableProxy(ConfigError):
    """The environment sends a request through a proxy that Soba cannot speak to."""


def is_loopback(url: str) -> bool:
    """Whether `url` points to this machine."""
    try:
        host = urlsplit(url).hostname or ""
        return host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def httpx_proxy(url: str) -> str | None:
    """The proxy through which httpx is to reach `url`, or None. Raises UnusableProxy."""
    if not (scheme := _proxy_scheme(url)):
        return None
    proxy = _proxies()[scheme]
    with suppress(ValueError):
        address = urlsplit(proxy)
        if address.scheme in _PROXY_SCHEMES and address.hostname and address.port != 0:
            return proxy
    raise _unusable(scheme, url, "is not the URL of an http://, https:// or socks5:// proxy")


def httpx_proxy_options(url: str) -> dict[str, Any]:
    """The keywords, which may include `verify`, of an httpx client that calls only `url`.

    Raises UnusableProxy.
    """
    if proxy := httpx_proxy(url):
        return {"proxy": proxy}
    if is_loopback(url) and not url.lower().startswith("https:"):
        return {"trust_env": False}
    if not _proxies():
        return {}
    import httpx2

    # A client that trusts the environment fails on an invalid proxy that it never uses, and reads
    # NO_PROXY in its own way. One that does not would ignore SSL_CERT_FILE too.
    return {"trust_env": False, "verify": httpx2.create_ssl_context()}


def websocket_proxy(url: str) -> Literal[True] | None:
    """The `proxy` argument of `websockets.connect` for `url`. Raises UnusableProxy."""
    if _is_direct(url):
        return None
    if (scheme := _proxy_scheme(url)) and scheme != "all":  # that library does not read ALL_PROXY
        is_socks = (httpx_proxy(url) or "").lower().startswith("socks")
        if is_socks and not importlib.util.find_spec("python_socks"):
            raise _unusable(scheme, url, "is a SOCKS proxy, which needs the package python-socks")
    return True


def curl_proxy(url: str) -> str | None:
    """libcurl's PROXY option for `url`: empty for none, or None to let libcurl choose."""
    if is_loopback(url):
        return ""
    if url.startswith("http:") and os.environ.get("HTTP_PROXY"):
        # libcurl reads every proxy variable but this one, whose capitals most users write.
        return os.environ.get("http_proxy", os.environ["HTTP_PROXY"])
    return None


def no_proxy_variable() -> str:
    """The `no_proxy` for a child process of Soba's: the user's own list, and this machine."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    return "*" if direct == "*" else f"{direct},localhost,127.0.0.1,::1".lstrip(",")


def _proxies() -> dict[str, str]:
    """The URL of the proxy for each of `http`, `https` and `all` that has one."""
    from urllib.request import getproxies

    found = ((k, v.strip()) for k, v in getproxies().items() if k in ("http", "https", "all"))
    return {k: v if "://" in v else f"http://{v}" for k, v in found if v}


def _proxy_scheme(url: str) -> str | None:
    """The key in `_proxies` of the proxy for `url`, or None if it is reached directly."""
    if _is_direct(url):
        return None
    proxies = _proxies()
    return next((key for key in (url.partition(":")[0].lower(), "all") if key in proxies), None)


def _is_direct(url: str) -> bool:
    """Whether `url` is on this machine or in NO_PROXY."""
    items = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").replace(",", " ")
    return is_loopback(url) or any(_exempts(item, url) for item in items.lower().split())


def _exempts(item: str, url: str) -> bool:
    """Whether an item of NO_PROXY matches: `*`, an address, a range, or a domain and port."""
    with suppress(ValueError):
        address = urlsplit(url)
        host = address.hostname or ""
        with suppress(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(item, strict=False)
        exempt = urlsplit(item if "://" in item else f"all://{item}")
        domain = (exempt.hostname or "").lstrip("*.")
        port = address.port or (443 if address.scheme == "https" else 80)
        return item == "*" or (
            bool(domain)
            and f".{host}".endswith(f".{domain}")
            and exempt.scheme in ("all", address.scheme)
            and exempt.port in (None, port)
        )
    return False


def _unusable(scheme: str, url: str, problem: str) -> UnusableProxy:
    """The error names the variable, and not its value, which may hold a password."""
    name = f"{scheme}_proxy" if os.environ.get(f"{scheme}_proxy") else f"{scheme}_proxy".upper()
    host = url.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]
    return UnusableProxy(f"{name} {problem}. To reach {host} directly, add it to NO_PROXY.")
