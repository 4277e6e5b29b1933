"""The URLs that `web_fetch` takes, from the model or from a redirect."""

from typing import Literal
from urllib.parse import unquote

import httpx2
from msgspec import Struct

from soba.config.host_entries import Destination, parse_destination
from soba.core.errors import ToolError
from soba.core.formatting import one_line
from soba.core.secrets import Secrets

_MAX_URL_CHARACTERS = 8192
_MAX_SHOWN_CHARACTERS = 200
_DEFAULT_PORTS = {"http": 80, "https": 443}


class WebUrl(Struct, frozen=True):
    """A URL to request. Its host has the one spelling that is checked, asked about and sent."""

    scheme: Literal["http", "https"]
    destination: Destination
    target: str
    """The path and the query, percent-encoded."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.target}"

    @property
    def authority(self) -> str:
        """The host, with its port unless that is the default."""
        return str(self.destination).removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @property
    def shown(self) -> str:
        """The URL for a message, cut if it is long."""
        return one_line(str(self), _MAX_SHOWN_CHARACTERS)


def parse_url(text: str, secrets: Secrets, base: WebUrl | None = None) -> WebUrl:
    """Parse a URL, relative to `base` if given, and drop its fragment. Raises ToolError."""
    if len(text) > _MAX_URL_CHARACTERS:
        raise ToolError(f"The URL has over {_MAX_URL_CHARACTERS} characters.")
    if secrets.found_in(text) or secrets.found_in(unquote(text)):
        raise ToolError("The URL contains one of the user's API keys, so it was not requested.")
    try:
        url = httpx2.URL(str(base)).join(text.strip()) if base else httpx2.URL(text.strip())
        if url.scheme not in _DEFAULT_PORTS:
            hint = " For a file, use read." if url.scheme in ("", "file") and not base else ""
            raise ToolError(f"The URL must start with http:// or https://.{hint}")
        if url.userinfo:
            raise ToolError("The URL has a user name or a password, and web_fetch sends neither.")
        if not url.raw_host:
            raise ValueError("it has no host")
        destination = parse_destination(url.netloc.decode(), _DEFAULT_PORTS[url.scheme])
    except (httpx2.InvalidURL, ValueError) as error:
        reason = one_line(str(error), _MAX_SHOWN_CHARACTERS).removesuffix(".")
        raise ToolError(f"The URL is not valid: {reason}.") from None
    return WebUrl("https" if url.scheme == "https" else "http", destination, url.raw_path.decode())
