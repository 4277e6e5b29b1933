"""A request past a limit gets its answer, whichever client sends it."""

import contextlib
import json
import socket
import subprocess
import urllib.error
import urllib.request

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.sync.client import connect

from soba.core.json_values import JsonValueCounter, arguments_have_too_many_values
from support import messages
from support.hub import Hub, until
from support.programs import need
from support.server import ModelServer

slow = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("storage", [{}])

MANY = b"[" + b"{}," * 6_000_000 + b"{}]"
HELLO = [{"role": "user", "content": "Hi"}]
TEXT = st.text('"\\,:[]{} é\nu', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=12,
)


def values_in(value):
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(values_in, inside))


@given(JSON, st.integers(1, 9), st.booleans())
def test_values_are_counted_exactly_however_the_text_is_split(value, size, spaced):
    text = json.dumps(value, ensure_ascii=spaced).encode()
    if spaced:
        text = text.replace(b"[", b"[ ").replace(b"{", b"{ ")
    counter = JsonValueCounter(1000)
    for start in range(0, len(text), size):
        assert counter.feed(text[start : start + size])
    assert counter.count == values_in(value)


def test_the_arguments_of_calls_are_counted_together_and_through_a_second_encoding():
    half = json.dumps({"a": [0] * 130_000})
    assert not arguments_have_too_many_values([half, json.dumps({"text": half * 2})])
    assert arguments_have_too_many_values([half, half])
    assert arguments_have_too_many_values([half, json.dumps(half)])


@slow
@on_sqlite
def test_too_many_values_are_refused_on_every_route_and_in_any_field(hub):
    app = hub.app()
    for route, body in [
        ("/v1/chat/completions", b'{"messages": [{"role": "user"}], "tools": %s}'),
        ("/v1/chat/completions", b'{"messages": [{"content": "\\\\", "x": {"y": %s}}]}'),
        ("/v1/runs", b'{"prompt": "Hi", "tools": [{"name": "a", "parameters": {"x": %s}}]}'),
        ("/v1/route", b'{"unknown": %s}'),
        ("/v1/runs/run_1/tool-results", b'{"call_id": "a", "text": "", "more": %s}'),
    ]:
        answer = app.http.post(route, content=body % MANY)
        assert answer.status_code == 413, route
        assert answer.json()["error"]["message"] == "A body may hold 250,000 JSON values at most."


@slow
@on_sqlite
def test_the_limit_is_exact_and_text_counts_as_one_value(hub):
    app = hub.app()
    for body, status in [
        ({"x": [0] * 249_998}, 200),
        ({"x": [0] * 249_999}, 413),
        ({"x": '{"a": [{}, "\\"]},' * 800_000}, 200),
    ]:
        assert app.http.post("/v1/route", json=body).status_code == status


@slow
def test_values_inside_the_arguments_of_a_history_are_limited_where_they_are_decoded(tmp_path):
    with ModelServer(messages) as model, Hub(tmp_path / "hub") as hub:
        hosted = model.provider("house", pricing={"input": 1, "output": 1})
        hub.configure(registry={"customProviders": [hosted]})
        app = hub.start().app("Shop", "--monthly-budget", "99")
        function = {"name": "ask", "arguments": json.dumps({"a": [{}] * 300_000})}
        asked = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
        body = {"messages": [*HELLO, asked, {"role": "tool", "tool_call_id": "a", "content": "1"}]}
        answer = app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": "hosted"})
        assert answer.status_code == 400
        assert "250,000 JSON values" in answer.text and not model.completions


def by_httpx(app, url, key, body, chunked, folder):
    content = iter([body]) if chunked else body
    return app.http.post(url, content=content, headers={"Authorization": key}).status_code


def by_urllib(app, url, key, body, chunked, folder):
    request = urllib.request.Request(url, iter([body]) if chunked else body, {"Authorization": key})
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with refusal.value as answer:
        assert json.load(answer)["error"]["message"]
        return answer.status


def by_curl(app, url, key, body, chunked, folder):
    need("curl")
    (folder / "body").write_bytes(body)
    words = ["curl", "-sS", "--noproxy", "*", "-o", folder / "answer", "-w", "%{http_code}"]
    words += ["-H", f"Authorization: {key}", "--data-binary", f"@{folder / 'body'}", url]
    words += ["-H", "Transfer-Encoding: chunked"] if chunked else []
    return int(subprocess.run(words, capture_output=True, check=True).stdout)


def by_openai(app, url, key, body, chunked, folder):
    options = {"api_key": key.split()[1], "base_url": f"{app.hub.url}/v1", "max_retries": 0}
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(**options, http_client=http) as client:
        with pytest.raises(openai.APIStatusError) as refusal:
            client.chat.completions.create(model="auto", **json.loads(body))
        return refusal.value.status_code


@slow
@on_sqlite
@pytest.mark.parametrize("post", [by_httpx, by_urllib, by_curl, by_openai])
def test_an_early_answer_to_a_large_body_is_not_lost_to_a_reset(hub, post, tmp_path):
    app, limited = hub.app(), hub.app("Limited", "--rate-limit", "1")
    url = f"{hub.url}/v1/chat/completions"
    for size in (21, 60):
        body = json.dumps({"messages": [{"role": "user", "content": "x" * (size << 20)}]}).encode()
        for chunked in (False, True):
            for key, status in ((app.key, 413), ("wrong", 401), (limited.key, 429)):
                until(lambda: limited.http.get("/v1/models").status_code == 429)
                assert post(app, url, f"Bearer {key}", body, chunked, tmp_path) == status


@slow
@on_sqlite
def test_a_refused_body_that_never_ends_is_cut_off(hub):
    chunk, sent = b"100000\r\n%s\r\n" % bytes(1 << 20), 0
    with socket.create_connection(("127.0.0.1", hub.port)) as client:
        client.sendall(b"POST /v1/runs HTTP/1.1\r\nHost: hub\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 401"
        with contextlib.suppress(ConnectionError):
            while sent < 400:
                client.sendall(chunk)
                sent += 1
    assert 256 <= sent < 400


@slow
def test_a_worker_that_sends_too_many_values_loses_only_that_run(hub):
    app = hub.app()
    paired = app.http.post("/v1/pair", json={"code": app.link()["code"], "name": "Mine"}).json()
    offer = {"id": "lab", "name": "Lab", "family": "model", "cost_class": "local"}
    offer |= {"models": [{"id": "m"}], "default_model": "m"}
    headers = {"Authorization": f"Bearer {paired['token']}"}
    with connect(f"ws{hub.url[4:]}/v1/worker", additional_headers=headers, proxy=None) as worker:

        def receive(kind):
            return until(lambda: (got := json.loads(worker.recv()))["type"] == kind and got)

        worker.send(json.dumps({"type": "status", "version": 1, "report": {"offers": [offer]}}))
        until(lambda: app.machines()[0]["online"])
        worker.send(b'{"type": "status", "version": 1, "more": %s}' % MANY)
        for events, over in ((MANY, True), (b'[{"type": "notice"}]', False)):
            run = app.start().json()["id"]
            assert receive("start")["run"] == run
            header = f'"type": "events", "run": "{run}", "attempt": 1, "first": 0'
            worker.send(b'{%s, "events": %s}' % (header.encode(), events))
            assert receive("ack")["over"] is over
            assert ("500,000 JSON values" in str(app.state(run)["result"])) is over
