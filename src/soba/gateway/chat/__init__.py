"""OpenAI's Chat Completions format."""

from soba.gateway.api_format import ApiFormat
from soba.gateway.chat.answering import answer
from soba.gateway.chat.checking import check_request
from soba.gateway.chat.stream_encoder import StreamEncoder

FORMAT = ApiFormat(
    check_request=check_request,
    answer=answer,
    stream_encoder=StreamEncoder,
    # Its clients retry a busy machine's 429, which can take minutes to come, and never an event.
    opens_slow_streams=False,
)
