"""OpenAI's Chat Completions format."""

from soba.gateway.chat.answering import answer
from soba.gateway.chat.checking import check_request
from soba.gateway.chat.stream_encoder import StreamEncoder
from soba.gateway.error_chunks import error_body

__all__ = ["StreamEncoder", "answer", "check_request", "error_body"]
