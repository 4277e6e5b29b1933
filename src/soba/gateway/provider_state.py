"""Handing a provider's opaque state, such as signed reasoning, to an app to send back.

The hub stores nothing, so a translated reply carries that state in its format's own opaque field.
"""

import base64

import msgspec

from soba.core.json_values import has_too_many_values
from soba.core.messages import OpaqueProviderState

_PREFIX = "soba1:"


def encode_state(state: OpaqueProviderState | None) -> str:
    """Return the text for a reply's opaque field. It is never empty."""
    return _PREFIX + (base64.b64encode(msgspec.json.encode(state)).decode() if state else "")


def is_encoded_state(text: object) -> bool:
    """Whether an opaque field is from `encode_state`, so that a provider would reject it."""
    return isinstance(text, str) and text.startswith(_PREFIX)


def decode_state(text: object) -> OpaqueProviderState | None:
    """Return the state in an opaque field, or None. An app may have written it itself."""
    if not (isinstance(text, str) and is_encoded_state(text)):
        return None
    try:
        data = base64.b64decode(text.removeprefix(_PREFIX))
        if has_too_many_values(data):
            return None
        return msgspec.json.decode(data, type=OpaqueProviderState)
    except (ValueError, RecursionError):
        return None
