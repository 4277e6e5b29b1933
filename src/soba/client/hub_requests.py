"""Asking a hub a question that is safe to ask twice, and decoding its answer."""

from typing import TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from soba.client.backoff import Backoff, HubError
from soba.config.validation import convert_or_raise
from soba.core.errors import ConfigError
from soba.core.hub_protocol import Name
from soba.core.text import replace_surrogates

T = TypeVar("T")

_RETRY_SECONDS = 10


def path_segment(value: str, what: str) -> str:
    """Escape an id for a path, in which even `..` would be resolved. Raises ConfigError."""
    if not isinstance(value, str):
        raise ConfigError(f"`{what}` must be a string, not {type(value).__name__}.")
    convert_or_raise(value, Name, f"`{what}`")
    return quote(replace_surrogates(value), safe="").replace(".", "%2E")


async def fetch(
    http: httpx2.AsyncClient,
    kind: type[T],
    route: str,
    *,
    query: dict[str, object] | None = None,
    body: object = None,
    timeout: float = _RETRY_SECONDS,
) -> T:
    """GET `route`, or POST `body` to it, retrying for `timeout` seconds. Raises SobaError.

    A parameter in `query` that is None is left out.
    """
    backoff = Backoff(http, timeout)
    method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
    params = {name: str(value) for name, value in (query or {}).items() if value is not None}
    while True:
        try:
            response = await http.request(method, route, params=params, content=content)
        except httpx2.HTTPError as error:
            await backoff.after_connection_error(error)
            continue
        if response.is_success:
            return decode_answer(response.content, kind)
        await backoff.after_error_response(response)


def decode_answer(content: bytes, kind: type[T]) -> T:
    """Decode a hub's JSON as `kind`, or raise HubError."""
    try:
        return msgspec.json.decode(content, type=kind)
    except ValueError as error:
        raise HubError("hub", f"The hub's answer cannot be read: {error}.") from None
