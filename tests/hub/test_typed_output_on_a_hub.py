"""Typed output through a hub: on a machine, hosted, and with schemas that are bad or too costly."""

import datetime
import json

import pydantic
import pytest

from support.hub import until
from support.stand_in_worker import FINISHED, OFFER, StandInWorker

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("storage", ["sqlite"], indirect=True)]


class Invoice(pydantic.BaseModel):
    due: datetime.date

    @pydantic.field_validator("due")
    @classmethod
    def is_recent(cls, due):
        assert due.year > 2000, "too old"
        return due


def test_the_client_gets_its_type_and_http_gets_json(hub, machine, server):
    machine.pair(app := hub.app("Shop", "--monthly-budget", "9"))
    for model, accept in ((machine.server, ["local"]), (server, ["hosted"])):
        model.play('{"due": "soon"}', '{"due": "2026-01-02"}', '{"due": "1900-01-02"}', "null")
        events = []
        result = app.run(output=Invoice, accept=accept, on_event=events.append)
        assert result.output == Invoice(due="2026-01-02") == events[-1].result.output, result.error
        assert "is not a 'date'" in json.dumps(model.last)
        assert app.state(events[-1].run_id)["result"]["output"] == {"due": "2026-01-02"}

        refused = app.run(output=Invoice, accept=accept, on_event=events.append)
        assert (refused.status, refused.error.code) == ("failed", "invalid_output")
        assert refused.output is None and "too old" in refused.error.message
        assert events[-1].result == refused

        nothing = app.run(output=Invoice | None, accept=accept)
        assert (nothing.status, nothing.output) == ("completed", None)


def test_a_bad_schema_is_refused_and_a_costly_one_stops_only_its_own_run(hub, machine, server):
    machine.pair(app := hub.app("Shop", "--monthly-budget", "9"))
    server.routes["/schema"] = {}
    for schema, cause in [
        ({"type": "obj"}, "invalid at $.type"),
        ({"$ref": f"{server.origin}/schema"}, "not inside it"),
        ({"allOf": [{"$ref": "#"}]}, "leads back to itself"),
        ({"title": "x" * 70_000}, "the limit is 65,536"),
    ]:
        response = app.start(output_schema=schema)
        assert response.status_code == 400 and cause in response.text
    assert "/schema" not in [request.path for request in server.received]

    machine.server.play(json.dumps("a" * 60 + "!"))
    backtracking = app.start(output_schema={"pattern": "^(a+)+$"}).json()["id"]
    twice = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    server.play("1")
    schema = {"$ref": "#/$defs/0", "$defs": twice | {"60": {}}}
    doubling = app.start(output_schema=schema, accept=["hosted"]).json()["id"]
    until(lambda: server.requests and machine.server.requests)
    for run in (backtracking, doubling):
        error = app.ended(run)["result"]["error"]
        assert error["code"] == "invalid_output" and "Simplify" in error["message"]
    machine.server.play("Hello")
    assert app.run().text == "Hello"


def test_a_worker_that_ignores_the_schema_does_not_complete_the_run(hub, monkeypatch):
    monkeypatch.setitem(OFFER, "features", ["output_schema"])
    with StandInWorker(app := hub.app(), "ann") as worker:
        worker.connect(hub)
        until(lambda: [one for one in app.machines() if one["offers"]])
        worker.run = app.start(output_schema={}).json()["id"]
        worker.receive("start")
        worker.send({"type": "run_started"}, FINISHED)
        result = app.ended(worker.run)["result"]
    assert (result["status"], result["error"]["code"]) == ("failed", "invalid_output")
