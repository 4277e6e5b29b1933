"""One request to a provider's embeddings route: Ollama's own, or else OpenAI's."""

import contextlib
from typing import Any

import msgspec
from msgspec import Struct

from soba.core.errors import ModelError
from soba.gateway.embeddings.checking import MAX_DIMENSIONS, Input
from soba.gateway.embeddings.vectors import VectorBatch, pack_vector
from soba.gateway.model_call import ModelCall
from soba.models.errors import provider_error
from soba.models.listing import first_positive_int


class _Item(Struct):
    embedding: list[float]
    index: int | None = None


class _Answer(Struct):
    """The fields of both routes' answers."""

    data: list[_Item] | None = None
    usage: Any = None
    embeddings: list[list[float]] = []
    prompt_eval_count: Any = None
    error: Any = None


_decode = msgspec.json.Decoder(_Answer).decode


async def request_vectors(
    call: ModelCall, inputs: list[Input], dimensions: int | None
) -> VectorBatch:
    """Return one vector for each input, in their order. Raises ModelError."""
    # Every server answers with floats by default, and some know no `encoding_format`.
    route, body = "/embeddings", dict[str, Any](model=call.runtime.model, input=inputs)
    if dimensions:
        body["dimensions"] = dimensions
    if call.runtime.endpoint.provider.adapter == "ollama":
        route, body["truncate"] = "^/api/embed", False
    async with contextlib.aclosing(call.client.documents(route, body)) as documents:
        data, _ = await anext(documents, (b"", True))
    try:
        return _read_answer(_decode(data), call.model_name, len(inputs))
    except (ValueError, OverflowError, RecursionError) as error:
        raise ModelError("bad_response", f"The model's answer cannot be read: {error}.") from error


def _read_answer(answer: _Answer, model: str, count: int) -> VectorBatch:
    if answer.error:
        raise provider_error(200, {"error": answer.error})
    vectors = _in_order(answer.data) if answer.data else answer.embeddings
    if len(vectors) != count:
        raise ValueError(f"it has {len(vectors)} vectors for {count} inputs")
    if not all(0 < len(vector) <= MAX_DIMENSIONS for vector in vectors):
        raise ValueError(f"a vector must have from 1 to {MAX_DIMENSIONS:,} numbers")
    counts = {"usage": answer.usage, "count": answer.prompt_eval_count}
    # A server that does not count tokens reports 0.
    tokens = first_positive_int(counts, "usage.prompt_tokens", "usage.total_tokens", "count")
    if tokens and tokens >= 2**31:
        raise ValueError("its count of tokens is not plausible")
    return VectorBatch(model, list(map(pack_vector, vectors)), tokens)


def _in_order(items: list[_Item]) -> list[list[float]]:
    """Order vectors by `index`. One that has none is taken to be in its place."""
    by_index = {
        place if item.index is None else item.index: item.embedding
        for place, item in enumerate(items)
    }
    if by_index.keys() != set(range(len(items))):
        raise ValueError("its indexes are not those of the inputs")
    return [by_index[index] for index in range(len(items))]
