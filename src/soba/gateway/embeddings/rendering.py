"""Writing batches of vectors as the body of OpenAI's embeddings response."""

from collections.abc import Iterator, Sequence

import msgspec

from soba.gateway.embeddings.vectors import VectorBatch, unpack_vector


def render_response(batches: Sequence[VectorBatch], as_base64: bool) -> Iterator[bytes]:
    """Yield the body a batch at a time, as floats in JSON take five times their packed size.

    It has `usage` only if the provider reported all of it.
    """
    encode, start = msgspec.json.encode, 0
    yield b'{"object":"list","model":%b,"data":[' % encode(batches[0].model)
    for batch in batches:
        items = [
            {
                "object": "embedding",
                "index": index,
                "embedding": vector if as_base64 else unpack_vector(vector),
            }
            for index, vector in enumerate(batch.vectors, start)
        ]
        yield (b"," if start else b"") + encode(items)[1:-1]
        start += len(items)
    if any(batch.tokens is None for batch in batches):
        yield b"]}"
    else:
        tokens = sum(batch.tokens or 0 for batch in batches)
        yield b'],"usage":%b}' % encode({"prompt_tokens": tokens, "total_tokens": tokens})
