"""Handing a provider's opaque state, such as signed reasoning, to an app to send back.

The hub stores nothing, so a translated reply carries that state in its format's own opaque field.
"""

import base64
from collections.abc import Iterable

import msgspec

from soba.core.json_values import (
    MAX_JSON_VALUES,
    arguments_have_too_many_values,
    has_too_many_values,
)
from soba.core.messages import OpaqueProviderState
from soba.gateway.inbound_request import InvalidRequest

_PREFIX = "soba1:"


def encode_state(state: OpaqueProviderState | None) -> str:
    """Return the text for a reply's opaque field. It is never empty."""
    return _PREFIX + (base64.b64encode(msgspec.json.encode(state)).decode() if state else "")


def is_encoded_state(text: object) -> bool:
    """Whether an opaque field is from `encode_state`, so that a provider would reject it."""
    return isinstance(text, str) and text.startswith(_PREFIX)


def decode_state(text: object) -> OpaqueProviderState | None:
    """Return the state in an opaque field, or None. An app may have written it itself."""
    if not (data := _json_in(text)) or has_too_many_values(data):
        return None
    try:
        return msgspec.json.decode(data, type=OpaqueProviderState)
    except (ValueError, RecursionError):
        return None


def check_state_sizes(texts: Iterable[object]) -> None:
    """Raise InvalidRequest if a request's opaque fields together hold too much to decode."""
    if arguments_have_too_many_values(list(filter(None, map(_json_in, texts)))):
        raise InvalidRequest(f"The returned reasoning holds over {MAX_JSON_VALUES:,} JSON values.")


def _json_in(text: object) -> str:
    if not (isinstance(text, str) and is_encoded_state(text)):
        return ""
    try:
        return base64.b64decode(text.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
