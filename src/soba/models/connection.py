"""HTTP to one endpoint, with every way that it can fail turned into a ModelError."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import msgspec
import pycurl

from soba.config.endpoint import ProviderEndpoint, redact_url
from soba.config.providers import VENDORS
from soba.core.errors import ConfigError, ModelError
from soba.models.authentication import Authenticator, HttpRequest
from soba.models.errors import provider_error
from soba.models.http_transfer import HttpTransfer, start_transfer
from soba.models.request_headers import extend_headers, fixed_headers, merge_headers
from soba.models.server_sent_events import sse_events
from soba.system.http import curl_proxy

if TYPE_CHECKING:
    from soba.models.clouds.authenticator import CloudAuthenticator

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
        self._address = redact_url(address)
        self._cloud: CloudAuthenticator | None = None
        self.is_vendor_url = any(address == vendor.base_url for vendor in VENDORS.values())
        try:
            self._base = urlsplit(address)
            if self._base.scheme not in ("http", "https") or not self._base.hostname:
                raise ValueError("it is not an http:// or https:// URL")
            if self._base.port == 0 or not address.isprintable() or " " in self._base.netloc:
                raise ValueError("its host or port is not valid")
            # Each cloud has its own header for a key, which its authenticator adds.
            keyless = msgspec.structs.replace(endpoint, key=None)
            self._headers = fixed_headers(keyless if endpoint.provider.cloud else endpoint)
        except ValueError as error:
            cause = redact_url(str(error)).rstrip(".")
            raise ConfigError(f"Cannot set up a connection to {self.address}: {cause}.") from error
        self._options = _curl_options(address, socket)
        if endpoint.provider.cloud:
            from soba.models.clouds import cloud_authenticator

            self._cloud = cloud_authenticator(endpoint)
        self._authenticator = self._cloud or _key_command_authenticator(endpoint)
        self._multi = pycurl.AsyncCurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, _MAX_POOLED_CONNECTIONS)

    @property
    def address(self) -> str:
        """The endpoint's URL without secrets, for messages."""
        return redact_url(self._cloud.address) if self._cloud else self._address

    async def sign_in(self) -> None:
        """Find a cloud's credentials, region and project now. Raises ConfigError if one is missing.

        A failure that may be temporary is left to the first request, which has retries.
        """
        if self._cloud:
            with contextlib.suppress(ModelError):
                await self._cloud.sign_in()

    async def aclose(self) -> None:
        """Close all the pooled connections."""
        await self._multi.aclose()

    async def fetch(self, route: str, body: Any = None, *, seconds: float) -> Any:
        """GET `route`, or POST `body` to it, and return the JSON answer (or else its text)."""
        async with self._response(route, body, seconds) as response:
            return _json_or_text(await response.read())

    async def documents(
        self, route: str, body: Any, *, idle_seconds: float, headers: dict[str, str] | None = None
    ) -> AsyncGenerator[tuple[bytes | str, bool], None]:
        """POST `body`, and yield each JSON document with whether it is the whole answer.

        The content type decides how the answer is split, as some servers ignore `stream`.
        Each of `headers` is a list with commas, which adds to the endpoint's own of that name.
        """
        async with self._response(route, body, idle_seconds, headers) as response:
            content_type = response.headers.get("content-type", "").lower()
            if "event-stream" in content_type:
                done = False
                try:
                    async for events in sse_events(response, idle_seconds * _KEEP_ALIVE_FACTOR):
                        for event in events:
                            yield event, False
                        if event == "[DONE]":  # reading on to the end lets the connection be reused
                            done, response.idle_seconds = True, _AFTER_DONE_SECONDS
                except TimeoutError:
                    if not done:
                        raise
            elif "vnd.amazon.eventstream" in content_type:
                from soba.models.clouds.event_stream import bedrock_events

                async for document in bedrock_events(response.blocks()):
                    yield document, False
            elif "ndjson" in content_type:
                async for lines in response.lines():
                    for line in filter(bytes.strip, lines):
                        yield line.decode(errors="replace"), False
            else:
                yield await response.read(), True

    def _url(self, route: str) -> str:
        """Build a route's URL. A leading `^` starts from the server's root, above `/v1`."""
        path = self._base.path.rstrip("/")
        if route.startswith("^"):
            path = path.removesuffix("/v1").removesuffix("/api")
        route, _, query = route.removeprefix("^").partition("?")
        path = quote(path + route, safe="/%:@!$&'()*+,;=")
        query = "&".join(filter(None, [self._base.query.replace(" ", "%20"), query]))
        return self._base._replace(path=path, query=query, fragment="").geturl()

    def _request_options(self, request: HttpRequest) -> dict[int, Any]:
        headers = ["Expect:", *(f"{name}: {value}" for name, value in request.headers.items())]
        options = self._options | {pycurl.URL: request.url.encode(), pycurl.HTTPHEADER: headers}
        if request.body is not None:
            options[pycurl.POSTFIELDS] = msgspec.json.encode(request.body)
        return options

    @contextlib.asynccontextmanager
    async def _response(
        self, route: str, body: Any, seconds: float, added: dict[str, str] | None = None
    ) -> AsyncIterator[HttpTransfer]:
        posted = {} if body is None else {"Content-Type": "application/json"}
        headers = extend_headers(self._headers, added) if added else self._headers
        request = HttpRequest(route, self._url(route), merge_headers(posted, headers), body)
        authenticator = self._authenticator
        try:
            for may_renew in (True, False):
                sent = await authenticator.prepare(request) if authenticator else request
                with start_transfer(self._multi, self._request_options(sent), seconds) as response:
                    await response.wait_for_body()
                    if (status := response.status) < 300:
                        yield response
                        return
                    if status < 400:
                        location = redact_url(response.headers.get("location", "another address"))
                        message = f"it redirects to {location}. Use that address"
                        raise ModelError("rejected", message)
                    detail = _json_or_text(await response.read(_MAX_ERROR_BYTES))
                is_refused = may_renew and status in (401, 403)
                if not (is_refused and authenticator and await authenticator.renew(status, detail)):
                    raise provider_error(status, detail, response.headers)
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


def _key_command_authenticator(endpoint: ProviderEndpoint) -> Authenticator | None:
    if endpoint.provider.api_key_command:
        from soba.models.key_command import key_command_authenticator

        return key_command_authenticator(endpoint)
    return None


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


def _json_or_text(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
