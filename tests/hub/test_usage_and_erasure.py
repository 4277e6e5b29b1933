"""Usage by day, and erasing a run or a user."""

import json
from urllib.parse import quote

import httpx2
import pytest

from support.hub import until
from support.script import Turn, call
from support.stand_in_worker import FINISHED, StandInWorker, StreamReader, deltas

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)


def usage(app, **params):
    rows = app.http.get("/v1/usage", params=params).json()["data"]
    return {row["cost_class"]: row for row in rows}


def figures(row):
    return row["requests"], row["input_tokens"], row["output_tokens"], row["cost"]


def complete(app, cost_class, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "user": "ann", **fields}
    answer = app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": cost_class})
    assert answer.status_code == 200, answer.text


def reply(text="Done."):
    return Turn(text, input_tokens=900, output_tokens=100)


def test_usage_counts_runs_and_completions_everywhere(hub, server, machine):
    app = hub.app("Shop", "--monthly-budget", 5)
    machine.pair(app, "--runtime", "lab", "--runtime", "paid", "--monthly-budget", 5)
    server.otherwise = machine.server.otherwise = lambda body: reply()
    for cost_class in ("local", "own-key", "hosted"):
        assert app.run(accept=[cost_class], max_cost=1).text == "Done."
        complete(app, cost_class)
        complete(app, cost_class, stream=True)
    app.run(user="bob", accept=["hosted"])
    until(lambda: sum(row["requests"] for row in usage(app).values()) == 10)
    rows = usage(app, user="ann")
    assert {name: figures(row) for name, row in rows.items()} == {
        "local": (3, 2700, 300, 0),
        "own-key": (3, 2700, 300, 0.003),
        "hosted": (3, 2700, 300, 0.003),
    }
    assert all(row["model"] and not row["cost_estimated"] for row in rows.values())
    assert figures(usage(app)["hosted"]) == (4, 3600, 400, 0.004)

    server.play(Turn("Partly", ending="hang"))
    cut = app.start(user="cy", accept=["hosted"]).json()["id"]
    with StreamReader(app, cut) as reader:
        reader.read_until("Partly")
    app.http.delete(f"/v1/runs/{cut}")
    estimate = until(lambda: usage(app, user="cy"))["hosted"]
    assert estimate["cost_estimated"] and estimate["cost"] > 0 and estimate["input_tokens"]
    assert hub.manage("app", "list")[0]["spent"] == pytest.approx(usage(app)["hosted"]["cost"])

    day = estimate["day"]
    assert usage(app, since=day, until=day) == usage(app)
    assert usage(app, until="2020-01-01") == usage(hub.app("Other"), user="ann") == {}
    for query in ("since=2020-01-01", "since=9999-01-01", "until=soon", "user=", "users=ann"):
        assert app.http.get(f"/v1/usage?{query}").status_code == 400, query


@on_sqlite
def test_an_older_workers_completion_has_a_cost_and_no_tokens(hub, machine, old_release):
    app, machine.variables = hub.app(), old_release
    machine.pair(app, "--runtime", "lab", "--runtime", "paid", "--monthly-budget", 5)
    machine.server.play(reply())
    complete(app, "own-key")
    row = until(lambda: usage(app))["own-key"]
    assert (row["cost"], row["requests_without_tokens"]) == (0.001, 1)


def test_an_erased_run_stops_and_only_its_spending_comes_back(hub):
    app, headers = hub.app(), {"Idempotency-Key": "once"}
    body = {"prompt": "zebra " * 5000, "user": "ann", "metadata": {"zebra": "zebra"}}
    with StandInWorker(app, "ann") as worker:
        run = worker.start_run(hub)
        asking = {"type": "tool_requested", "call_id": "a", "name": "f", "arguments": {"zebra": 1}}
        worker.send(asking, {"type": "usage", "usage": {"input_tokens": 5}, "cost": 0.25})
        app.http.post(f"/v1/runs/{run}/tool-results", json={"call_id": "a", "text": "zebra"})
        assert hub.app("Other").http.delete(f"/v1/runs/{run}").status_code == 404
        assert b"zebra" in hub.stored()
        with StreamReader(app, run) as reader:
            worker.post(len(worker.events), previews := deltas("zebra"))
            worker.events += previews
            reader.read_until("zebra")
            assert app.http.delete(f"/v1/runs/{run}").status_code == 204
            assert b"zebra" not in hub.stored()
            assert reader.read_to_end()[-1]["result"]["status"] == "cancelled"
        assert worker.receive("cancel")["run"] == run
        late = {"type": "usage", "usage": {"input_tokens": 7}, "cost": None}
        worker.events += [late, FINISHED | {"result": {"status": "completed", "text": "zebra"}}]
        while not worker.send()["over"]:
            pass

        queued = app.http.post("/v1/runs", json=body, headers=headers).json()["id"]
        for _ in range(2):
            assert app.http.delete(f"/v1/runs/{queued}").status_code == 204
        assert app.http.post("/v1/runs", json=body, headers=headers).status_code == 410
    for erased in (run, queued):
        state = app.state(erased)
        assert (state["state"], state["result"], state["metadata"]) == ("cancelled", None, {})
        assert state["content_deleted"]
        assert app.http.get(f"/v1/runs/{erased}/events").status_code == 410
    assert b"zebra" not in hub.stored()
    row = usage(app, user="ann")["local"]
    assert figures(row) == (2, 12, 0, None) and row["known_cost"] == 0.25


