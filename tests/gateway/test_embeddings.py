"""POST /v1/embeddings, through a real hub and worker."""

import base64
import http.client
import json
import struct
import threading

import httpx2
import openai
import pytest

from support import embeddings, ollama_chat
from support.embeddings import vector
from support.endpoint import running_endpoint
from support.hub import Hub, Party, until
from support.script import Fail
from support.server import ModelServer

pytestmark = pytest.mark.slow

RUNTIMES = ["own-chat", "own-ollama", "hosted-chat", "hosted-ollama"]


def embed(endpoint, runtime, given, **fields):
    body = {"model": f"{runtime}/embedder", "input": given, **fields}
    return endpoint.post("/v1/embeddings", body)


def vectors(response):
    assert response.status_code == 200, response.text
    data = response.json()["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return [item["embedding"] for item in data]


def failure(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["message"]


def test_both_encodings_on_every_path(endpoint):
    client = openai.OpenAI(
        base_url=f"{endpoint.hub.url}/v1",
        api_key=endpoint.app.key,
        default_headers={"Soba-Accept": "local, hosted"},
        max_retries=0,
        http_client=httpx2.Client(trust_env=False),
    )
    texts = ["one two", "naïve 数字", "three"]
    for runtime in RUNTIMES:
        answer = client.embeddings.create(model=f"{runtime}/embedder", input=texts)
        assert [item.embedding for item in answer.data] == [vector(text) for text in texts]
        assert (answer.model, answer.usage.prompt_tokens) == (f"{runtime}/embedder", 5)
        assert embed(endpoint, runtime, "one two", dimensions=3).json() == {
            "object": "list",
            "model": f"{runtime}/embedder",
            "data": [{"object": "embedding", "index": 0, "embedding": vector("one two", 3)}],
            "usage": {"prompt_tokens": 2, "total_tokens": 2},
        }
        (packed,) = vectors(embed(endpoint, runtime, "x", encoding_format="base64", user="default"))
        assert list(struct.unpack("<8f", base64.b64decode(packed))) == vector("x")
    assert endpoint.spent() == pytest.approx(16e-6)
    assert "naïve".encode() not in endpoint.hub.stored()


def test_a_batch_far_larger_than_a_message_from_a_worker(endpoint):
    texts = [f"text {number}" for number in range(1000)]
    response = embed(endpoint, "own-ollama", texts, dimensions=3072)
    assert vectors(response) == [vector(text, 3072) for text in texts]
    assert response.json()["usage"]["prompt_tokens"] == 2000
    long_texts = [letter * 100_000 for letter in "abcde"]
    assert vectors(embed(endpoint, "hosted-chat", long_texts)) == list(map(vector, long_texts))
    sizes = [len(body["input"]) for body in embeddings.requests(endpoint.servers["chat"])]
    assert sizes == [2, 2, 1]


def test_what_would_give_wrong_vectors_is_refused(endpoint):
    for runtime in RUNTIMES:
        status, code, message = failure(embed(endpoint, runtime, [[9906, 1917]]))
        assert (status, code) == (400, "invalid_request")
        assert "check_embedding_ctx_length=False" in message
    for model in ("auto", "own-chat", "own-chat/", "own-chat/scripted"):
        response = endpoint.post("/v1/embeddings", {"model": model, "input": "x"})
        assert response.status_code == 400, response.text
    assert not any(map(embeddings.requests, endpoint.servers.values()))
    assert endpoint.spent() == 0

    for runtime in RUNTIMES:
        status, code, message = failure(embed(endpoint, runtime, ["a"] * 64 + ["word " * 9000]))
        assert (status, code) == (400, "context_length_exceeded")
        assert f"`input[64]` is too long for {runtime}/embedder" in message
        status, _, message = failure(embed(endpoint, runtime, "x", dimensions=5000))
        assert status == 400 and "gave 8 dimensions when asked for 5,000" in message
    assert endpoint.spent() == pytest.approx(130e-6)  # the provider has done that much

    routes = endpoint.servers["chat"].routes
    llama_cpp = "input (596 tokens) is too large to process. increase the physical batch size"
    routes["/v1/embeddings"] = Fail(500, {"error": {"code": 500, "message": llama_cpp}})
    assert failure(embed(endpoint, "own-chat", "x"))[:2] == (400, "context_length_exceeded")
    for data in (
        [{"embedding": [1]}],
        [{"embedding": [1], "index": 1}, {"embedding": [2], "index": 1}],
        [{"embedding": [1]}, {"embedding": [1, 2]}],
        [{"embedding": [1]}, {"embedding": [None]}],
        [{"embedding": [1]}, {"embedding": [1e300]}],
        [{"embedding": []}, {"embedding": []}],
    ):
        routes["/v1/embeddings"] = {"data": data}
        assert failure(embed(endpoint, "own-chat", ["a", "b"]))[:2] == (502, "bad_response")
    # No other runtime's `embedder` stands in for one that fails.
    before = len(embeddings.requests(endpoint.servers["ollama"]))
    routes["/v1/embeddings"] = Fail(500, "It broke")
    assert embed(endpoint, "own-chat", "x").status_code == 500
    assert len(embeddings.requests(endpoint.servers["ollama"])) == before


def test_budgets_and_cancellation(tmp_path):
    with running_endpoint(tmp_path, budget=0.01) as endpoint:
        server = endpoint.servers["chat"]
        status, code, _ = failure(embed(endpoint, "hosted-chat", ["x" * 6000] * 2))
        assert (status, code, embeddings.requests(server)) == (429, "insufficient_quota", [])

        server.routes["/v1/embeddings"] = {"data": [{"embedding": [1]}]}
        assert "usage" not in embed(endpoint, "hosted-chat", "x" * 300).json()
        assert endpoint.spent() == pytest.approx(100e-6)

        released = threading.Event()

        def stall_at_the_second_batch(body):
            if body["input"][0] == "second":
                released.wait()
            return embeddings.openai_answer(body)

        server.routes["/v1/embeddings"] = stall_at_the_second_batch
        texts = ["first"] * 64 + ["second"] * 64 + ["third"]
        for runtime in ("own-chat", "hosted-chat"):
            server.received.clear()
            body = json.dumps({"model": f"{runtime}/embedder", "input": texts})
            headers = {"Authorization": f"Bearer {endpoint.app.key}", "Soba-Accept": "local,hosted"}
            connection = http.client.HTTPConnection("127.0.0.1", endpoint.hub.port)
            connection.request("POST", "/v1/embeddings", body, headers)
            until(lambda: len(embeddings.requests(server)) == 2)
            connection.close()
        # The first batch as reported, and an estimate for the one that was under way.
        until(lambda: endpoint.spent() == pytest.approx((100 + 64 + 128) / 1e6))
        assert embed(endpoint, "own-chat", "next").is_success  # so the worker has the cancellation
        released.set()
        assert vectors(embed(endpoint, "own-chat", "next")) == [vector("next")]
        assert [body["input"][0] for body in embeddings.requests(server)] == [
            *("first", "second", "next", "next")
        ]


def test_a_machine_with_only_embedding_models(tmp_path):
    with (
        ModelServer(ollama_chat) as ollama,
        ModelServer() as vendor,
        Hub(tmp_path / "hub") as hub,
        Party(tmp_path / "machine") as machine,
    ):
        relayed = {"capabilities": ["embedding"], "remote_host": "https://ollama.com"}
        ollama.routes = ollama_chat.routes(mini=["embedding"], relayed=relayed)
        vendor.routes["/v1/models"] = {"data": []}
        embeddings.serve(ollama)
        embeddings.serve(vendor)
        declared = [
            {"id": "ids", "pricing": {"input": 100}, "acceptsTokenIds": True, "batchSize": 1},
            {"id": "short", "pricing": {"input": 100}, "contextWindow": 10},
            {"id": "unpriced"},
        ]
        paid = {"id": "paid", "baseUrl": vendor.url, "costClass": "own-key"}
        registry = {"customProviders": [paid | {"embeddingModels": declared}]}
        hub.configure(registry=registry)
        machine.configure(registry=registry)
        machine.variables["OLLAMA_HOST"] = ollama.origin
        app = hub.start().app("Shop", "--monthly-budget", 1)
        grant = ("--runtime", "ollama", "--runtime", "paid", "--monthly-budget", 0.01)
        machine.command("soba-worker", "pair", hub.url, app.link("default")["code"], *grant)
        machine.launch("soba-worker")
        until(lambda: any(one["online"] and one["offers"] for one in app.machines("default")))

        def post(model, given="x", accept="local, own-key"):
            body = {"model": model, "input": given}
            return app.http.post("/v1/embeddings", json=body, headers={"Soba-Accept": accept})

        assert vectors(post("ollama/mini")) == vectors(post("mini:latest")) == [vector("x")]
        assert "mini:latest (embeddings)" in machine.command("soba-worker", "--status").stdout
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert app.http.post("/v1/chat/completions", json=chat).status_code == 409
        assert app.start(user="default").status_code == 409
        assert app.start(user="default", model="mini").status_code == 409

        for model, accept in [
            ("ollama/relayed", "local, own-key"),
            ("paid/unpriced", "own-key, hosted"),
            ("paid/ids", "local"),
        ]:
            assert "data" not in post(model, accept=accept).json()
        assert failure(post("paid/short", "x" * 40))[:2] == (400, "context_length_exceeded")
        assert failure(post("paid/ids", "x" * 200))[:2] == (429, "insufficient_quota")
        assert (len(embeddings.requests(ollama)), embeddings.requests(vendor)) == (2, [])
        assert vectors(post("paid/ids", [[1, 2], [3]])) == [vector([1, 2]), vector([3])]
        assert vectors(post("paid/ids", [1, 2], "hosted")) == [vector([1, 2])]
        assert [len(body["input"]) for body in embeddings.requests(vendor)] == [1, 1, 1]

        ollama.routes |= ollama_chat.routes(mini=["embedding"], pulled=["embedding"])
        assert vectors(post("ollama/pulled")) == [vector("x")]
        ollama.routes |= ollama_chat.routes(mini=["embedding"])
        ollama.routes["/api/embed"] = Fail(404, {"error": 'model "pulled" not found'})
        assert post("ollama/pulled").status_code == 503

        def offered():
            (offer,) = (o for o in app.machines("default")[0]["offers"] if o["id"] == "ollama")
            return [model["id"] for model in offer["embedding_models"]]

        until(lambda: offered() == ["mini:latest"])
        assert post("ollama/mini").status_code == 404
