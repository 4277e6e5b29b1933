"""The interface that each inbound format implements, and the way to load one."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from soba.core.hub_protocol import ApiFormatName
from soba.gateway import error_chunks
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import Documents, ModelCall


class StreamEncoder(Protocol):
    """Writes one answer's documents as server-sent events, on the hub."""

    def encode(self, document: bytes) -> bytes:
        """Frame a document. It is one line of JSON, which may be from a machine, so any JSON."""

    def encode_error(self, message: str, code: str, status: int) -> bytes:
        """End the stream with an error, in the form that makes this format's clients raise it."""

    def encode_end(self) -> bytes:
        """Return whatever follows the last document of a complete answer."""


class ApiFormat(Struct, frozen=True, kw_only=True):
    """What a format's package provides, as `FORMAT`."""

    check_request: Callable[[dict[str, Any]], InboundRequest]
    """Describes a request, or raises InvalidRequest.

    The hub calls it before it chooses a runtime. A worker, which trusts no hub, calls it again.
    """
    answer: Callable[[ModelCall, InboundRequest], Documents]
    """Has the model answer, and yields the answer in this format. Raises ModelError.

    Nothing is yielded before the provider has begun its reply, because the hub can fall back to
    another runtime only until the first document.
    """
    with_headers: Callable[[dict[str, Any], Mapping[str, str]], dict[str, Any]] | None = None
    """Applies a request's headers to its body, which is all that a worker is sent."""
    error_body: Callable[[str, str, int], dict[str, Any]] = error_chunks.error_body
    """Builds the body of an error response from its message, code and status."""
    stream_encoder: Callable[[InboundRequest], StreamEncoder] | None = None
    """None for a format that has no streams."""
    keep_alive: bytes = b": keep-alive\n\n"
    """What a stream has between events, which the format's clients skip."""
    opens_slow_streams: bool = True
    """Whether a stream that is slow to begin gets its 200 early, so that any error is an event."""
    overflow_stream: Callable[[InboundRequest, str, str, int], bytes] | None = None
    """Builds a whole stream that fails, for clients that recognise an overflow only in one."""


@functools.cache
def load_format(name: ApiFormatName) -> ApiFormat:
    """Import the package that implements a format, and return its `FORMAT`."""
    found: ApiFormat = importlib.import_module(f"soba.gateway.{name}").FORMAT
    return found
