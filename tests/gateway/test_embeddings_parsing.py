"""What an app may send to /v1/embeddings, and what a machine may answer."""

import asyncio
import base64
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.core.hub_protocol import CompletionChunk
from soba.gateway.embeddings import check_request
from soba.gateway.error_chunks import error_chunk
from soba.gateway.inbound_request import InvalidRequest
from soba.hub.embeddings_response import EmbeddingsCollector

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)
FIELDS = st.sampled_from(["model", "input", "encoding_format", "dimensions", "user", "other"])
ONE, TWO = (base64.b64encode(bytes(size)).decode() for size in (4, 8))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "auto"}, "must name an embedding model"),
        ({"model": None}, "must name an embedding model"),
        ({"input": []}, "from 1 to 2,048 items"),
        ({"input": ["a"] * 2049}, "from 1 to 2,048 items"),
        ({"input": ["a", "é" * 600_000]}, r"`input\[1\]` is over 1 MiB"),
        ({"input": ["a", [1]]}, "must be a string, a list of strings"),
        ({"input": [1, "a"]}, "must be a string, a list of strings"),
        ({"input": [[]]}, "must be a string, a list of strings"),
        ({"input": [True]}, "must be a string, a list of strings"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": 8193}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"input_type": "query"}, "`input_type` is not served"),
    ],
)
def test_a_refusal_names_its_cause(fields, words):
    with pytest.raises(InvalidRequest, match=words):
        check_request({"model": "lab/mini", "input": "a"} | fields)


@pytest.mark.parametrize(
    ("inputs", "tokens"), [("数字", 8), (["ab", ""], 6), ([7] * 3000, 3002), ([[1], [2, 3]], 7)]
)
def test_the_reservation_covers_any_tokenizer(inputs, tokens):
    assert check_request({"model": "mini", "input": inputs}).input_tokens == tokens


@given(st.dictionaries(FIELDS, JSON, max_size=2))
def test_any_json_is_accepted_or_refused(fields):
    try:
        request = check_request({"model": "lab/mini", "input": "a"} | fields)
    except InvalidRequest as error:
        assert "`" in str(error)
    else:
        assert request.input_tokens >= 2


def collect(*batches, end=None):
    """Return the status and the collector, after a machine sends these for two inputs."""

    async def chunks():
        for batch in batches:
            yield CompletionChunk("id", [msgspec.Raw(json.dumps(batch))])
        yield end or CompletionChunk("id", last=True)

    async def status():
        (outcome,) = [chunk async for chunk in collector.collect(chunks())]
        return outcome.status

    collector = EmbeddingsCollector(check_request({"model": "mini", "input": ["a", "b"]}))
    return asyncio.run(status()), collector


def batch(*vectors):
    return {"model": "lab/mini", "vectors": vectors}


def test_a_machine_must_send_one_whole_vector_for_each_input():
    assert collect(batch(ONE), batch(ONE))[0] == 200
    for wrong in (
        [],
        [batch(ONE)],
        [batch(), batch(ONE, ONE)],
        [batch(ONE, ONE), batch(ONE)],
        [batch(ONE), batch(TWO)],
        [batch("AAAA", "AAAA")],
        [batch("", "")],
    ):
        assert collect(*wrong)[0] == 502
    assert collect(batch(ONE), end=error_chunk("id", "Slow down.", "rate_limit", 429))[0] == 429


@given(st.dictionaries(st.sampled_from(["model", "vectors", "tokens"]), JSON, max_size=1))
def test_any_json_from_a_machine_gives_an_answer_or_a_502(fields):
    status, collector = collect(batch(ONE, ONE) | fields)
    assert status == 502 or len(json.loads(collector.response({}).body)["data"]) == 2
