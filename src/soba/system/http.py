"""Proxy settings for every HTTP and WebSocket client that Soba uses.

One rule applies to all of them: this machine is reached directly, and any other host through the
proxy that the environment names. No client library exempts loopback by itself.
"""

import ipaddress
import os
from typing import Any, Literal
from urllib.parse import urlsplit


def is_loopback(url: str) -> bool:
    """Whether `url` points to this machine."""
    try:
        host = urlsplit(url).hostname or ""
        return host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def httpx_proxy_options(url: str, *, other_hosts: bool = False) -> dict[str, Any]:
    """The proxy keywords of an httpx client for `url`.

    Pass `other_hosts` for a client that also calls hosts that it learns of later, as OAuth does.
    """
    if not other_hosts:
        return {"trust_env": not is_loopback(url)}
    direct = ["localhost", "127.0.0.1", "[::1]"]
    if is_loopback(url):
        direct.append(urlsplit(url).netloc.rpartition("@")[2])
    return {"mounts": {f"all://{host}": None for host in direct}}


def websocket_proxy(url: str) -> Literal[True] | None:
    """The `proxy` argument of `websockets.connect` for `url`."""
    return None if is_loopback(url) else True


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
