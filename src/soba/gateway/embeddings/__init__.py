"""OpenAI's embeddings format.

An answer can be far larger than one message from a worker. So `answer` yields it as batches of
packed vectors, and the hub writes the app's response once it has them all.
"""

from soba.gateway.chat.stream_encoder import StreamEncoder
from soba.gateway.embeddings.answering import answer
from soba.gateway.embeddings.checking import check_request
from soba.gateway.error_chunks import error_body

__all__ = ["StreamEncoder", "answer", "check_request", "error_body"]
