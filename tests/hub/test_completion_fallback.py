"""Where a completion goes when a machine refuses it or is lost, and what is counted."""

import contextlib
import json
import sqlite3
import threading

import pytest
from websockets.sync.client import connect

from support.hub import Hub, until

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def refusing_machine(app, status, code, message):
    """A machine with four runtimes that gives one answer. Yields the runtimes that were asked."""
    pairing = {"code": app.link()["code"], "name": "laptop"}
    token = app.http.post("/v1/pair", json=pairing).json()["token"]
    offer = {
        "family": "model",
        "cost_class": "local",
        "default_model": "m",
        "models": [{"id": "m"}],
    }
    offers = [{"id": name, "name": name, **offer} for name in "abcd"]
    asked, error = [], {"error": {"code": code, "message": message}}

    def answer():
        for order in map(json.loads, worker):
            if order["type"] == "complete":
                asked.append(order["choice"]["runtime"])
                piece = {"id": order["id"], "status": status, "data": [error], "last": True}
                worker.send(json.dumps({"type": "piece", **piece}))

    url, headers = f"ws://127.0.0.1:{app.hub.port}/v1/worker", {"Authorization": f"Bearer {token}"}
    with connect(url, additional_headers=headers, proxy=None) as worker:
        worker.send(json.dumps({"type": "status", "version": 1, "report": {"offers": offers}}))
        until(lambda: app.machines()[0]["offers"])
        threading.Thread(target=answer, daemon=True).start()
        yield asked


@pytest.mark.parametrize(
    ("refusal", "status", "tried", "counted"),
    [
        ((429, "busy", "No slot came free."), 429, "a", {}),
        ((503, "unavailable", "The machine has too many completions waiting."), 503, "a", {}),
        ((502, "machine_lost", "The machine went away."), 200, "a", {"hosted": 1}),
        ((502, "connection", "The provider is down."), 502, "abc", {}),
    ],
)
def test_a_refusal_holds_for_the_whole_machine(tmp_path, server, refusal, status, tried, counted):
    server.otherwise = "Hosted."
    with Hub(tmp_path / "hub") as hub:
        house = server.provider("house", pricing={"input": 1, "output": 1})
        hub.configure(registry={"customProviders": [house]})
        app = hub.start().app("Shop", "--monthly-budget", 5)
        with refusing_machine(app, *refusal) as asked:
            body = {"messages": [{"role": "user", "content": "Hi"}], "user": "ann"}
            headers = {"Soba-Accept": "local hosted"}
            answer = app.http.post("/v1/chat/completions", json=body, headers=headers)
    assert (answer.status_code, "".join(asked)) == (status, tried)
    assert len(server.requests) == counted.get("hosted", 0)
    with contextlib.closing(sqlite3.connect(hub.home / ".soba/hub.db")) as database:
        assert dict(database.execute("SELECT cost_class, requests FROM spending")) == counted
