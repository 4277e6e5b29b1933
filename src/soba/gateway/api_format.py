"""The interface that each inbound format implements, and the way to load one."""

import functools
import importlib
from typing import Any, Protocol, cast

from soba.core.hub_protocol import ApiFormatName
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.model_call import Documents, ModelCall


class StreamEncoder(Protocol):
    """Writes one answer's documents as server-sent events, on the hub."""

    def __init__(self, request: InboundRequest) -> None: ...

    def encode(self, document: bytes) -> bytes:
        """Frame a document. It is one line of JSON, which may be from a machine, so any JSON."""

    def encode_error(self, message: str, code: str, status: int) -> bytes:
        """End the stream with an error, in the form that makes this format's clients raise it."""

    def encode_end(self) -> bytes:
        """Return whatever follows the last document of a complete answer."""


class ApiFormat(Protocol):
    """What each format's package provides."""

    StreamEncoder: type[StreamEncoder]

    def check_request(self, body: dict[str, Any]) -> InboundRequest:
        """Describe a request, or raise InvalidRequest.

        The hub calls it before it chooses a runtime. A worker, which trusts no hub, calls it again.
        """

    def answer(self, call: ModelCall, request: InboundRequest) -> Documents:
        """Have the model answer, and yield the answer in this format. Raises ModelError.

        Nothing is yielded before the provider has begun its reply, because the hub can fall back
        to another runtime only until the first document.
        """

    def error_body(self, message: str, code: str, status: int) -> dict[str, Any]:
        """Build the body of an error response."""


@functools.cache
def load_format(name: ApiFormatName) -> ApiFormat:
    """Import and return the package that implements a format."""
    return cast(ApiFormat, importlib.import_module(f"soba.gateway.{name}"))
