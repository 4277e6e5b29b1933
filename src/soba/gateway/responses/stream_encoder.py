"""Framing a Responses stream as server-sent events."""

import re
from typing import Any

import msgspec

from soba.gateway.error_chunks import error_body
from soba.gateway.inbound_request import InboundRequest
from soba.gateway.responses.events import opening_events
from soba.gateway.responses.rendering import new_response

_EVENT_NAME = re.compile(r"[\w.]{1,100}", re.ASCII)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class StreamEncoder:
    """Names each event after its type, and numbers the events from 0."""

    def __init__(self, request: InboundRequest) -> None:
        self._count = 0
        self._response = msgspec.Raw(b"{}")
        """The response as it was created, which a failure has to repeat."""

    def encode(self, document: bytes) -> bytes:
        """Frame one event. What is no event is left out, as clients would fail on it."""
        try:
            fields = _decode_fields(document)
            name = msgspec.json.decode(fields["type"], type=str)
        except (ValueError, KeyError, RecursionError):
            return b""
        if not _EVENT_NAME.fullmatch(name):
            return b""
        if name == "response.created":
            self._response = fields.get("response", self._response)
        return self._frame(name, fields)

    def encode_error(self, message: str, code: str, status: int) -> bytes:
        """Frame a failure twice: OpenAI's SDKs raise on the first event, Codex on the second."""
        try:
            response = _decode_fields(self._response)
        except (ValueError, RecursionError):
            response = {}
        error = {"code": code, "message": message}
        nested = error_body(message, code, status)
        failed = {**response, "status": "failed", "error": error}
        first = self._frame("error", {**error, "param": None, **nested})
        return first + self._frame("response.failed", {"response": failed})

    def encode_end(self) -> bytes:
        """Return nothing, as the last event ends the stream."""
        return b""

    def _frame(self, name: str, fields: dict[str, Any]) -> bytes:
        event = {"type": name} | fields | {"sequence_number": self._count}
        self._count += 1
        return b"event: %s\ndata: %s\n\n" % (name.encode(), msgspec.json.encode(event))


def failed_stream(request: InboundRequest, message: str, code: str, status: int) -> bytes:
    """Return the whole stream of a response that fails as soon as it has begun."""
    encoder, events = (
        StreamEncoder(request),
        opening_events(new_response(request.body, request.model)),
    )
    opening = b"".join(encoder.encode(msgspec.json.encode(event)) for event in events)
    return opening + encoder.encode_error(message, code, status)
