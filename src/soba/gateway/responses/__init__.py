"""OpenAI's Responses format."""

from soba.gateway.error_chunks import error_body
from soba.gateway.responses.answering import answer
from soba.gateway.responses.checking import check_request
from soba.gateway.responses.stream_encoder import StreamEncoder

__all__ = ["StreamEncoder", "answer", "check_request", "error_body"]
