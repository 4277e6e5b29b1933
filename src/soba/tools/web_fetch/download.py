"""Downloading a URL within limits on size, time and redirects."""

import asyncio
import re
import ssl
import time
from contextlib import aclosing, suppress
from typing import Literal

import httpx2
from msgspec import Struct

from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.secrets import Secrets
from soba.tools.files.content import is_binary
from soba.tools.files.encoding import is_utf16_with_bom
from soba.tools.network.connector import HostConnector
from soba.tools.web_fetch.transport import REQUEST_ERRORS, send_get
from soba.tools.web_fetch.urls import WebUrl, parse_url

Format = Literal["html", "pdf", "text"]

MAX_TEXT_BYTES = 10 << 20
MAX_PDF_BYTES = 32 << 20
MAX_SECONDS = 60
"""For all requests together, without the time to connect or for the user to answer."""
MAX_REDIRECTS = 10

_HEAD_BYTES = 8192
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_BINARY_TYPES = re.compile(r"(image|audio|video|font)/(?!.*\+xml$)")
_ENCODINGS = ("", "identity", "gzip", "deflate")
_USE_BASH = "To save it, use bash (curl)."


class Download(Struct, frozen=True):
    """The last response to a request and its redirects."""

    url: WebUrl
    status: int
    headers: httpx2.Headers
    format: Format = "text"
    body: bytes = b""
    """Decompressed. With an error status, it is empty if it could not be read."""


async def download(url: WebUrl, connector: HostConnector, secrets: Secrets) -> Download:
    """Request `url`, and follow its redirects, each under the host rules. Raises ToolError."""
    first, seconds_left, origin = url, float(MAX_SECONDS), ""
    try:
        for _ in range(MAX_REDIRECTS + 1):
            connection = await connector.connect(url.destination, url.scheme)
            started = time.monotonic()
            try:
                async with asyncio.timeout(seconds_left):
                    response = await send_get(url, connection)
                    if not response.has_redirect_location:
                        return await _read_response(url, response)
            except REQUEST_ERRORS as error:
                raise ToolError(f"Cannot get {url.shown}: {_explain(error)}.") from None
            finally:
                connection.writer.transport.abort()
            seconds_left -= time.monotonic() - started
            origin = f"{first.shown} redirects. "
            url = parse_url(response.headers["location"], secrets, url)
            origin = f"{first.shown} redirects to {url.shown}. "
    except ToolError as error:
        raise ToolError(f"{origin}{error}") from None
    raise ToolError(f"{first.shown} redirects more than {MAX_REDIRECTS} times.")


async def _read_response(url: WebUrl, response: httpx2.Response) -> Download:
    known = (url, response.status_code, response.headers)
    if response.is_success:
        return Download(*known, *await _read_body(url, response))
    with suppress(ToolError, *REQUEST_ERRORS):  # the status matters more than a fault in the body
        return Download(*known, *await _read_body(url, response))
    return Download(*known)


async def _read_body(url: WebUrl, response: httpx2.Response) -> tuple[Format, bytes]:
    """Read a body, and stop as soon as it is known to be binary or too large."""
    headers = response.headers
    media_type = one_line(headers.get("content-type", "").partition(";")[0].lower(), 100)
    binary = ToolError(
        f"{url.shown} is a binary file ({media_type or 'of no stated type'}), and web_fetch takes "
        f"only HTML, text and PDF. {_USE_BASH}"
    )
    if _BINARY_TYPES.match(media_type):
        raise binary
    # Encodings that are stacked can take hours to undo, with no output to count against a limit.
    if (encoding := headers.get("content-encoding", "").lower()) not in _ENCODINGS:
        raise ToolError(f"{url.shown} has an unsupported encoding: {one_line(encoding, 100)}.")

    stated = int(headers.get("content-length", 0))
    _check_size(url, media_type, stated, MAX_PDF_BYTES)
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        while len(body) < _HEAD_BYTES and (chunk := await anext(chunks, None)) is not None:
            body += chunk
        if not (found := _format_of(media_type, bytes(body[:_HEAD_BYTES]))):
            raise binary
        limit = MAX_PDF_BYTES if found == "pdf" else MAX_TEXT_BYTES
        _check_size(url, media_type, max(stated, len(body)), limit)
        async for chunk in chunks:
            body += chunk
            _check_size(url, media_type, len(body), limit)
    return found, bytes(body)


def _format_of(media_type: str, head: bytes) -> Format | None:
    """The format of a body that starts with `head`, or None if it is binary.

    Servers call much of what is text, or PDF, `application/octet-stream`, so the bytes decide.
    """
    if head.startswith(b"%PDF-") or (media_type == "application/pdf" and b"%PDF-" in head[:1024]):
        return "pdf"
    if media_type in _HTML_TYPES or (
        not media_type and re.match(rb"(?i)\s*<(!doctype )?html", head)
    ):
        return "html"
    return None if is_binary(head) and not is_utf16_with_bom(head) else "text"


def _check_size(url: WebUrl, media_type: str, size: int, limit: int) -> None:
    if size > limit:
        raise ToolError(
            f"{url.shown} is too large ({media_type or 'of no stated type'}, at least {size} "
            f"bytes). web_fetch takes {MAX_TEXT_BYTES >> 20} MiB of HTML or text, and "
            f"{MAX_PDF_BYTES >> 20} MiB of PDF. {_USE_BASH}"
        )


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"it took over {MAX_SECONDS} s"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message.removesuffix('.')}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}). If the server has no TLS, use http://"
    if isinstance(error, OSError):
        return f"the connection failed ({error.strerror or type(error).__name__})"
    return f"its response is broken ({one_line(str(error), 200).removesuffix('.')})"
