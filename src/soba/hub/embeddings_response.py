"""Collects the vectors of an embeddings request, and turns them into one HTTP response."""

import contextlib
from collections.abc import AsyncGenerator

import msgspec
from starlette.responses import Response, StreamingResponse

from soba.core.hub_protocol import CompletionChunk
from soba.gateway.embeddings.checking import MAX_DIMENSIONS, EmbeddingsRequest
from soba.gateway.embeddings.rendering import render_response
from soba.gateway.embeddings.vectors import FLOAT_BYTES, VectorBatch
from soba.gateway.error_chunks import error_chunk
from soba.gateway.inbound_request import InboundRequest, parse_body

_MAX_MODEL_CHARS = 1000
_Chunks = AsyncGenerator[CompletionChunk, None]
_decode = msgspec.json.Decoder(VectorBatch).decode


class EmbeddingsCollector:
    """The vectors from one attempt. The app gets all of them or an error, never a part."""

    def __init__(self, request: InboundRequest) -> None:
        fields = parse_body(request.body, EmbeddingsRequest)
        self._as_base64 = fields.encoding_format == "base64"
        self._missing = len(fields.inputs)
        self._vector_bytes = (fields.dimensions or 0) * FLOAT_BYTES
        self._batches: list[VectorBatch] = []

    async def collect(self, chunks: _Chunks) -> _Chunks:
        """Read `chunks`, and yield only one: an error, or a 200 once `response` is ready."""
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if outcome := self._read(chunk):
                    break
        assert outcome  # an attempt's last chunk always ends it
        yield outcome

    def response(self, headers: dict[str, str]) -> Response:
        """Build the response. A large one is encoded as it is sent, off the event loop."""
        body = render_response(self._batches, self._as_base64)
        if len(self._batches) == 1:
            return Response(b"".join(body), 200, headers, "application/json")
        return StreamingResponse(body, 200, headers, "application/json")

    def _read(self, chunk: CompletionChunk) -> CompletionChunk | None:
        if chunk.status and chunk.status >= 400:
            return chunk
        try:
            for data in chunk.data:
                self._add(_decode(data))
            if chunk.ends and self._missing:
                raise ValueError("some vectors are missing")
        except (ValueError, RecursionError) as error:
            message = f"The model's answer cannot be read: {error}."
            return error_chunk(chunk.id, message, "bad_response", 502)
        return CompletionChunk(chunk.id, status=200) if chunk.ends else None

    def _add(self, batch: VectorBatch) -> None:
        """Keep a batch. It may be from a machine, so these checks also bound the hub's memory."""
        if not 0 < len(batch.vectors) <= self._missing:
            raise ValueError("it does not have one vector for each input")
        if len(batch.model) > _MAX_MODEL_CHARS:
            raise ValueError("its model's name is too long")
        size = self._vector_bytes = self._vector_bytes or len(batch.vectors[0])
        if size % FLOAT_BYTES or not 0 < size <= MAX_DIMENSIONS * FLOAT_BYTES:
            raise ValueError("a vector is malformed")
        if any(len(vector) != size for vector in batch.vectors):
            raise ValueError("its vectors differ in length")
        self._missing -= len(batch.vectors)
        self._batches.append(batch)
