"""A hosted run has the same life cycle as a local one."""

import contextlib
import json
import sqlite3
from datetime import datetime

import pytest

from support.command import of_type
from support.hub import Hub, until
from support.long_session import emit, is_summary
from support.script import Turn, call


@pytest.fixture
def app(tmp_path, storage, server):
    with Hub(tmp_path / "hub", **storage) as hub:
        house = server.provider("house", contextWindow=16_000, pricing={"input": 1, "output": 1})
        hub.configure(registry={"customProviders": [house]})
        yield hub.start().app("Shop", "--monthly-budget", 5)


def test_it_recalls_what_compaction_removed_even_in_a_later_run(app, server):
    early = emit(6000, 0).splitlines()[20]
    steps = [*(call("emit", size=6000, seed=seed) for seed in range(8)), "One."]
    steps += [call("recall", query=early), "Two."]
    server.otherwise = lambda body: "Notes." if is_summary(body) else steps.pop(0)
    events = []
    first = app.run(accept=["hosted"], tools=[emit], on_event=events.append)
    assert first.text == "One." and of_type(events, "compaction_finished")
    assert early not in json.dumps(server.last)
    for body in server.requests:
        offered = [tool["function"]["name"] for tool in body.get("tools", ())]
        assert ("recall" in offered) == ("recall" in json.dumps(body["messages"]))
    assert app.run(accept=["hosted"], tools=[emit], session=first.session_id).text == "Two."
    assert early in server.tool_results()[-1]
    assert all(datetime.fromisoformat(event.time).tzinfo for event in events)


@pytest.mark.slow
def test_an_apps_tool_may_have_a_built_ins_name(app, server):
    def search(product: str):
        """Search the shop."""
        return f"We stock {product}."

    server.play(call("search", product="tea"), "Yes.")
    assert app.run(accept=["hosted"], tools=[search]).text == "Yes."
    assert server.tool_results() == ["We stock tea."]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_a_damaged_session_ends_no_other_run(app, server):
    server.play("One.", Turn("Partly", ending="hang"))
    damaged = app.run(accept=["hosted"]).session_id
    with contextlib.closing(sqlite3.connect(app.hub.home / ".soba/hub.db")) as db, db:
        db.execute("UPDATE sessions SET history = ?", (b'{"messages": [{"type": "future"}]}',))
    healthy = app.start(accept=["hosted"]).json()["id"]
    until(lambda: len(server.requests) == 2)
    app.start(accept=["hosted"], session=damaged)
    log = app.hub.home / "log"
    until(lambda: "ValidationError" in log.read_text())
    assert not app.state(healthy).get("result")
    app.http.post(f"/v1/runs/{healthy}/cancel")
    assert app.events(healthy)[-1]["result"]["status"] == "cancelled"
    log.write_text("")  # the fixture takes anything there for a failure
