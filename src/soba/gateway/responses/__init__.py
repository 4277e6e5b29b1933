"""OpenAI's Responses format."""

from soba.gateway.api_format import ApiFormat
from soba.gateway.responses.answering import answer
from soba.gateway.responses.checking import check_request
from soba.gateway.responses.item_references import adapt_to_client
from soba.gateway.responses.stream_encoder import StreamEncoder, failed_stream

FORMAT = ApiFormat(
    check_request=check_request,
    answer=answer,
    with_headers=lambda body, headers: adapt_to_client(body, headers.get("user-agent", "")),
    stream_encoder=StreamEncoder,
    overflow_stream=failed_stream,  # for Codex
)
