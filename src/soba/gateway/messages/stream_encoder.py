"""Framing a Messages stream as server-sent events."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from soba.gateway.inbound_request import InboundRequest
from soba.gateway.messages.errors import error_body


class _Event(Struct):
    type: Annotated[str, Meta(pattern=r"\A[\w.]{1,64}\Z")]


_decode_event = msgspec.json.Decoder(_Event).decode


class StreamEncoder:
    """Writes each document as an event that is named after its `type`."""

    def __init__(self, request: InboundRequest) -> None:
        pass

    def encode(self, document: bytes) -> bytes:
        """Frame one event. A document whose type cannot be an event's name is an error."""
        try:
            name = _decode_event(document).type
        except (ValueError, RecursionError):
            return self.encode_error("The model's answer cannot be read.", "bad_response", 502)
        return b"event: %s\ndata: %s\n\n" % (name.encode(), document)

    def encode_error(self, message: str, code: str, status: int) -> bytes:
        """Frame an `error` event, which has the same body as an error response."""
        return self.encode(msgspec.json.encode(error_body(message, code, status)))

    def encode_end(self) -> bytes:
        """Return nothing, as `message_stop` ends the stream."""
        return b""
