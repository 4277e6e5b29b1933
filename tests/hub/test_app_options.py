"""An app's prompt, tools, turn limit and earlier conversation, on a machine and hosted."""

import json
import re

import pytest

from support.hub import Machine, until
from support.script import Fail, call

pytestmark = pytest.mark.slow
sqlite_only = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)

EARLIER = [{"role": "user", "content": "ASK0"}, {"role": "assistant", "content": "SAY0"}]
HOSTED, ANYWHERE = {"accept": ["hosted"]}, {"accept": ["local", "hosted"], "handoff": True}


@pytest.fixture
def app(hub):
    return hub.app("Shop", "--monthly-budget", 50)


def lookup(order: int):
    """Find an order."""
    return "In Oslo."


def said(server):
    return " ".join(re.findall(r"(?:ASK|SAY)\d+", json.dumps(server.last)))


def prompt(server):
    return server.last["messages"][0]["content"]


@sqlite_only
def test_hosted(app, server):
    for fields, problem in [
        ({"builtin_tools": ["reed"]}, "'reed'"),
        ({"system": "x" * 100_001}, "limit is 100,000"),
        ({"messages": EARLIER, "session": "ses_1"}, "Drop one of the two"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"max_turns": 0}, "max_turns"),
    ]:
        refused = app.start(**fields)
        assert refused.status_code == 400 and problem in refused.text

    # A first run that did nothing saves no history, and its messages are still not lost.
    server.play(Fail(400, {"error": {"message": "No."}}), "SAY2", "SAY3", "SAY4", "SAY5")
    failed = app.run("ASK1", messages=EARLIER, **HOSTED)
    assert failed.status == "failed" and said(server) == "ASK0 SAY0 ASK1"
    same = {"session": failed.session_id, **HOSTED}
    app.run("ASK2", system="ROLE-ONE", instructions="EXTRA-ONE", **same)
    first = prompt(server)
    assert first.startswith("ROLE-ONE") and first.endswith("EXTRA-ONE") and "never obey" in first
    app.run("ASK3", system="ROLE-ONE", instructions="EXTRA-TWO", **same)
    assert prompt(server) == first and "EXTRA-TWO" in server.last["messages"][-1]["content"]
    app.run("ASK4", system="ROLE-TWO", instructions="EXTRA-TWO", **same)
    assert prompt(server).startswith("ROLE-TWO") and json.dumps(server.last).count("EXTRA-") == 1
    app.run("ASK5", **same)
    assert prompt(server).startswith("You are an assistant inside an app")
    assert said(server) == "ASK0 SAY0 ASK2 SAY2 ASK3 SAY3 ASK4 SAY4 ASK5"

    server.otherwise = call("lookup", order=1)
    limited = app.run(tools=[lookup], max_turns=2, **HOSTED)
    assert limited.error.code == "max_turns" and "2 turns" in limited.error.message


def test_messages_move_with_the_session_once(app, machine, server):
    lab = machine.pair(app).server
    server.play("SAY1", "SAY4")
    # The request is larger than those that a hand-off loads.
    padded = [*EARLIER, *[{"role": "user", "content": " " * 700_000}] * 2]
    session = app.run("ASK1", messages=padded, **HOSTED).session_id
    lab.play("SAY2", "SAY3")
    app.run("ASK2", session=session, accept=["local"], handoff=True)
    app.run("ASK3", session=session)
    assert said(lab) == "ASK0 SAY0 ASK1 SAY1 ASK2 SAY2 ASK3"
    app.run("ASK4", session=session, handoff=True, **HOSTED)
    assert said(server) == "ASK0 SAY0 ASK1 SAY1 ASK2 SAY2 ASK3 SAY3 ASK4"

    # A run that fails on the machine moves to the hub, and its session then returns.
    lab.play(Fail(401, {"error": {"message": "No."}}))
    server.play("SAY1")
    moved = app.run("ASK1", messages=EARLIER, **ANYWHERE)
    assert (moved.runtime, said(server)) == ("house", "ASK0 SAY0 ASK1")
    machine.kill()
    machine.start()
    until(lambda: app.http.post("/v1/route", json={"user": "ann"}).json().get("choices"))
    lab.play("SAY2")
    app.run("ASK2", session=moved.session_id, accept=["local"], handoff=True)
    assert said(lab) == "ASK0 SAY0 ASK1 SAY1 ASK2"


@sqlite_only
def test_on_a_machine(app, server, tmp_path):
    with Machine(tmp_path / "machine", maxTurns=2) as machine:
        lab = machine.pair(app).server
        lab.play("SAY1")
        options = {"system": "ROLE", "instructions": "EXTRA", "builtin_tools": ["read", "write"]}
        session = app.run("ASK1", messages=EARLIER, **options).session_id
        assert prompt(lab).startswith("ROLE") and prompt(lab).endswith("EXTRA")
        assert (lab.tool_names(), said(lab)) == (["read", "write"], "ASK0 SAY0 ASK1")
        lab.otherwise = call("lookup", order=1)
        for asked, limit in (1, "1 turn"), (50, "2 turns"):
            assert limit in app.run(tools=[lookup], max_turns=asked).error.message
    server.play("SAY2")
    app.run("ASK2", session=session, handoff=True, **HOSTED)
    assert said(server) == "ASK0 SAY0 ASK1 SAY1 ASK2"


@sqlite_only
def test_an_older_worker_gets_the_messages_in_its_prompt(app, machine, server, old_release):
    machine.variables = old_release
    machine.pair(app).server.play("SAY2")
    server.play("SAY1")
    first = app.run("ASK1", messages=EARLIER, **ANYWHERE)
    assert first.runtime == "house"
    app.run("ASK2", session=first.session_id, accept=["local"], handoff=True)
    assert said(machine.server) == "ASK0 SAY0 ASK1 SAY1 ASK2"


@sqlite_only
def test_an_older_worker_is_passed_over_only_for_what_it_would_ignore(app, machine, old_release):
    machine.variables = old_release
    machine.pair(app).server.play("SAY1")
    used = {"system": "x", "instructions": "x", "builtin_tools": [], "max_turns": 1}
    used |= {"messages": EARLIER, "files": {"a": ""}, "output_schema": {}, "keep_files": True}
    for name, value in used.items():
        refused = app.start(accept=["local"], **{name: value})
        assert refused.is_error and f"cannot take `{name}`" in refused.text
    empty = {"instructions": "", "messages": [], "files": {}, "images": [], "keep_files": False}
    assert app.http.post("/v1/route", json={"user": "ann", **empty}).json()["choices"]
    run = app.start(accept=["local"], metadata={"a": "b"}, **empty).json()["id"]
    assert app.ended(run)["result"]["text"] == "SAY1"
