"""A model that sends too much fails its own run, and no other."""

import itertools
import json
import sqlite3

import pytest

from support.chat import delta
from support.hub import until
from support.script import Raw, call

pytestmark = pytest.mark.slow

MB = "x" * 1_000_000
END = [delta("stop"), "data: [DONE]\n\n"]
TOOLS = [{"name": "ask"}]


def arguments(text, index=0, **function):
    named = {"id": f"call_{index}"} if function else {}
    return delta(tool_calls=[{"index": index, "function": {"arguments": text, **function}} | named])


def too_large():
    """Each reply that must be refused, with the words of the refusal."""
    opening, size, values = arguments('{"a": "', name="ask"), "over 16 MiB", "250,000 JSON values"
    whole = {"choices": [{"message": {"content": MB * 17}, "finish_reason": "stop"}]}
    return {
        "one delta": (Raw([delta(content=MB * 17), *END]), size),
        "many deltas": (Raw([*[delta(content=MB[:10_000])] * 1700, *END]), size),
        "reasoning": (Raw([*[delta(reasoning_content=MB)] * 17, delta(content="Hi"), *END]), size),
        "arguments": (Raw([opening, *[arguments(MB)] * 17, arguments('"}'), *END]), size),
        "endless": (Raw(itertools.repeat(delta(content=MB[:5000]))), size),
        "not streamed": (Raw([json.dumps(whole)], "application/json"), size),
        "an error": (Raw([{"error": {"message": MB * 17}}]), size),
        "values": (
            Raw([arguments('{"a": [' + "{}," * 4_000_000 + "1]}", name="ask"), *END]),
            values,
        ),
        "calls": (
            Raw([*(arguments("{}", n, name="ask") for n in range(1100)), *END]),
            "1,000 tool",
        ),
    }


@pytest.fixture(params=["hosted", "machine"])
def place(request, hub, server):
    """An app, the model server that serves it, and the cost classes that lead there."""
    app = hub.app("Shop", "--monthly-budget", "1000")
    if request.param == "hosted":
        return app, server, ["hosted"]
    return app, request.getfixturevalue("machine").pair(app).server, ["local"]


def start_bystander(app, model, accept):
    """Start a run that waits for its tool, and return the function that lets it finish."""
    model.play(asking := call("ask"))
    run = app.start(accept=accept, tools=TOOLS).json()["id"]
    until(lambda: not model.script)

    def finish():
        model.play("Unharmed")
        answer = {"call_id": asking.id, "text": "Yes"}
        route = f"/v1/runs/{run}/tool-results"
        until(lambda: app.http.post(route, json=answer).is_success or app.state(run)["result"])
        result = until(lambda: app.state(run)["result"])
        assert (result["status"], result["text"]) == ("completed", "Unharmed")

    return finish


def test_a_reply_past_the_limit_fails_only_its_run(place):
    app, model, accept = place
    finish_bystander = start_bystander(app, model, accept)
    for shape, (reply, words) in too_large().items():
        model.play(reply)
        run = app.start(accept=accept, tools=TOOLS).json()["id"]
        result = until(lambda run=run: app.state(run)["result"])
        assert result["status"] == "failed", shape
        assert words in result["error"]["message"], shape
    finish_bystander()


def test_a_reply_that_is_too_large_only_once_escaped_fails_its_run(place):
    app, model, accept = place
    model.play(Raw([*[delta(content="\x01" * 1_000_000)] * 3, *END]))
    result = app.run(accept=accept)
    assert (result.status, result.error.code, result.text) == ("failed", "bad_events", "")
    assert "over 16 MiB" in result.error.message


def test_a_reply_within_the_limit_arrives_and_a_refused_one_leaves_the_session_usable(place):
    app, model, accept = place
    model.play(Raw([*[delta(content=MB)] * 15, *END]), "One", too_large()["many deltas"][0], "Two")
    assert app.run(accept=accept).text == MB * 15
    session = app.run(accept=accept).session_id
    assert app.run(accept=accept, session=session).status == "failed"
    assert app.run(accept=accept, session=session).text == "Two"
    assert len(model.completions[-1].raw) < 100_000


def test_a_completion_past_the_limit_fails_alone(place):
    app, model, accept = place
    finish_bystander = start_bystander(app, model, accept)
    replies = too_large()
    for shape in ("one delta", "many deltas", "arguments", "endless", "not streamed"):
        model.play(replies[shape][0])
        body = {"messages": [{"role": "user", "content": "Hi"}], "user": "ann"}
        body["stream"] = shape != "not streamed"
        answer = app.http.post(
            "/v1/chat/completions", json=body, headers={"Soba-Accept": accept[0]}
        )
        assert "over 16 MiB" in answer.text[-400:], shape
    finish_bystander()


@pytest.mark.parametrize("storage", [{}])
@pytest.mark.parametrize("column", ["request", "history"])
def test_a_stored_value_that_cannot_be_read_fails_only_its_hosted_run(hub, server, column):
    app, other = (hub.app(name, "--monthly-budget", "9") for name in ("Shop", "Other"))
    server.play("One")
    session = app.run(accept=["hosted"]).session_id
    finish_bystander = start_bystander(other, server, ["hosted"])
    table = "runs" if column == "request" else "sessions"
    with sqlite3.connect(hub.home / ".soba/hub.db") as db:
        db.execute(
            f"CREATE TRIGGER spoil AFTER INSERT ON runs BEGIN UPDATE {table} SET {column} = "
            "CAST('[]' AS BLOB) WHERE id IN (NEW.id, NEW.session_id); END"
        )
    db.close()
    run = app.start(accept=["hosted"], session=session).json()["id"]
    finish_bystander()
    assert until(lambda: app.state(run)["result"])["error"]["code"] == "internal"
    assert run in (hub.home / "log").read_text()
    (hub.home / "log").write_text("")