def test_a_hosted_session_forgets_an_erased_run_even_during_the_next(hub, server):
    app = hub.app("Shop", "--monthly-budget", 5)
    server.play("Kept.", "A zebra.")
    session = app.run("First", accept=["hosted"]).session_id
    erased = app.start("zebra?", accept=["hosted"], session=session).json()["id"]
    app.ended(erased)

    def erase():
        """Erase the earlier run."""
        return app.http.delete(f"/v1/runs/{erased}").status_code

    server.play(call("erase"), "Third.", "Fourth.")
    assert app.run(accept=["hosted"], session=session, tools=[erase]).text == "Third."
    assert b"zebra" not in hub.stored()
    assert app.run(accept=["hosted"], session=session).text == "Fourth."
    sent = json.dumps(server.last)
    assert "zebra" not in sent and "Kept." in sent and "Third." in sent


def test_erasing_a_user_keeps_the_budget_and_spares_everyone_else(hub, server):
    app = hub.app("Shop", "--monthly-budget", 5, "--user-budget", 0.01)
    other, user = hub.app("Other", "--monthly-budget", 5), "ann/machines"
    server.play("Kept.", "Kept.", Turn("zebra", input_tokens=10_000))
    spared = [
        (one, one.start(user=name, accept=["hosted"]).json()["id"])
        for one, name in ((app, "ann"), (other, user))
    ]
    for one, run in spared:
        one.ended(run)
    session = app.run("zebra", user=user, accept=["hosted"]).session_id
    link = app.link(user)
    with StandInWorker(app, user) as worker, httpx2.Client(trust_env=False) as browser:
        browser.get(app.link(user)["url"])
        worker.start_run(hub)
        for _ in range(45):
            app.start("zebra", user=user)
        assert "zebra" in browser.get(hub.url, follow_redirects=True).text

        assert app.http.delete(f"/v1/users/{user}").status_code == 405
        assert app.http.delete("/v1/users/").status_code == 400
        assert app.http.delete("/v1/users/ann%0A").status_code == 404
        assert app.http.delete(f"/v1/users/{quote(user, safe='')}").status_code == 204
        assert b"zebra" not in hub.stored()
        assert browser.get(hub.url, follow_redirects=True).status_code == 401
    assert app.machines(user) == []
    assert app.http.post("/v1/pair", json={"code": link["code"], "name": "x"}).status_code == 403
    runs = app.http.get("/v1/runs", params={"user": user, "limit": 100}).json()["data"]
    assert len(runs) == 47 and all(run["content_deleted"] for run in runs)
    assert app.start(user=user, accept=["hosted"], session=session).status_code == 404
    assert "user has no budget left" in app.start(user=user, accept=["hosted"]).text
    assert usage(app, user=user)["hosted"]["cost"] == 0.01001
    assert [one.state(run)["result"]["text"] for one, run in spared] == ["Kept."] * 2


@on_sqlite
def test_erasing_a_hosted_run_while_it_reads_its_files_is_no_fault(hub, server):
    app, files = hub.app("Shop", "--monthly-budget", 5), {f"{n}.txt": "YQ==" for n in range(40)}
    server.otherwise = "Done."
    for _ in range(3):
        run = app.start(accept=["hosted"], files=files).json()["id"]
        assert app.http.delete(f"/v1/runs/{run}").status_code == 204
    assert app.run(accept=["hosted"]).text == "Done."
    assert "fault" not in (hub.home / "log").read_text()


@on_sqlite
def test_a_machine_reports_spending_of_less_than_a_cent(hub, machine):
    machine.pair(app := hub.app(), "--runtime", "paid", "--monthly-budget", 5)
    machine.server.play(reply())
    app.run(accept=["own-key"], max_cost=1)
    assert until(lambda: app.machines()[0]["grant"]["spent"]) == 0.001
