"""HTTP to one endpoint, with every way that it can fail turned into a ModelError."""

import contextlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
import pycurl

from soba.config.endpoint import Endpoint, redact_url
from soba.config.providers import VENDORS
from soba.core.errors import ConfigError, ModelError
from soba.core.version import __version__
from soba.models.errors import provider_error
from soba.models.transfer import Transfer, transfer
from soba.system.http import curl_proxy

_MAX_ERROR_BYTES = 64 << 10
_CONNECT_SECONDS = 15
_KEEP_ALIVE_FACTOR = 3
_AFTER_DONE_SECONDS = 1
_KEPT_CONNECTIONS = 64

_UNREACHED = (
    *(pycurl.E_COULDNT_CONNECT, pycurl.E_OPERATION_TIMEDOUT, pycurl.E_COULDNT_RESOLVE_HOST),
    *(pycurl.E_COULDNT_RESOLVE_PROXY, pycurl.E_SSL_CONNECT_ERROR),
)
_LASTING = (
    *(pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE),
    *(pycurl.E_URL_MALFORMAT, pycurl.E_UNSUPPORTED_PROTOCOL),
)


class ProviderConnection:
    """Redirects are not followed, as they could take the key to another host."""

    def __init__(self, endpoint: Endpoint, socket: str | None = None) -> None:
        self.endpoint = endpoint
        address = endpoint.provider.base_url
        self.address = redact_url(address)
        self.at_vendor = any(address == vendor.base_url for vendor in VENDORS.values())
        try:
            self._base = urlsplit(address)
            if self._base.scheme not in ("http", "https") or not self._base.hostname:
                raise ValueError("it is not an http:// or https:// URL")
            if self._base.port == 0 or not address.isprintable() or " " in self._base.netloc:
                raise ValueError("its host or port is not valid")
            self._headers = _headers(endpoint)
        except ValueError as error:
            cause = redact_url(str(error)).rstrip(".")
            raise ConfigError(f"Cannot set up a connection to {self.address}: {cause}.") from error
        self._options = _options(address, socket)
        self._multi = pycurl.AsyncCurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, _KEPT_CONNECTIONS)

    async def aclose(self) -> None:
        await self._multi.aclose()

    async def fetch(self, route: str, body: Any = None, *, seconds: float) -> Any:
        """One JSON answer: to a GET, or with a `body` to a POST."""
        async with self._response(route, body, seconds) as response:
            return _parsed(await response.read())

    async def documents(
        self, route: str, body: Any, *, idle_seconds: float
    ) -> AsyncGenerator[tuple[bytes | str, bool], None]:
        """Each JSON document of the answer, and whether it is all of the answer.

        The content type decides, as some servers stream or not whatever they were asked.
        """
        async with self._response(route, body, idle_seconds) as response:
            kind = response.headers.get("content-type", "").lower()
            if "event-stream" in kind:
                done = False
                try:
                    async for events in _events(response, idle_seconds * _KEEP_ALIVE_FACTOR):
                        for event in events:
                            yield event, False
                        if event == "[DONE]":  # the stream's own end lets the connection be kept
                            done, response.seconds = True, _AFTER_DONE_SECONDS
                except TimeoutError:
                    if not done:
                        raise
            elif "ndjson" in kind:
                async for lines in response.lines():
                    for line in filter(bytes.strip, lines):
                        yield line.decode(errors="replace"), False
            else:
                yield await response.read(), True

    def _url(self, route: str) -> bytes:
        """A route that starts with `^` hangs from the server's root, which is above `/v1`."""
        path = self._base.path.rstrip("/")
        if route.startswith("^"):
            path = path.removesuffix("/v1").removesuffix("/api")
        route, _, query = route.removeprefix("^").partition("?")
        path = quote(path + route, safe="/%:@!$&'()*+,;=")
        query = "&".join(filter(None, [self._base.query.replace(" ", "%20"), query]))
        return self._base._replace(path=path, query=query, fragment="").geturl().encode()

    @contextlib.asynccontextmanager
    async def _response(self, route: str, body: Any, seconds: float) -> AsyncIterator[Transfer]:
        options = self._options | {pycurl.URL: self._url(route), pycurl.HTTPHEADER: self._headers}
        if body is not None:
            options[pycurl.POSTFIELDS] = msgspec.json.encode(body)
            options[pycurl.HTTPHEADER] = [*self._headers, "Content-Type: application/json"]
        try:
            with transfer(self._multi, options, seconds) as response:
                await response.head()
                if 300 <= response.status < 400:
                    moved = redact_url(response.headers.get("location", "another address"))
                    raise ModelError("rejected", f"it redirects to {moved}. Use that address")
                if response.status >= 400:
                    said = _parsed(await response.read(_MAX_ERROR_BYTES))
                    raise provider_error(response.status, said, response.headers)
                yield response
        except TimeoutError as error:
            raise ModelError("timeout", f"it sent nothing for {seconds:g} s", retry=True) from error
        except pycurl.error as error:
            code, said = error.args[0], redact_url(str(error.args[-1]))
            if code == pycurl.E_COULDNT_CONNECT and response.errno:
                said = os.strerror(response.errno)
            if code in _UNREACHED or code in _LASTING:
                raise ModelError("connection", said, retry=code in _UNREACHED) from error
            raise ModelError("cut_off", f"the connection broke ({said})", retry=True) from error


async def _events(response: Transfer, patience: float) -> AsyncIterator[list[str]]:
    """The data of server-sent events. Keep-alives hold a place in a queue, but not for ever."""
    data: list[bytes] = []
    ping, first, heard = False, True, time.monotonic()
    async for lines in response.lines():
        if first:
            lines[0], first = lines[0].removeprefix(b"\xef\xbb\xbf"), False
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif line.startswith(b"event:"):
                ping = line[6:].strip() == b"ping"
            elif not line:
                if not ping and (event := b"\n".join(data).strip()):
                    events.append(event.decode(errors="replace"))
                data, ping = [], False
        if events:
            yield events
            heard = time.monotonic()
        elif time.monotonic() - heard > patience:
            raise ModelError("timeout", "it sent nothing but keep-alives", retry=True)


def _options(address: str, socket: str | None) -> dict[int, Any]:
    options: dict[int, Any] = {
        pycurl.NOSIGNAL: 1,
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.ACCEPT_ENCODING: "",
        pycurl.CONNECTTIMEOUT: _CONNECT_SECONDS,
        pycurl.SSL_OPTIONS: pycurl.SSLOPT_NATIVE_CA,
    }
    for option, name in ((pycurl.CAINFO, "SSL_CERT_FILE"), (pycurl.CAPATH, "SSL_CERT_DIR")):
        if path := os.environ.get(name):
            options[option] = os.fsencode(path)
    if socket:
        # llama.cpp closes a connection after a stream without saying so.
        options |= {pycurl.UNIX_SOCKET_PATH: os.fsencode(socket), pycurl.FORBID_REUSE: 1}
    proxy = "" if socket else curl_proxy(address)
    if proxy is not None:
        options[pycurl.PROXY] = os.fsencode(proxy)
    return options


def _headers(endpoint: Endpoint) -> list[str]:
    headers, key = [f"User-Agent: soba/{__version__}", "Expect:"], endpoint.key
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError("its key holds a character that a header cannot")
    if endpoint.provider.adapter == "anthropic":
        return [*headers, "anthropic-version: 2023-06-01", *[f"x-api-key: {key}"] * bool(key)]
    return [*headers, *[f"Authorization: Bearer {key}"] * bool(key)]


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
