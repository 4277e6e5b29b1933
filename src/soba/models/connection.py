"""HTTP to one endpoint, with every way that it can fail turned into a ModelError."""

import contextlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
import pycurl

from soba.config.endpoint import ProviderEndpoint, redact_url
from soba.config.providers import VENDORS
from soba.core.errors import ConfigError, ModelError
from soba.core.version import __version__
from soba.models.errors import provider_error
from soba.models.http_transfer import HttpTransfer, start_transfer
from soba.system.http import curl_proxy

_MAX_ERROR_BYTES = 64 << 10
_CONNECT_SECONDS = 15
_KEEP_ALIVE_FACTOR = 3
_AFTER_DONE_SECONDS = 1
_MAX_POOLED_CONNECTIONS = 64

_TRANSIENT_CONNECT_ERRORS = (
    *(pycurl.E_COULDNT_CONNECT, pycurl.E_OPERATION_TIMEDOUT, pycurl.E_COULDNT_RESOLVE_HOST),
    *(pycurl.E_COULDNT_RESOLVE_PROXY, pycurl.E_SSL_CONNECT_ERROR),
)
_PERMANENT_CONNECT_ERRORS = (
    *(pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE),
    *(pycurl.E_URL_MALFORMAT, pycurl.E_UNSUPPORTED_PROTOCOL),
)


class ProviderHttpClient:
    """A pool of authenticated HTTP connections to one provider's endpoint.

    Redirects are not followed, as they could take the key to another host.
    """

    def __init__(self, endpoint: ProviderEndpoint, socket: str | None = None) -> None:
        self.endpoint = endpoint
        address = endpoint.provider.base_url
        self.address = redact_url(address)
        self.is_vendor_url = any(address == vendor.base_url for vendor in VENDORS.values())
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
        self._options = _curl_options(address, socket)
        self._multi = pycurl.AsyncCurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, _MAX_POOLED_CONNECTIONS)

    async def aclose(self) -> None:
        """Close all the pooled connections."""
        await self._multi.aclose()

    async def fetch(self, route: str, body: Any = None, *, seconds: float) -> Any:
        """GET `route`, or POST `body` to it, and return the JSON answer (or else its text)."""
        async with self._response(route, body, seconds) as response:
            return _json_or_text(await response.read())

    async def documents(
        self, route: str, body: Any, *, idle_seconds: float
    ) -> AsyncGenerator[tuple[bytes | str, bool], None]:
        """POST `body`, and yield each JSON document with whether it is the whole answer.

        The content type decides how the answer is split, as some servers ignore `stream`.
        """
        async with self._response(route, body, idle_seconds) as response:
            content_type = response.headers.get("content-type", "").lower()
            if "event-stream" in content_type:
                done = False
                try:
                    async for events in _sse_events(response, idle_seconds * _KEEP_ALIVE_FACTOR):
                        for event in events:
                            yield event, False
                        if event == "[DONE]":  # reading on to the end lets the connection be reused
                            done, response.idle_seconds = True, _AFTER_DONE_SECONDS
                except TimeoutError:
                    if not done:
                        raise
            elif "ndjson" in content_type:
                async for lines in response.lines():
                    for line in filter(bytes.strip, lines):
                        yield line.decode(errors="replace"), False
            else:
                yield await response.read(), True

    def _url(self, route: str) -> bytes:
        """Build a route's URL. A leading `^` starts from the server's root, above `/v1`."""
        path = self._base.path.rstrip("/")
        if route.startswith("^"):
            path = path.removesuffix("/v1").removesuffix("/api")
        route, _, query = route.removeprefix("^").partition("?")
        path = quote(path + route, safe="/%:@!$&'()*+,;=")
        query = "&".join(filter(None, [self._base.query.replace(" ", "%20"), query]))
        return self._base._replace(path=path, query=query, fragment="").geturl().encode()

    @contextlib.asynccontextmanager
    async def _response(self, route: str, body: Any, seconds: float) -> AsyncIterator[HttpTransfer]:
        options = self._options | {pycurl.URL: self._url(route), pycurl.HTTPHEADER: self._headers}
        if body is not None:
            options[pycurl.POSTFIELDS] = msgspec.json.encode(body)
            options[pycurl.HTTPHEADER] = [*self._headers, "Content-Type: application/json"]
        try:
            with start_transfer(self._multi, options, seconds) as response:
                await response.wait_for_body()
                if 300 <= response.status < 400:
                    location = redact_url(response.headers.get("location", "another address"))
                    raise ModelError("rejected", f"it redirects to {location}. Use that address")
                if response.status >= 400:
                    detail = _json_or_text(await response.read(_MAX_ERROR_BYTES))
                    raise provider_error(response.status, detail, response.headers)
                yield response
        except TimeoutError as error:
            raise ModelError("timeout", f"it sent nothing for {seconds:g} s", retry=True) from error
        except pycurl.error as error:
            code, detail = error.args[0], redact_url(str(error.args[-1]))
            if code == pycurl.E_COULDNT_CONNECT and response.errno:
                detail = os.strerror(response.errno)
            if code in _TRANSIENT_CONNECT_ERRORS or code in _PERMANENT_CONNECT_ERRORS:
                raise ModelError(
                    "connection", detail, retry=code in _TRANSIENT_CONNECT_ERRORS
                ) from error
            raise ModelError("cut_off", f"the connection broke ({detail})", retry=True) from error


async def _sse_events(response: HttpTransfer, timeout: float) -> AsyncIterator[list[str]]:
    """Yield the data of server-sent events, in batches.

    Keep-alives let a request wait in a provider's queue, but only for `timeout` seconds.
    """
    data: list[bytes] = []
    ping, first, last_event_at = False, True, time.monotonic()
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
            last_event_at = time.monotonic()
        elif time.monotonic() - last_event_at > timeout:
            raise ModelError("timeout", "it sent nothing but keep-alives", retry=True)


def _curl_options(address: str, socket: str | None) -> dict[int, Any]:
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


def _headers(endpoint: ProviderEndpoint) -> list[str]:
    headers, key = [f"User-Agent: soba/{__version__}", "Expect:"], endpoint.key
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError("its key holds a character that a header cannot")
    if endpoint.provider.adapter == "anthropic":
        headers.append("anthropic-version: 2023-06-01")
        if key:
            headers.append(f"x-api-key: {key}")
    elif key:
        headers.append(f"Authorization: Bearer {key}")
    return headers


def _json_or_text(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
