"""Framing a Chat Completions stream as server-sent events."""

import msgspec

from soba.gateway.error_chunks import error_body
from soba.gateway.inbound_request import InboundRequest


class StreamEncoder:
    """Writes each chunk as an event with no name, and `[DONE]` after a complete answer."""

    def __init__(self, request: InboundRequest) -> None:
        pass

    def encode(self, document: bytes) -> bytes:
        """Frame one chunk."""
        return b"data: %s\n\n" % document

    def encode_error(self, message: str, code: str, status: int) -> bytes:
        """Frame an error, which has the same body as an error response."""
        return self.encode(msgspec.json.encode(error_body(message, code, status)))

    def encode_end(self) -> bytes:
        """Frame the mark that ends the stream."""
        return self.encode(b"[DONE]")
