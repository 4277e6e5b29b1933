"""Budgets, and what an app or a machine's owner is charged."""

import json

import pytest

import soba
from support import messages
from support.chat import error
from support.hub import Hub, until
from support.script import Fail, Turn, call
from support.server import ModelServer


def lookup(order: int):
    """Find an order."""
    return f"Order {order} is in Oslo."


def grants_of(machine):
    return json.loads(machine.command("soba-worker", "grants", "--json").stdout)


@pytest.mark.slow
def test_nothing_metered_runs_unless_it_is_accepted_granted_and_within_budget(hub, machine, server):
    poor, app = hub.app("Poor"), hub.app("Shop", "--monthly-budget", 0.15)
    machine.pair(poor)
    with pytest.raises(
        soba.NoRuntime, match=r"(?s)paid: It is not granted.*house: The app has no budget"
    ):
        poor.run(accept=["own-key", "hosted"])
    machine.pair(app, "--runtime", "paid", "--monthly-budget", 0.15)
    with pytest.raises(soba.NoRuntime, match="is not accepted"):
        app.run()
    assert not server.requests and not machine.server.requests

    for model, accept in ((machine.server, ["own-key"]), (server, ["hosted"])):
        model.otherwise = lambda body: Turn(
            calls=[call("lookup", order=len(body["messages"]))], input_tokens=10**5
        )
        result = app.run(accept=accept, tools=[lookup])
        assert (result.status, len(model.requests)) == ("limit", 2)
        until(
            lambda accept=accept: (
                not app.http.post("/v1/route", json={"user": "ann", "accept": accept}).json()[
                    "choices"
                ]
            )
        )
    assert server.tool_names() == ["lookup"]

    # A run that fails before it has done anything moves on, and its session stays there.
    hub.manage("app", "set", poor.id, "--monthly-budget", 5)
    machine.server.play(Fail(400, error("Broken")))
    server.play("Hosted.", "Still hosted.")
    events = []
    first = poor.run(accept=["local", "hosted"], on_event=events.append)
    assert [event.profile for event in events if event.type == "routed"] == ["machine", "hosted"]
    assert poor.run(accept=["local", "hosted"], session=first.session_id).text == "Still hosted."
    assert "Hosted." in json.dumps(server.last)


@pytest.mark.slow
def test_a_request_that_reports_no_usage_is_charged_by_estimate(hub, machine, server):
    app, prompt = hub.app("Shop", "--monthly-budget", 5, "--rate-limit", 1000), "word " * 6000

    def spent():
        return hub.manage("app", "list")[0]["spent"]

    server.play(
        Turn("Partly", ending="hang"), Turn("Half", ending="error"), Turn("Whole.", input_tokens=1)
    )
    run = app.start(prompt, accept=["hosted"]).json()["id"]
    until(lambda: server.requests)
    hub.manage("app", "set", app.id, "--rate-limit", 1)
    assert app.http.post(f"/v1/runs/{run}/cancel").status_code == 200
    assert 0.01 <= until(spent) < 0.012
    hub.manage("app", "set", app.id, "--rate-limit", 1000)
    assert app.run(prompt, accept=["hosted"]).text == "Whole."
    assert 0.02 <= spent() < 0.024

    machine.pair(app, "--runtime", "paid", "--monthly-budget", 5)
    machine.server.play(Turn("Half", ending="error"), Turn("Whole.", input_tokens=1))
    earlier = app.run(prompt, accept=["own-key"])
    assert earlier.text == "Whole."
    assert (before := grants_of(machine)[0]["spent"]) > 0.005

    # Pairing again replaces the grant, and forgets neither its folder nor its spending.
    folder = machine.folder
    machine.pair(app, "--access", "none")
    assert [(one["folder"], one["spent"]) for one in grants_of(machine)] == [(str(folder), before)]
    with pytest.raises(soba.NoRuntime, match="has no shell"):
        app.run(needs=["shell"])
    with pytest.raises(soba.NoRuntime, match="paired anew"):
        app.run(session=earlier.session_id)


@pytest.mark.slow
def test_the_retry_of_a_request_that_reported_its_usage_is_still_estimated(tmp_path):
    with ModelServer(messages) as model, Hub(tmp_path / "hub") as hub:
        house = model.provider("house", pricing={"input": 1, "output": 0})
        hub.configure(registry={"customProviders": [house]})
        app = hub.start().app("Shop", "--monthly-budget", 5)
        model.play(Turn("Half", input_tokens=50_000, ending="cut"), Turn("Partly", ending="hang"))
        run = app.start("word " * 6000, accept=["hosted"]).json()["id"]
        until(lambda: len(model.requests) == 2)
        app.http.post(f"/v1/runs/{run}/cancel")
        app.events(run)
        assert (
            until(lambda: (spent := hub.manage("app", "list")[0]["spent"]) > 0.055 and spent)
            < 0.062
        )


@pytest.mark.slow
def test_a_hand_off_stays_within_the_grant(hub, machine):
    app, model = hub.app(), machine.server
    unpriced = model.provider("unpriced") | {"costClass": "own-key"}
    machine.configure(registry={"customProviders": [model.provider(), unpriced]})
    machine.pair(app, "--runtime", "lab", "--runtime", "unpriced", "--monthly-budget", 5)
    with pytest.raises(soba.NoRuntime, match="no known price"):
        app.run(accept=["own-key"])
    model.play(Fail(400, error("Broken")), "Unpriced.")
    assert app.run(accept=["local", "own-key"], handoff=True).status == "failed"
    assert len(model.requests) == 1
