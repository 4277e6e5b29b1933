"""The headers that every request to an endpoint carries."""

from collections.abc import Mapping

from soba.config.endpoint import ProviderEndpoint
from soba.config.provider_headers import expand_headers
from soba.core.secrets import register_secret
from soba.core.version import __version__


def fixed_headers(endpoint: ProviderEndpoint) -> dict[str, str]:
    """The headers that never change, by name.

    Raises ValueError for a key that cannot be sent, and ConfigError for a header's bad variable.
    """
    headers, key = {"User-Agent": f"soba/{__version__}"}, endpoint.key
    if key and not (key.isascii() and key.isprintable()):
        raise ValueError("its key holds a character that a header cannot")
    if endpoint.provider.adapter == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    if key:
        headers |= key_headers(endpoint, key)
    if key and endpoint.key_is_shared:  # a session that began on another provider lacks it
        register_secret(key)
    merged = merge_headers(headers, expand_headers(endpoint.provider))
    return {name: value for name, value in merged.items() if value}


def key_headers(endpoint: ProviderEndpoint, key: str) -> dict[str, str]:
    """The headers that carry `key`, without those that the user's own replace."""
    style = endpoint.key_style if endpoint.provider.adapter == "anthropic" else "bearer"
    headers = {}
    if style != "bearer":
        headers["x-api-key"] = key
    if style != "x-api-key":
        headers["Authorization"] = f"Bearer {key}"
    replaced = set(map(str.lower, endpoint.provider.headers))
    return {name: value for name, value in headers.items() if name.lower() not in replaced}


def merge_headers(earlier: Mapping[str, str], later: Mapping[str, str]) -> dict[str, str]:
    """Join two sets of headers. A later one replaces an earlier one of its name, in any case."""
    replaced = set(map(str.lower, later))
    return {
        **{name: text for name, text in earlier.items() if name.lower() not in replaced},
        **later,
    }


def extend_headers(headers: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """Add to headers whose values are lists with commas. The names in `added` are in lower case."""
    present = {name.lower(): text for name, text in headers.items()}
    joined = {
        name: f"{present[name]},{text}" if name in present else text for name, text in added.items()
    }
    return merge_headers(headers, joined)
