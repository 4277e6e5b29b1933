"""`soba.Hub` against a real hub and worker."""

import asyncio
import datetime
import subprocess
import sys

import pytest

import soba
from support.hub import Hub, until
from support.script import Call, Turn, call
from support.stand_in_worker import FINISHED, StandInWorker

on_sqlite = pytest.mark.parametrize("storage", ["sqlite"], indirect=True)


@pytest.mark.slow
@on_sqlite
def test_a_run_is_started_here_and_finished_by_whoever_attaches(hub, machine, monkeypatch):
    app, asked = hub.app(), []
    monkeypatch.setenv("SOBA_HUB_URL", hub.url)
    monkeypatch.setenv("SOBA_HUB_KEY", app.key)
    client = soba.Hub()

    def find(order: int):
        """Find an order."""
        asked.append(order)
        return f"Order {order} has shipped."

    for user in ("team/é ?#%", "..", "x/link"):
        assert client.link(user).url.startswith(hub.url) and client.machines(user) == []
    assert client.route(user="ann").choices == ()
    with pytest.raises(soba.NoRuntime):
        client.start("Hello", user="ann")
    machine.pair(app)
    until(lambda: client.machines("ann")[0].offers)
    assert client.route(user="ann", tools=[find]).choices[0].machine == machine.id

    same_id = [Call("find", f'{{"order": {n}}}', "call_x") for n in (1, 2)]
    machine.server.play(*same_id, call("find", order=3), "All shipped.")
    run = client.start("Where?", user="ann", tools=[find], metadata={"ticket": "7"})
    assert (run.state, run.metadata) == ("queued", {"ticket": "7"})
    (first,) = until(lambda: client.runs("ann")[0].pending_calls)
    answer = {"call_id": first.call_id, "text": "From elsewhere."}
    app.http.post(f"/v1/runs/{run.id}/tool-results", json=answer)
    until(lambda: [c for c in client.runs("ann")[0].pending_calls if c.arguments == {"order": 2}])

    def leave(event):
        if event.type == "tool_requested":
            raise LookupError

    async def leave_by_cancelling():
        seen, reached = [], asyncio.Event()

        async def on_event(event):
            seen.append(event.type)
            if seen.count("tool_requested") == 2:
                reached.set()

        task = asyncio.create_task(client.aattach(run.id, on_event=on_event))
        await reached.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and "run_finished" not in seen
        assert client.runs(state="running") == await asyncio.to_thread(client.runs, "ann")
        with pytest.raises(soba.ConfigError, match="aattach"):
            client.attach(run.id)

    with pytest.raises(LookupError):
        client.attach(run.id, on_event=leave)
    asyncio.run(leave_by_cancelling())
    assert not asked and app.state(run.id)["waiting_for"] == "tool"

    events = []
    result = client.attach(run.id, tools=[find], on_event=events.append)
    assert (result.status, result.text, asked) == ("completed", "All shipped.", [2, 3])
    assert machine.server.tool_results()[0] == "From elsewhere."
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert client.attach(run.id, tools=[find]) == result and asked == [2, 3]
    program = f"import soba; print(soba.Hub().attach({run.id!r}).text)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"All shipped.\n"
    (day,) = client.usage("ann", until=datetime.datetime.now())
    assert (day.requests, day.input_tokens, day.cost) == (4, result.usage.input_tokens, 0)

    machine.server.play(Turn("Partly", ending="hang"))
    second = client.start("Again", user="ann", session=run.session_id).id

    def delete(event):
        if event.type == "text_delta":
            app.http.delete(f"/v1/runs/{second}")

    assert client.attach(second, on_event=delete).status == "cancelled"
    assert [one.id for one in client.runs(limit=1, after=second)] == [run.id]
    for run_id, message in ((second, "deleted"), ("run_0", "no such run")):
        with pytest.raises(soba.SessionError, match=message):
            client.attach(run_id)
    with pytest.raises(soba.ConfigError, match="key"):
        soba.Hub(key="wrong").runs()
    with pytest.raises(soba.ConfigError, match="`state`"):
        client.runs(state="done")


@pytest.mark.slow
def test_runs_are_listed_in_stable_pages(hub):
    app = hub.app("Shop", "--rate-limit", 100_000)
    client = soba.Hub(hub.url, app.key)

    def listed(**params):
        page = app.http.get("/v1/runs", params=params).json()
        return [run["id"] for run in page["data"]], page["has_more"]

    with StandInWorker(app, "ann") as worker, StandInWorker(app, "bob") as other:
        done = other.start_run(hub)
        other.send(FINISHED)
        running = worker.start_run(hub)
        queued = [app.start().json()["id"] for _ in range(105)][::-1]
        assert listed(user="ann") == (queued[:20], True)
        newer = app.start().json()["id"]
        app.http.delete(f"/v1/runs/{queued[19]}")
        assert listed(user="ann", after=queued[19], limit=100) == ([*queued[20:], running], False)
        assert listed(state="running") == ([running], False)
        assert listed(user="ann", state="cancelled") == ([queued[19]], False)
        assert listed(state="completed") == listed(user="bob", state="") == ([done], False)
        assert listed(state="queued", after=queued[18], limit=1) == ([queued[20]], True)
        assert [run.id for run in client.runs(limit=500)] == [newer, *queued, running, done]
        assert len(client.runs("ann", limit=101)) == 101
    for query in ("user=", "usr=ann", "user=a&user=b", "limit=0", "limit=101", "after=run_0"):
        assert app.http.get(f"/v1/runs?{query}").status_code == 400, query
    stranger = hub.app("Other").http
    assert stranger.get("/v1/runs").json() == {"data": [], "has_more": False}
    assert stranger.get("/v1/runs", params={"after": done}).status_code == 400


def test_mistakes_are_refused_before_any_request():
    with pytest.raises(soba.ConfigError, match="SOBA_HUB_URL"):
        soba.Hub()
    with pytest.raises(soba.ConfigError, match="SOBA_HUB_KEY"):
        soba.Hub("http://127.0.0.1:1")
    client = soba.Hub("http://127.0.0.1:1", "key")
    for keywords in ({"on_event": print}, {"hub": False}, {"workspace": "x"}, {"metadata": [1]}):
        with pytest.raises(soba.ConfigError, match=next(iter(keywords))):
            client.start("Hello", **keywords)
    with pytest.raises(soba.ConfigError, match="empty"):
        client.start(" ")
    for user in ("", None):
        with pytest.raises(soba.ConfigError, match="`user`"):
            client.link(user)
    with pytest.raises(soba.ConfigError, match="`run_id` must be a string, not dict"):
        client.attach({"id": "run_0"})


@pytest.mark.slow
def test_an_older_hub_serves_a_plain_run_and_is_named_for_what_it_lacks(
    tmp_path, machine, old_release
):
    with Hub(tmp_path / "hub") as hub:
        hub.variables = machine.variables = old_release
        app = hub.start().app()
        machine.pair(app).server.play("Hello.")
        client = soba.Hub(hub.url, app.key)
        assert client.attach(client.start("Hi", user="ann").id).text == "Hello."
        for name, attempt in {
            "system": lambda: app.run(system="Be brief."),
            "output": lambda: app.run(output=list[int]),
            "vision": lambda: app.run(needs=["vision"]),
            "runs": client.runs,
            "usage": client.usage,
        }.items():
            with pytest.raises(soba.ConfigError, match=f"older Soba, without `{name}`"):
                attempt()
