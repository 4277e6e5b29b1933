"""Anthropic's Messages format."""

from soba.gateway.messages.answering import answer
from soba.gateway.messages.checking import check_request
from soba.gateway.messages.errors import error_body
from soba.gateway.messages.stream_encoder import StreamEncoder

__all__ = ["StreamEncoder", "answer", "check_request", "error_body"]
