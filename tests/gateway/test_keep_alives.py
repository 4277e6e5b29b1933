"""A stream through a model's silences, on a hub whose waits are made short."""

import asyncio
import threading
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest

from soba.core.hub_protocol import CompletionChunk
from soba.gateway import chat as chat_format
from soba.gateway import responses
from soba.gateway.error_chunks import busy_chunk, error_chunk
from soba.gateway.messages import check_request
from soba.hub import completion_response
from support import chat
from support.endpoint import running_endpoint
from support.hub import until
from support.script import Fail, Turn, call

SHORT_WAITS = """
import sys

if "serve" in sys.orig_argv:
    from soba.hub import completion_response, event_stream_response

    completion_response.FIRST_CHUNK_SECONDS = 0
    event_stream_response.KEEP_ALIVE_SECONDS = 0.001
"""
HI = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "/v1/messages": ({"messages": HI, "max_tokens": 100}, "event: ping"),
    "/v1/chat/completions": ({"messages": HI}, ": keep-alive"),
    "/v1/responses": ({"input": "Hi"}, ": keep-alive"),
}


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SHORT_WAITS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with running_endpoint(tmp_path) as running:
        yield running


@pytest.mark.slow
def test_keep_alives(endpoint):
    def open_stream(path, model):
        fields = REQUESTS[path][0] | {"model": model, "stream": True}
        headers = {"Soba-Accept": "local, hosted"}
        return endpoint.app.http.stream("POST", path, json=fields, headers=headers)

    def answered_after_a_keep_alive(path, model, step):
        kept_alive = threading.Event()
        endpoint.servers["chat"].play(lambda body: kept_alive.wait(60) and step)
        with open_stream(path, model) as response:
            lines = response.iter_lines()
            assert (response.status_code, next(lines)) == (200, REQUESTS[path][1])
            kept_alive.set()
            return "\n".join(lines)

    server = endpoint.servers["chat"]
    for path, (_, keep_alive) in REQUESTS.items():
        if path != "/v1/chat/completions":
            assert "Late." in answered_after_a_keep_alive(path, "own-chat", "Late.")
            refusal = Fail(400, chat.error("Bad ask"))
            assert "Bad ask" in answered_after_a_keep_alive(path, "hosted-chat", refusal)

        server.play(Turn("Begun", ending="hang"))
        with open_stream(path, "hosted-chat") as response:
            lines = response.iter_lines()
            assert any("Begun" in line for line in lines) and keep_alive in lines

    # An open stream still falls back, within the cost class that its header has named.
    spent = endpoint.spent()
    for one in endpoint.servers.values():
        one.otherwise = "Served."
    server.play(Fail(500, "Broken"))
    with open_stream("/v1/messages", "auto") as response:
        assert response.headers["Soba-Cost-Class"] == "local"
        assert "Served." in response.read().decode()
    assert not server.script

    # An app that leaves before the first chunk cancels the completion, which is then billed.
    server.play(Turn(calls=[call("weather")], ending="hang"))
    with open_stream("/v1/messages", "hosted-chat"):
        until(lambda: not server.script)
    until(lambda: endpoint.spent() > spent)

    options = {"api_key": endpoint.app.key, "http_client": httpx2.Client(trust_env=False)}
    claude = anthropic.Anthropic(base_url=endpoint.hub.url, **options)
    gpt = openai.OpenAI(base_url=f"{endpoint.hub.url}/v1", **options)
    with claude.messages.stream(model="own-ollama", max_tokens=100, messages=HI) as stream:
        assert stream.get_final_text() == "Served."
    with gpt.chat.completions.stream(model="own-ollama", messages=HI) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Served."
    with gpt.responses.stream(model="own-ollama", input="Hi") as stream:
        assert stream.get_final_response().output_text == "Served."
    assert "Traceback" not in (endpoint.hub.home / "log").read_text()


def scripted_attempt(choice, refusal, chunks):
    return SimpleNamespace(
        choice=choice, refusal=refusal, chunks=chunks, count_ending=lambda last: None
    )


def test_an_open_stream_never_moves_to_another_cost_class(monkeypatch):
    monkeypatch.setattr(completion_response, "FIRST_CHUNK_SECONDS", 0)

    async def serve():
        is_open, tried = asyncio.Event(), []

        def attempt(name, cost_class):
            async def chunks():
                tried.append(name)
                await is_open.wait()
                yield error_chunk("id", f"{name} is broken.", "server", 500)

            choice = SimpleNamespace(machine=name, cost_class=cost_class)
            return scripted_attempt(choice, None, chunks)

        response = await completion_response.serve_by_first_able(
            SimpleNamespace(receive=asyncio.Event().wait),
            check_request({"messages": HI, "max_tokens": 1, "stream": True}),
            [attempt("laptop", "local"), attempt("hub", "hosted"), attempt("desktop", "local")],
        )
        is_open.set()
        return tried, [event async for event in response.body_iterator]

    tried, (event,) = asyncio.run(serve())
    assert tried == ["laptop", "desktop"]
    assert event.startswith(b"event: error\n") and b"desktop is broken." in event


@pytest.mark.parametrize(
    ("refusal", "chunk", "expected"),
    [
        ("busy", busy_chunk("id", "No slot."), (429, "local", "1")),
        ("unreachable", error_chunk("id", "Gone.", "machine_lost", 502), (200, "hosted", None)),
    ],
)
def test_a_chat_stream_keeps_its_status_and_its_fallbacks_however_long_it_waits(
    refusal, chunk, expected, monkeypatch
):
    monkeypatch.setattr(completion_response, "FIRST_CHUNK_SECONDS", 0)

    def attempt(cost_class, refusal, chunk):
        async def chunks():
            await asyncio.sleep(0.01)
            yield chunk

        choice = SimpleNamespace(machine=cost_class, cost_class=cost_class)
        return scripted_attempt(choice, refusal, chunks)

    response = asyncio.run(
        completion_response.serve_by_first_able(
            SimpleNamespace(receive=asyncio.Event().wait),
            chat_format.check_request({"messages": HI, "stream": True}),
            [attempt("local", refusal, chunk), attempt("hosted", None, CompletionChunk("id"))],
        )
    )
    headers = map(response.headers.get, ("Soba-Cost-Class", "Retry-After"))
    assert (response.status_code, *headers) == expected


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 400)])
def test_a_machines_refusal_of_a_long_responses_stream_is_an_event(stream, status):
    async def chunks():
        yield error_chunk("id", "Too long.", "context_length_exceeded", 400)

    choice = SimpleNamespace(machine="laptop", cost_class="local")
    response = asyncio.run(
        completion_response.serve_by_first_able(
            SimpleNamespace(receive=asyncio.Event().wait),
            responses.check_request({"input": "Hi", "stream": stream}),
            [scripted_attempt(choice, None, chunks)],
        )
    )
    assert (response.status_code, b"event: response.failed" in response.body) == (status, stream)
    assert b"context_length_exceeded" in response.body
