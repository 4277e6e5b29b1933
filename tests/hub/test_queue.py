"""Runs that wait: for a slot on a busy machine, or for a machine that is asleep or off."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import soba
from support.hub import Machine, until
from support.hub_health import endings
from support.script import call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

BOTH = ["local", "hosted"]
sqlite_only = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)


class HeldModel:
    """Answers every prompt at once, except those that start with `hold`, until it is opened."""

    def __init__(self, machine, slots=1):
        machine.flags = ("--max-runs", str(slots))
        machine.server.otherwise = self.answer
        self.prompts, self.opened = [], threading.Event()

    def answer(self, body):
        self.prompts.append(prompt := prompt_of(body))
        if prompt.startswith("hold"):
            self.opened.wait(150)
        return "From the machine."

    def occupy(self, app, user="ann"):
        run = start(app, "hold", user)
        until(lambda: "hold" in self.prompts)
        return run


def prompt_of(body):
    return next(one["content"] for one in reversed(body["messages"]) if one["role"] == "user")


def start(app, prompt="Do the task", user="ann", **fields):
    answer = app.start(prompt, user, **fields)
    assert answer.status_code == 201, answer.text
    return answer.json()["id"]


def chat(app, prompt="chat", accept="local, hosted"):
    body = {"user": "ann", "messages": [{"role": "user", "content": prompt}]}
    return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": accept})


def switch_off(machine, app):
    machine.process.terminate()
    machine.process.wait()
    until(lambda: not all(one["online"] for one in app.machines()))


def restart(hub, *flags):
    hub.kill()
    hub.start(*flags)


@pytest.fixture
def app(hub, server):
    server.otherwise = "From the hub."
    return hub.app("Shop", "--monthly-budget", 5, "--rate-limit", 10**6)


@pytest.fixture(params=["this worker", "the released worker"])
def any_machine(request, machine):
    if request.param == "the released worker":
        machine.variables = request.getfixturevalue("old_release")
    return machine


def test_the_next_match_serves_what_was_meant_for_a_sleeping_machine(app, any_machine):
    model = HeldModel(any_machine)
    any_machine.pair(app)
    with any_machine.asleep(), ThreadPoolExecutor() as pool:
        completion, stuck = pool.submit(chat, app), start(app, "local only")
        seen = []
        result = app.run(accept=BOTH, on_event=seen.append)
        assert (result.status, result.text) == ("completed", "From the hub.")
        assert [one.cost_class for one in seen if one.type == "routed"] == BOTH
        assert completion.result().headers["Soba-Cost-Class"] == "hosted"
        assert app.ended(stuck)["result"]["error"]["code"] == "no_runtime"
        # The hub has noticed by itself, long before the connection's keepalive would.
        assert not app.machines()[0]["online"]
        assert "soba_workers 1.0" in app.http.get("/metrics").text
    until(lambda: app.machines()[0]["online"])
    assert app.run("awake").text == "From the machine."
    assert model.prompts == ["awake"]


def test_runs_that_ended_while_they_waited_for_a_slot_never_start(hub, app, machine):
    restart(hub, "--grace-seconds", "3")
    model = HeldModel(machine)
    machine.pair(app)
    first = model.occupy(app)
    waiting = [start(app, f"waiting {number}") for number in range(8)]
    assert {app.state(run)["waiting_for"] for run in waiting} == {"slot"}
    with machine.asleep():
        results = [app.ended(run)["result"] for run in waiting]
        assert app.ended(first)["result"]["error"]["code"] == "machine_lost"
        model.opened.set()
    assert {(one["error"]["code"], *one["changed"]) for one in results} == {("no_runtime",)}
    until(lambda: app.machines()[0]["online"])
    assert app.run("awake").status == "completed"
    assert model.prompts == ["hold", "awake"]


@sqlite_only
def test_a_run_that_the_released_worker_was_sent_never_moves(hub, app, machine, old_release):
    restart(hub, "--grace-seconds", "3")
    machine.variables, model = old_release, HeldModel(machine)
    machine.pair(app)
    model.occupy(app)
    sent, kept = (start(app, name, accept=BOTH) for name in ("sent", "kept"))
    until(lambda: sent in (machine.home / "log").read_text())
    with machine.asleep():
        assert app.ended(sent)["result"]["error"]["code"] == "machine_lost"
        assert app.ended(kept)["result"]["text"] == "From the hub."
    model.opened.set()
    assert kept not in (machine.home / "log").read_text()


@sqlite_only
def test_two_hundred_runs_queue_and_a_chat_goes_first(app, any_machine, server):
    model = HeldModel(any_machine, slots=2)
    any_machine.pair(app)
    runs = [start(app, f"hold {number}", accept=BOTH) for number in range(200)]
    until(lambda: len(model.prompts) == 2)
    with ThreadPoolExecutor() as pool:
        completion = pool.submit(chat, app)
        assert [app.state(run)["state"] for run in runs].count("queued") == 198
        model.opened.set()
        assert completion.result().headers["Soba-Cost-Class"] == "local"
    assert {app.ended(run)["state"] for run in runs} == {"completed"}
    assert len(set(model.prompts)) == len(model.prompts) == 201
    assert model.prompts.index("chat") < 10 and not server.requests


@sqlite_only
def test_more_than_a_hundred_runs_at_once(app, machine):
    model = HeldModel(machine, slots=120)
    machine.pair(app)
    runs = [start(app, f"hold {number}") for number in range(121)]
    until(lambda: len(model.prompts) == 120)
    assert app.state(runs[-1])["waiting_for"] == "slot"
    model.opened.set()
    assert {app.ended(run)["state"] for run in runs} == {"completed"}


@sqlite_only
def test_a_run_that_waits_for_the_app_holds_no_slot(app, machine):
    def answer(body):
        if prompt_of(body) == "outer" and body["messages"][-1]["role"] != "tool":
            return call("ask")
        return "Done."

    def ask():
        """Ask the model."""
        all_waiting.wait(100)
        return chat(app).headers["Soba-Cost-Class"] + app.run("inner").text

    machine.server.otherwise, all_waiting = answer, threading.Barrier(6)
    machine.pair(app)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: app.run("outer", tools=[ask]), range(6)))
    assert {one.status for one in results} == {"completed"}
    last_messages = [body["messages"][-1]["content"] for body in machine.server.requests]
    assert last_messages.count("localDone.") == 6


@sqlite_only
def test_a_run_says_what_it_waits_for(app, tmp_path):
    with Machine(tmp_path / "machine", permissions="ask") as machine:
        machine.flags = ("--max-runs", "1")
        machine.pair(app).server.play(
            call("write", path="a.txt", content="a"), call("lookup"), "Found."
        )
        asking = start(app)
        until(lambda: app.state(asking)["waiting_for"] == "approval")
        calling = start(app, tools=[{"name": "lookup"}])
        until(lambda: app.state(calling)["waiting_for"] == "tool")
        assert app.run().text == "Found."
        app.http.post(f"/v1/runs/{calling}/cancel")
        assert app.ended(calling)["waiting_for"] is None


def test_users_take_turns_and_batch_runs_go_last(hub, app, machine):
    model = HeldModel(machine)
    machine.command("soba-worker", "pair", hub.url, hub.manage("pair", app.id)["code"])
    machine.start()
    until(lambda: app.machines()[0]["online"])
    model.occupy(app, "dee")
    runs = [start(app, "batch", "dee", priority="batch")]
    runs += [start(app, f"{user}{n}", user) for user in ("ann", "bob", "cy") for n in (1, 2)]
    model.opened.set()
    assert {app.ended(run)["state"] for run in runs} == {"completed"}
    assert model.prompts == ["hold", "ann1", "bob1", "cy1", "ann2", "bob2", "cy2", "batch"]


@sqlite_only
def test_a_batch_run_that_has_begun_yields_between_its_steps(app, machine):
    def answer(body):
        if prompt_of(body) != "long" or finished.is_set():
            return "Done."
        return call("write", path="count.txt", content=str(len(body["messages"])))

    machine.flags, machine.server.otherwise = ("--max-runs", "1"), answer
    machine.configure(registry={"customProviders": [machine.server.provider()]}, maxTurns=0)
    finished = threading.Event()
    machine.pair(app)
    batch = start(app, "long", priority="batch")
    until((machine.folder / "count.txt").exists)
    assert app.run().status == "completed" and chat(app).status_code == 200
    assert app.state(batch)["state"] == "running"
    finished.set()
    assert app.ended(batch)["state"] == "completed"


def test_the_wait_for_a_slot_has_a_limit_and_leads_to_no_bill(hub, app, machine, server):
    restart(hub, "--slot-wait-seconds", "1")
    model = HeldModel(machine)
    machine.pair(app)
    model.occupy(app)
    batch, cancelled = start(app, priority="batch"), start(app, "cancelled", priority="batch")
    result = app.run("late", accept=BOTH)
    assert (result.status, result.error.code) == ("failed", "busy") and not server.requests
    assert app.http.post(f"/v1/runs/{cancelled}/cancel").json()["state"] == "cancelled"
    model.opened.set()
    assert app.ended(batch)["state"] == "completed"
    assert model.prompts == ["hold", "Do the task"]


def test_a_run_waits_for_an_offline_machine_across_a_restart(hub, app, machine, server):
    HeldModel(machine)
    machine.pair(app)
    switch_off(machine, app)
    assert app.start().json()["error"]["code"] == "no_runtime"
    last_seen = app.machines()[0]["last_seen"]
    run = app.start(accept=BOTH, wait_seconds=7 * 86_400).json()
    assert (run["state"], run["waiting_for"]) == ("queued", "machine")
    assert 0 < last_seen <= run["created_at"]
    restart(hub)
    machine.start()
    assert app.ended(run["id"])["result"]["text"] == "From the machine."
    assert app.machines()[0]["last_seen"] >= run["created_at"] and not server.requests


def test_past_its_wait_a_run_falls_back_or_fails(app, machine):
    machine.pair(app)
    switch_off(machine, app)
    failing = start(app, wait_seconds=1)
    assert app.run(accept=BOTH, wait_seconds=1).text == "From the hub."
    assert app.ended(failing)["result"]["error"]["code"] == "no_runtime"


def test_a_waiting_run_takes_another_machine_that_comes_online(app, machine, tmp_path):
    machine.pair(app)
    switch_off(machine, app)
    run = start(app, wait_seconds=3600)
    with Machine(tmp_path / "other") as other:
        HeldModel(other)
        other.pair(app)
        state = app.ended(run)
    assert (state["state"], state["machine"]) == ("completed", other.id)


@sqlite_only
def test_a_run_whose_machine_is_revoked_waits_for_another(app, machine, tmp_path):
    with Machine(tmp_path / "other") as other:
        for one in (machine, other):
            one.pair(app).kill()
        until(lambda: not any(one["online"] for one in app.machines()))
    run = app.start(accept=BOTH, wait_seconds=3600).json()
    app.http.delete(f"/v1/machines/{run['machine']}")
    state = app.state(run["id"])
    assert {run["machine"], state["machine"]} == {machine.id, other.id}
    assert state["waiting_for"] == "machine"


@sqlite_only
def test_a_hub_that_has_slept_lets_its_workers_reconnect(hub, app, machine):
    HeldModel(machine)
    machine.pair(app)
    switch_off(machine, app)
    run = start(app, accept=BOTH, wait_seconds=8)
    with hub.asleep():
        time.sleep(11)
    machine.start()
    assert app.ended(run)["result"]["text"] == "From the machine."


@sqlite_only
def test_a_completion_that_waits_for_a_slot_leaves_a_sleeping_machine(app, machine):
    model = HeldModel(machine)
    machine.pair(app)
    with ThreadPoolExecutor() as pool:
        completions = [pool.submit(chat, app, f"hold {number}") for number in range(2)]
        until(lambda: model.prompts)
        time.sleep(0.5)  # for the second to reach the worker
        with machine.asleep():
            assert {one.result().headers["Soba-Cost-Class"] for one in completions} == {"hosted"}
            # The hub has not waited for the connection's keepalive to close it.
            assert "soba_workers 1.0" in app.http.get("/metrics").text
            model.opened.set()
    until(lambda: app.machines()[0]["online"])
    assert app.run("awake").status == "completed"
    assert model.prompts[1:] == ["awake"]


@sqlite_only
def test_one_user_cannot_fill_the_queue(app, machine, tmp_path):
    with Machine(tmp_path / "other") as other:
        other.pair(app, user="bob").server.play("Done.")
        machine.pair(app)
        switch_off(machine, app)
        runs = [start(app, wait_seconds=3600) for _ in range(1000)]
        refused = app.start(wait_seconds=3600)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert "1,000" in refused.text and refused.headers["Retry-After"]
        assert endings(app, 1) == {"queue_full": 1}
        assert app.run(user="bob").status == "completed"
        app.http.post(f"/v1/runs/{runs[0]}/cancel")
        assert app.start(wait_seconds=3600).status_code == 201


@sqlite_only
def test_bad_queue_fields_are_refused(app):
    for fields in ({"wait_seconds": 7 * 86_400 + 1}, {"wait_seconds": -1}, {"priority": "low"}):
        (name,) = fields
        assert name in app.start(**fields).json()["error"]["message"]
        with pytest.raises(soba.SobaError, match=name):
            app.run(**fields)
        with pytest.raises(soba.SobaError, match="for a hub"):
            soba.run("Hello", **fields)
