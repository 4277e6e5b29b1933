"""Anthropic's Messages format."""

from soba.gateway.api_format import ApiFormat
from soba.gateway.messages.answering import answer
from soba.gateway.messages.checking import check_request, with_headers
from soba.gateway.messages.errors import error_body
from soba.gateway.messages.stream_encoder import StreamEncoder

FORMAT = ApiFormat(
    check_request=check_request,
    answer=answer,
    with_headers=with_headers,
    error_body=error_body,
    stream_encoder=StreamEncoder,
    keep_alive=b'event: ping\ndata: {"type":"ping"}\n\n',
)
