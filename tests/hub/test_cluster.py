"""Several replicas as one hub, on real PostgreSQL and NATS servers."""

import contextlib
import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from support.cable import Cable
from support.hub import App, Hub, Machine, until
from support.script import Raw, Turn, bash, call
from support.servers import Nats, Postgres, query

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

HOSTED = {"accept": ["hosted"]}
NOTE = {"tools": [{"name": "note"}]}


@pytest.fixture
def replicas(tmp_path, server, cluster):
    """Starts them all at once, on an empty database unless one is given."""
    with contextlib.ExitStack() as stack:

        def start(count, *flags, database=None, nats=None):
            database, hubs = database or cluster[0].database(), []
            for number in range(count):
                hub = Hub(tmp_path / f"hub{number}", database, nats or cluster[1].url)
                house = server.provider("house", pricing={"input": 1, "output": 1})
                stack.enter_context(hub).configure(registry={"customProviders": [house]})
                hubs.append(hub.begin("--grace-seconds", "5", *flags))
            return [hub.ready() for hub in hubs]

        yield start


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "machine") as party:
        yield party


def through(hubs, *flags):
    first = hubs[0].app("Shop", *flags)
    return [App(hub, first.id, first.key) for hub in hubs]


def ask(app, text="Hi", **fields):
    body = {"messages": [{"role": "user", "content": text}], "user": "ann", **fields}
    return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": "local hosted"})


def ending(app, run):
    (result,) = [event["result"] for event in app.events(run) if event["type"] == "run_finished"]
    return result["error"]["code"] if result.get("error") else result["status"]


def waiting_call(app, run):
    with app.http.stream("GET", f"/v1/runs/{run}/events") as stream:
        line = next(line for line in stream.iter_lines() if '"tool_requested"' in line)
    return {"call_id": json.loads(line[6:])["call_id"], "text": "Noted."}


def test_the_app_the_worker_and_the_owner_each_on_a_replica(replicas, machine):
    def note():
        """Take a note."""
        return "y" * 10_000

    app, beside, third = through(hubs := replicas(3))
    model = machine.pair(beside).server
    model.play([bash("echo made > a.txt"), call("note")], "Done.")
    assert app.run(tools=[note]).changed == ("a.txt",)

    # Each is several NATS messages, and the last has many pieces.
    model.play("é" * 1_500_000, Turn("word " * 2000))
    padded = "x" + " " * 5_000_000  # as many letters would exceed the window
    assert ask(app, padded).json()["choices"][0]["message"]["content"] == "é" * 1_500_000
    assert model.last["messages"][0]["content"] == padded
    *lines, done = ask(app, stream=True).text.removeprefix("data: ").split("\n\ndata: ")
    deltas = [json.loads(line)["choices"][0]["delta"] for line in lines]
    assert ("".join(d.get("content") or "" for d in deltas), done) == ("word " * 2000, "[DONE]\n\n")

    owner = httpx2.Client(base_url=hubs[2].url, trust_env=False, follow_redirects=True)
    page = owner.get(httpx2.URL(app.link()["url"]).path).text
    form = {"token": re.search(r'name="token" value="(\w+)"', page)[1]}
    owner.post(f"/machines/{machine.id}/runtimes/lab", data=form | {"model": "other"})
    until(lambda: app.machines()[0]["offers"][0]["default_model"] == "other")
    model.play(Turn("Partly", ending="hang"))
    run = app.start().json()["id"]
    until(lambda: third.state(run)["state"] == "running")
    owner.post(f"/runs/{run}/cancel", data=form)
    assert ending(app, run) == "cancelled"
    owner.post(f"/machines/{machine.id}/revoke", data=form)
    until(lambda: "has revoked" in (machine.home / "log").read_text())


