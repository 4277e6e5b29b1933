"""OpenAI's embeddings format.

An answer can be far larger than one message from a worker. So `answer` yields it as batches of
packed vectors, and the hub writes the app's response once it has them all.
"""

from soba.gateway.api_format import ApiFormat
from soba.gateway.embeddings.answering import answer
from soba.gateway.embeddings.checking import check_request

FORMAT = ApiFormat(check_request=check_request, answer=answer)
