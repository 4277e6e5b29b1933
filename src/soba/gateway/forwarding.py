"""Passing a request on to a provider that speaks the app's own format."""

import contextlib
from typing import Any

import msgspec
from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.gateway.model_call import Documents, ModelCall
from soba.models.errors import ProviderError, provider_error
from soba.models.reply_limits import ReplyLimit, limited_replies
from soba.models.request_settings import RequestSettings
from soba.models.wires import load_wire
from soba.models.wires.stream_parser import ModelStreamParser
from soba.models.wires.surrogates import SurrogateJoiner

_decode = msgspec.json.Decoder(dict[str, Any]).decode


async def forward(
    call: ModelCall,
    settings: RequestSettings,
    body: dict[str, Any],
    max_output: int | None,
    headers: dict[str, str] | None = None,
) -> Documents:
    """Post `body` on the wire of `settings`, and yield the provider's own documents.

    The caller allows into `body` and `headers` only what cannot cost more than the request was
    matched for, or reach what the key's owner has stored with the provider. A provider may ignore
    `stream`.
    """
    wire, used = load_wire(settings.wire), call.used
    settings = replace(settings, max_output=max_output or settings.max_output)
    used.reader = reader = wire.Reader(settings, lambda event: None)
    surrogates = SurrogateJoiner()
    used.awaiting_whole_reply = not body.get("stream")
    with limited_replies():
        reply_limit = ReplyLimit(reader)
    async with contextlib.aclosing(call.client.documents(wire.ROUTE, body, headers)) as documents:
        async for data, is_whole in documents:
            used.awaiting_whole_reply = False
            if data != "[DONE]":
                reply_limit.before_reading(data)
                yield _parse_document(reader, surrogates, data, is_whole), is_whole
    reply_limit.after_reading()
    if not reader.finished:
        raise ModelError("cut_off", "The model's answer stopped before the end.")


def _parse_document(
    reader: ModelStreamParser, surrogates: SurrogateJoiner, data: bytes | str, is_whole: bool
) -> dict[str, Any]:
    try:
        data = surrogates.repair(data)
        document = _decode(data)
        if document.get("error"):
            raise provider_error(200, document)
        try:
            (reader.read_whole if is_whole else reader.read_chunk)(data)
        except ModelError as error:
            if isinstance(error, ProviderError) or error.retry:
                raise
            reader.finished = True  # an ending such as a content filter, which the app sees itself
    except (ValueError, RecursionError) as error:
        raise ModelError("bad_response", "The model's answer cannot be read.") from error
    return document
