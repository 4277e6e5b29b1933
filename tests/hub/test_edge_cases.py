"""What a hub refuses, and how it handles stuck apps, stale attempts and silent connections."""

import contextlib
import http.client
import json
import shutil
import time

import httpx2
import pytest
from websockets.sync.client import connect

import soba
from support.cable import Cable
from support.chat import error
from support.hub import until
from support.script import Fail, Turn, bash, call

pytestmark = pytest.mark.slow


def grants_of(machine):
    return json.loads(machine.command("soba-worker", "grants", "--json").stdout)


@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_an_idle_connection_outlasts_the_five_seconds_that_clients_keep_it(hub):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", hub.port)) as connection:
        for pause in (0, 6):
            time.sleep(pause)
            connection.request("GET", "/healthz")
            assert json.load(connection.getresponse()) == {"status": "ok"}


def test_a_stuck_app_leaves_room_for_another(hub, machine):
    stuck, other = hub.app(), hub.app("Other")
    machine.pair(stuck).pair(other).server.otherwise = lambda body: (
        call("note") if "Wait" in json.dumps(body["messages"][1]) else "Served."
    )
    for _ in range(5):
        stuck.start("Wait", tools=[{"name": "note"}])
    until(lambda: len(machine.server.requests) >= 3)
    assert other.run().text == "Served."

    shutil.rmtree(machine.folder)
    assert "folder" in other.run().error.message
    until(lambda: not other.machines()[0]["offers"])


def test_unpairing_asks_which_grant_if_there_are_several(hub, machine):
    machine.pair(hub.app("one")).pair(hub.app("other"))
    done = machine.command("soba-worker", "unpair", check=False)
    assert done.returncode == 2 and "Name one grant" in done.stderr
    assert len(grants_of(machine)) == 2


def test_what_is_refused(hub, machine, server):
    app = hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app, "--runtime", "paid", "--monthly-budget", 5)

    def ask(model, **fields):
        body = {"model": model, "user": "ann", "messages": [{"role": "user", "content": "Hi"}]}
        accept = {"Soba-Accept": "hosted, own-key"}
        return app.http.post("/v1/chat/completions", json=body | fields, headers=accept)

    for name, model in (("house", server), ("paid", machine.server)):
        for status in (402, 413, 422, 429):
            body = {"error": error("No")["error"] | {"code": "its_own"}}
            model.play(Fail(status, body, {"Retry-After": "7"}))
            answer = ask(name)
            assert (answer.status_code, answer.headers["retry-after"]) == (status, "7")
        assert answer.json()["error"]["code"] == "its_own"
    for fields in ({"max_tokens": 10**400}, {"max_tokens": -1}, {"functions": [{"name": "a"}]}):
        assert ask("paid", **fields).status_code == 400
    assert "maxCost" in app.start(maxCost=1).json()["error"]["message"]
    with pytest.raises(soba.ConfigError, match="are for a hub"):
        soba.run("Hi", key=app.key, user="ann")
    with pytest.raises(soba.ConfigError, match="not a URL"):
        soba.run("Hi", key=app.key, hub="http://127.0.0.1:port")
    with pytest.raises(soba.SobaError, match="There is no hub at"):
        soba.run("Hi", key=app.key, hub=f"{hub.url}/v1")
    for name in ("", "a\tb", "a" * 201):
        assert hub.command("soba", "hub", "app", "create", name, check=False).returncode == 2

    link, browser = app.link(), httpx2.Client(trust_env=False, follow_redirects=True)
    assert browser.get(link["url"]).status_code == 200
    hub.manage("key", "rotate", hub.manage("key", "list", app.id)[0]["id"])
    assert browser.get(hub.url).status_code == 401
    assert app.http.post("/v1/pair", json={"code": link["code"], "name": "x"}).status_code == 403


def test_a_stale_attempt_changes_nothing(hub, server):
    app = hub.app("Shop", "--monthly-budget", 5)
    token = app.http.post("/v1/pair", json={"code": app.link()["code"], "name": "x"}).json()[
        "token"
    ]
    offer = {"id": "lab", "name": "lab", "family": "agent", "cost_class": "local"}
    server.play(Turn("Slowly", ending="hang"))
    with connect(
        f"ws://127.0.0.1:{hub.port}/v1/worker",
        additional_headers={"Authorization": f"Bearer {token}"},
        proxy=None,
    ) as worker:

        def finish(status):
            ending = {"type": "run_finished", "result": {"status": status, "text": "Stale"}}
            batch = {"run": run, "attempt": 1, "first": 0, "events": [ending]}
            worker.send(json.dumps({"type": "events", **batch}))
            return until(lambda: (said := json.loads(worker.recv()))["type"] == "ack" and said)

        worker.send(json.dumps({"type": "status", "version": 1, "report": {"offers": [offer]}}))
        until(lambda: app.machines()[0]["offers"])
        run = app.start(accept=["local", "hosted"]).json()["id"]
        assert json.loads(worker.recv())["run"] == run
        finish("failed")
        assert finish("completed")["over"]
    assert (app.state(run)["runtime"], app.state(run)["result"]) == ("house", None)


def test_a_link_that_goes_silent_is_made_again(hub, machine):
    app, cable = hub.app(), Cable(hub.port)
    machine.pair(app, url=cable.url).server.play(
        lambda body: cable.swallow() or bash("echo once >> ledger"), "Done."
    )
    assert app.run().text == "Done." and (machine.folder / "ledger").read_text() == "once\n"
