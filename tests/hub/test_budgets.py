"""Reserving and settling hosted requests: in parallel, for each user, and when a replica dies."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

import soba
from support import chat, messages, responses
from support.hub import App, Hub, until
from support.script import PIXEL, Fail, Raw, Turn
from support.server import ModelServer

pytestmark = pytest.mark.slow

HOSTED = {"Soba-Accept": "hosted"}
PRICE = {"input": 0, "output": 1000}
"""A thousand tokens of output cost a dollar."""


@pytest.fixture
def start_hub(tmp_path, server):
    with contextlib.ExitStack() as stack:

        def start(name="hub", model=server, pricing=PRICE, **storage):
            hub = stack.enter_context(Hub(tmp_path / name, **storage))
            hub.configure(registry={"customProviders": [model.provider("house", pricing=pricing)]})
            return hub.start()

        yield start


def ask(app, content="Hi", timeout=60, **fields):
    body = {"messages": [{"role": "user", "content": content}], "user": "ann", **fields}
    return app.http.post("/v1/chat/completions", json=body, headers=HOSTED, timeout=timeout)


def totals(hub):
    (app,) = hub.manage("app", "list")
    return round(app["spent"], 9), round(app["reserved"], 9)


def use_all(body):
    return Turn("Done.", output_tokens=chat.output_limit(body))


def held_until(release, output_tokens=10):
    return lambda body: release.wait(60) and Turn("Late.", output_tokens=output_tokens)


def test_fifty_parallel_requests_spend_no_more_than_the_budget(start_hub, server, storage):
    hubs = [start_hub(f"hub{number}", **storage) for number in range(2 if storage else 1)]
    first = hubs[0].app("Shop", "--monthly-budget", 1)
    apps = [App(hub, first.id, first.key) for hub in hubs]
    server.otherwise = use_all
    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(lambda n: ask(apps[n % len(apps)], max_tokens=500), range(50)))
    assert [body["max_tokens"] for body in server.requests] == [500, 500]
    refused = [one for one in answers if one.status_code != 200]
    assert len(refused) == 48 and all("budget" in one.text for one in refused)
    assert totals(hubs[0]) == (1, 0)


def test_parallel_runs_are_charged_once_and_within_the_budget(start_hub, server, storage):
    hub = start_hub(**storage)
    app = hub.app("Shop", "--monthly-budget", 1)
    server.otherwise = lambda body: Turn("Done.", output_tokens=min(300, body["max_tokens"]))
    runs = [app.start(accept=["hosted"]) for _ in range(8)]
    results = [app.events(run.json()["id"])[-1]["result"] for run in runs if run.is_success]
    assert [body["max_tokens"] for body in server.requests] == [1000, 700, 400, 100]
    assert sum(result["cost"] for result in results) == pytest.approx(1)
    assert {one["error"]["code"] for one in results if one["status"] != "completed"} <= {"budget"}
    assert totals(hub) == (1, 0)


def test_a_user_cannot_drain_the_app(start_hub, server, storage):
    hub = start_hub(**storage)
    app = hub.app("Shop", "--monthly-budget", 1, "--user-budget", 0.4)
    server.otherwise = use_all

    def reasons(user):
        route = app.http.post("/v1/route", json={"user": user, "accept": ["hosted"]}).json()
        models = app.http.get("/v1/models", headers=HOSTED | {"Soba-User": user}).json()
        hosted = [one for one in route["passed_over"] if one["runtime"] == "house"]
        assert hosted == models.get("passed_over", [])
        assert bool(route["choices"]) == (len(models["data"]) > 1) == (not hosted)
        return " ".join(one["reason"] for one in hosted)

    assert ask(app, max_tokens=100).status_code == 200
    assert app.run(accept=["hosted"]).cost == pytest.approx(0.3)
    assert reasons("ann").startswith("The user has no budget left.") and not reasons("bob")
    assert "The user has no budget left" in ask(app).text
    with pytest.raises(soba.NoRuntime, match="--user-budget"):
        app.run(accept=["hosted"])
    assert ask(app, user="bob").status_code == 200 and server.last["max_tokens"] == 400

    assert hub.manage("app", "set", app.id, "--rate-limit", 500)[0]["user_budget"] == 0.4
    assert hub.manage("app", "set", app.id, "--user-budget", "none")[0]["user_budget"] is None
    assert ask(app).status_code == 200 and server.last["max_tokens"] == 200
    assert reasons("cy").startswith("The app has no budget left.")


def test_a_request_waits_for_dollars_that_are_only_reserved(start_hub, server):
    hub, release = start_hub(), threading.Event()
    app = hub.app("Shop", "--monthly-budget", 1)
    server.play(held_until(release))
    server.otherwise = "Served."
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(ask, app, max_tokens=980)
            until(lambda: server.requests)
            assert totals(hub) == (0, 0.98)
            assert app.http.post("/v1/route", json={"accept": ["hosted"]}).json()["choices"]
            refused = ask(app)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert "reserved by requests in flight" in refused.text
            run = app.start(accept=["hosted"]).json()["id"]
            with pytest.raises(httpx2.ReadTimeout):  # one that gives up leaves nothing behind
                ask(app, timeout=0.5)
        finally:
            release.set()
        assert first.result().status_code == 200
    assert app.events(run)[-1]["result"]["text"] == "Served."
    assert [body["max_tokens"] for body in server.requests] == [980, 990]
    assert totals(hub) == (0.02, 0)


def test_the_reservation_of_a_replica_that_dies_is_charged(start_hub, server, storage):
    hub = start_hub(**storage)
    app = hub.app("Shop", "--monthly-budget", 1)
    server.play(Turn("Partly", ending="hang"))
    app.start(accept=["hosted"])
    until(lambda: server.requests)
    hub.kill()
    hub.start()
    until(lambda: totals(hub) == (1, 0))
    assert "no budget left" in ask(app).text and len(server.requests) == 1


def test_a_replica_that_was_only_frozen_corrects_the_charge(start_hub, server, cluster):
    storage = {"database": cluster[0].database(), "nats": cluster[1].url}
    frozen, other = start_hub("frozen", **storage), start_hub("other", **storage)
    app, release = frozen.app("Shop", "--monthly-budget", 1), threading.Event()
    server.play(held_until(release, output_tokens=100))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, app, max_tokens=500)
        until(lambda: server.requests)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: totals(other) == (0.5, 0))
        finally:
            frozen.process.send_signal(signal.SIGCONT)
            release.set()
        assert answer.result().status_code == 200
    until(lambda: totals(other) == (0.1, 0))


def test_what_a_completion_reserves_and_is_charged(start_hub, server):
    hub = start_hub(pricing={"input": 10, "output": 1000})
    app = hub.app("Shop", "--monthly-budget", 1)
    server.otherwise = Turn("Free.", input_tokens=0, output_tokens=0)
    ask(app, max_tokens=50, max_completion_tokens=5000)
    assert (server.last["max_tokens"], server.last["max_completion_tokens"]) == (50, 999)
    ask(app, "x" * 150_000)
    assert server.last["max_tokens"] == 499
    photo = {"url": f"data:image/png;base64,{PIXEL[:-2]}{'A' * 2_000_002}"}
    ask(app, [{"type": "image_url", "image_url": photo}])
    assert server.last["max_tokens"] == 949
    for limit in (0, -1, "5", 1.5, True, 2**40):
        assert "An output limit must be" in ask(app, max_completion_tokens=limit).text

    options = {"default_headers": HOSTED, "http_client": httpx2.Client(trust_env=False)}
    with openai.OpenAI(base_url=f"{hub.url}/v1", api_key=app.key, **options) as client:
        large = [{"role": "user", "content": "x" * 400_000}]
        with pytest.raises(openai.RateLimitError, match=r"\$1.00 left") as refused:
            client.chat.completions.create(model="auto", messages=large)
    assert refused.value.code == "insufficient_quota"
    assert refused.value.request.headers["x-stainless-retry-count"] == "0"

    server.play(Fail(500), Fail(400, chat.error("Use 'max_completion_tokens' instead.")))
    assert ask(app).status_code == 500
    assert ask(app).status_code == 200 and server.last["max_completion_tokens"] == 999
    assert totals(hub) == (0, 0)

    # A stream that is cut short costs what was seen, and an unseen reply its whole limit.
    server.play(Turn("x" * 30, ending="cut"), held_until(server.closing))
    assert "cut_off" in ask(app, stream=True).text
    assert totals(hub) == (pytest.approx(0.01, abs=0.001), 0)
    with pytest.raises(httpx2.ReadTimeout):
        ask(app, max_tokens=200, timeout=3)
    until(lambda: totals(hub) == (pytest.approx(0.21, abs=0.001), 0))


def test_the_limit_is_lowered_on_a_translated_wire(start_hub):
    with ModelServer(messages) as claude:
        hub = start_hub(model=claude)
        app = hub.app("Shop", "--monthly-budget", 0.25)
        claude.play(Turn("Served.", output_tokens=50))
        assert ask(app, logprobs=True).status_code == 400
        answer = ask(app, max_completion_tokens=9000, reasoning_effort="high", stream=True)
        assert "Served." in answer.text and claude.last["max_tokens"] == 250
        assert totals(hub) == (0.05, 0)


def test_a_completions_lists_have_limits(start_hub, server):
    app = start_hub().app("Shop", "--monthly-budget", 1)
    for field, count in (("tools", 2049), ("messages", 100_001), ("stop", 2049)):
        body = json.dumps({"messages": [{"role": "user"}], field: [{}] * count})
        refused = app.http.post("/v1/chat/completions", content=body, headers=HOSTED)
        assert refused.status_code == 400
        assert f"`{field}` may have {count - 1:,} items" in refused.text
    assert not server.requests


def oversized_reply(wire):
    """One that is refused before any text has been read, and that never ends."""
    piece = "x" * 1_000_000
    if wire is chat:
        return Raw([chat.delta(content=piece * 17)])
    if wire is responses:
        return Raw([{"type": "response.function_call_arguments.delta", "delta": piece}] * 20)
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}}
    delta = {"type": "input_json_delta", "partial_json": piece}
    return Raw([start, *[{"type": "content_block_delta", "index": 0, "delta": delta}] * 20])


@pytest.mark.parametrize("wire", [chat, responses, messages], ids=lambda wire: wire.ADAPTER)
def test_a_reply_that_is_refused_for_its_size_is_charged_its_whole_limit(start_hub, wire):
    with ModelServer(wire) as model:
        hub = start_hub(model=model)
        app = hub.app("Shop", "--monthly-budget", 1)
        model.play(oversized_reply(wire), oversized_reply(wire))
        assert "over 16 MiB" in ask(app, max_tokens=200, stream=True).text
        assert totals(hub) == (0.2, 0)
        result = app.run(accept=["hosted"])
        assert "over 16 MiB" in result.error.message
        assert (result.cost, result.cost_estimated) == (pytest.approx(0.8), True)
        assert totals(hub) == (1, 0)


def test_a_reply_that_is_refused_after_its_usage_has_come_is_charged_that_usage(start_hub, server):
    hub = start_hub()
    app = hub.app("Shop", "--monthly-budget", 1)
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 300}}
    pieces = [chat.delta(content="x" * 1_000_000)] * 16
    server.play(Raw([usage, *pieces, chat.delta("stop", content="x" * 800_000)]))
    result = app.run(accept=["hosted"])
    assert "over 16 MiB" in result.error.message
    assert (result.cost, result.cost_estimated, totals(hub)) == (0.3, False, (0.3, 0))