def test_keys_limits_and_budgets_hold_across_replicas(replicas, server):
    apps = through(hubs := replicas(3), "--monthly-budget", 1)
    server.otherwise = lambda body: Turn("Hello.", input_tokens=400_000)
    with ThreadPoolExecutor(12) as pool:
        body, once = {"prompt": "Hi", **HOSTED}, {"Idempotency-Key": "one"}
        sent = pool.map(lambda app: app.http.post("/v1/runs", json=body, headers=once), apps * 4)
        (run,) = {answer.json()["id"] for answer in sent}
        assert (ending(apps[1], run), len(server.requests)) == ("completed", 1)

        # A run that waits for its app finds, when it goes on, what the others have spent.
        server.play(Turn(calls=[call("note")], input_tokens=1))
        run = apps[0].start(**HOSTED, **NOTE).json()["id"]
        result = waiting_call(apps[1], run)
        assert [ask(app).status_code for app in apps] == [200, 200, 409]
        apps[2].http.post(f"/v1/runs/{run}/tool-results", json=result)
        assert (ending(apps[0], run), len(server.requests)) == ("budget", 4)

        few = through(hubs, "--rate-limit", 10)
        while True:  # until all fall within one minute
            minutes, answers = {time.time() // 60}, []
            answers += pool.map(lambda app: app.http.get("/v1/models").status_code, few * 8)
            if len(minutes | {time.time() // 60}) == 1:
                break
            few = through(hubs, "--rate-limit", 10)
        assert sorted(answers) == [200] * 10 + [429] * 14
    hubs[0].manage("key", "revoke", hubs[0].manage("key", "list", apps[0].id)[0]["id"])
    assert {app.http.get("/v1/models").status_code for app in apps} == {401}


def test_a_frozen_replica_loses_its_runs_and_cannot_write(replicas, server, machine):
    app, other = through((hubs := replicas(2)), "--monthly-budget", 1)
    frozen, cable, go = hubs[0].process, Cable(hubs[0].port), threading.Event()
    machine.pair(other, url=cable.url)
    machine.server.play(bash("echo once >> ledger; until test -e go; do sleep 0.02; done"), "Done.")
    server.play(lambda body: go.wait() and call("note"))
    hubs[1].kill()  # so that the first claims the hosted run
    hosted, local = app.start(**HOSTED, **NOTE).json()["id"], app.start().json()["id"]
    until(lambda: server.requests and (machine.folder / "ledger").exists())
    hubs[1].start("--grace-seconds", "5")
    frozen.send_signal(signal.SIGSTOP)
    try:
        cable.ports[:] = [hubs[1].port]
        cable.cut()
        (machine.folder / "go").touch()
        assert (ending(other, local), ending(other, hosted)) == ("completed", "hub_lost")
        before = other.events(hosted)
        go.set()
    finally:
        frozen.send_signal(signal.SIGCONT)
    until(lambda: "soba_workers 0" in app.http.get("/metrics").text)
    assert other.machines()[0]["online"]
    hubs[0].process.terminate()
    hubs[0].process.communicate()
    assert other.events(hosted) == before and len(server.requests) == 1
    assert (machine.folder / "ledger").read_text() == "once\n"


def test_outages_delay_runs_and_never_shorten_a_completion(replicas, machine):
    with Postgres() as postgres, Nats() as nats:
        app, beside = through(hubs := replicas(2, database=postgres.database(), nats=nats.url))
        model, resumed = machine.pair(beside).server, threading.Event()

        def pieces():
            content, end = model.wire.stream(Turn("One two three four five six."))
            yield from content[:2]
            nats.kill()
            yield content[2]
            resumed.wait()
            yield from content[3:] + end

        def restore():
            until(lambda: nats.process.poll() is not None)
            until(lambda: beside.http.get("/readyz").json()["status"] == "degraded")
            nats.start()
            until(
                lambda: all(a.http.get("/readyz").json()["status"] == "ok" for a in (app, beside))
            )
            resumed.set()

        model.play(Raw(pieces()))
        (restoring := threading.Thread(target=restore)).start()
        text = ask(app, stream=True).text
        restoring.join()
        assert "machine_lost" in text and "[DONE]" not in text

        nats.kill()
        model.play(
            call("note"), bash("touch begun; until test -e go; do sleep 0.02; done"), "Done."
        )
        run = app.start(**NOTE).json()["id"]
        app.http.post(f"/v1/runs/{run}/tool-results", json=waiting_call(app, run))
        until((machine.folder / "begun").exists)
        postgres.kill()
        refused = app.start()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [app.http.get(path).status_code for path in ("/readyz", "/healthz")] == [503, 200]
        (machine.folder / "go").touch()
        until(lambda: len(model.requests) == 4)
        postgres.start()
        assert ending(app, run) == "completed"
        for hub in hubs:
            hub.process.terminate()
            assert hub.process.wait() == 0


def test_a_replica_that_alone_loses_the_database_lets_go(replicas, cluster, machine):
    database, line = cluster[0].database(), Cable(cluster[0].port)
    (alone,) = replicas(1, database=database.replace(str(cluster[0].port), str(line.port)))
    with Hub(alone.home.with_name("other"), database, cluster[1].url) as other:
        app, front = other.start().app(), Cable(alone.port)
        machine.pair(app, url=front.url).server.otherwise = "Served."
        front.ports[:], line.ports[:] = [other.port], [9]
        line.cut()
        assert app.run().text == "Served."


def test_a_long_outage_of_nats_is_recovered_from(replicas, machine):
    with Nats() as nats:
        app, beside = through(replicas(2, nats=nats.url))
        machine.pair(beside).server.otherwise = "Served."
        nats.kill()
        assert ask(app).json()["error"]["code"] == "machine_lost"
        time.sleep(3)  # by when each replica has given up its client for a new one
        nats.start()
        until(lambda: all('"ok"' in one.http.get("/readyz").text for one in (app, beside)))
        assert "Served." in ask(app).text


def test_a_machine_on_a_draining_replica_asks_for_a_wait(replicas, machine):
    draining, healthy = through(
        hubs := replicas(2, "--drain-seconds", "60"), "--rate-limit", 10_000
    )
    model = machine.pair(draining).server
    model.play(Turn("Slowly", ending="hang"))
    model.otherwise = "Served."
    body = {"messages": [{"role": "user", "content": "Hi"}], "user": "ann", "stream": True}
    with healthy.http.stream("POST", "/v1/chat/completions", json=body):
        hubs[0].process.terminate()
        refused = until(lambda: (answer := ask(healthy)).status_code == 503 and answer)
    assert refused.headers["retry-after"] == "5"


def test_replicas_with_no_nats_say_so(tmp_path, cluster, machine):
    database = cluster[0].database()
    with Hub(tmp_path / "one", database) as one, Hub(tmp_path / "two", database) as two:
        app, beside = through([one.start(), two.start()])
        machine.pair(beside)
        assert "no way to the machine" in ask(app).text
        assert "--nats" in (two.home / "log").read_text()


def test_a_drain_finishes_hosted_work_and_hands_over_its_machines(replicas, server, machine):
    app, other = through((hubs := replicas(2, "--drain-seconds", "8")), "--monthly-budget", 1)
    cable, go = Cable(hubs[0].port), threading.Event()
    machine.pair(other, url=cable.url).server.otherwise = "Local."
    hubs[1].kill()
    server.play(lambda body: go.wait() and "In time.", Turn("Too slow", ending="hang"))
    runs = []
    for count in (1, 2):
        runs.append(app.start(**HOSTED).json()["id"])
        until(lambda count=count: len(server.requests) == count)
    cable.ports[:] = [hubs[1].start().port]
    hubs[0].process.terminate()
    until(lambda: app.http.get("/readyz").status_code == 503)
    go.set()
    while hubs[0].process.poll() is None:
        assert other.run().text == "Local."
    assert (hubs[0].process.returncode, other.run().text) == (0, "Local.")
    assert [ending(other, run) for run in runs] == ["completed", "hub_lost"]


def test_a_sqlite_hub_moves_whole(tmp_path, cluster, machine):
    address = cluster[0].database()
    with Hub(tmp_path / "hub") as hub:

        def refusal(*flags):
            done = hub.command("soba", "hub", *flags, check=False)
            assert done.returncode == 2 and "hunter2" not in done.stderr
            return done.stderr

        assert "There is no hub" in refusal("move", "--to", address)
        app, events = hub.start().app(), []
        machine.pair(app).server.play("First.", "Second.")
        first = app.run(on_event=events.append, files={"a.txt": b"text"}, keep_files=True)
        before = app.events(events[0].run_id)
        usage = app.http.get("/v1/usage").json()["data"]
        assert "Stop the hub first" in refusal("move", "--to", address)
        hub.kill()
        assert hub.manage("move", "--to", address)["events"] == len(before)
        assert "holds a hub already" in refusal("move", "--to", address)
        assert "needs a postgresql://" in refusal("serve", "--nats", cluster[1].url)
        assert "Cannot open" in refusal("serve", "--database", "postgres://a:hunter2@127.0.0.1:9/a")

        assert "%40" in refusal("serve", "--database", "postgres://a:b@hunter2@127.0.0.1/a")
        hub.database = address
        assert "holds a hub already" in refusal("move")
        assert "Cannot reach NATS" in refusal(
            "serve", "--port", 0, "--nats", "nats://a:hunter2@127.0.0.1:9"
        )
        hub.start()
        assert app.events(events[0].run_id) == before
        assert first.read_file("a.txt") == b"text"
        assert usage and app.http.get("/v1/usage").json()["data"] == usage
        until(lambda: app.machines()[0]["online"])  # its pauses grew while the hub was down
        assert app.run(session=first.session_id).text == "Second."
        assert query(address, "SELECT count(*) FROM runs") == [(2,)]
