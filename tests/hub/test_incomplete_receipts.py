"""Runs whose machines sleep, lose the hub, are killed or are revoked."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import soba
from soba.client import session as client_session
from soba.core.results import ReceiptCheck
from support import claude_code, codex
from support.cable import Cable
from support.hub import Hub, Machine, until
from support.pages import page_text
from support.script import Fail, Turn, bash, call
from support.stand_in_worker import StandInWorker, deltas

pytestmark = pytest.mark.slow

PAID = ("--runtime", "paid", "--monthly-budget", 5)
CHECK = "sh -c 'exit 3'"


class Held:
    """A step of the script that the model server takes only once it is released."""

    def __init__(self, step):
        self.step, self.reached, self.released = step, threading.Event(), threading.Event()

    def __call__(self, body):
        self.reached.set()
        self.released.wait()
        return self.step


class Line(Cable):
    """A cable that can stay unplugged."""

    plugged = True

    def unplug(self):
        self.plugged = False
        self.cut()

    def join(self, near):
        return super().join(near) if self.plugged else near.close()


def released(party, variables):
    class Released(party):
        @property
        def env(self):
            return super().env | variables

    return Released


@pytest.fixture(params=["this-worker", "released-worker"])
def any_machine(request, tmp_path):
    kind = Machine
    if request.param == "released-worker":
        kind = released(Machine, request.getfixturevalue("old_release"))
    with kind(tmp_path / "machine") as party:
        yield party


def write(path, **tokens):
    return Turn(f"Writing {path}.", [call("write", path=path, content="text\n")], **tokens)


def result_of(app, run):
    return until(lambda: app.state(run)["result"])


def completed_receipt(app, run):
    until(lambda: result_of(app, run)["receipt_complete"])
    return result_of(app, run)


def wait_for_event(app, run, kind, count=1):
    with app.http.stream("GET", f"/v1/runs/{run}/events") as response:
        for line in response.iter_lines():
            count -= line.startswith("data: ") and json.loads(line[6:])["type"] == kind
            if not count:
                return
    pytest.fail(f"The run ended with no {kind}.")


def wait_until_idle(machine):
    until(lambda: not list(machine.home.glob(".soba/worker/*/runs/*")))


def go_offline(app, line):
    line.unplug()
    until(lambda: not app.machines()[0]["online"])


def spending(hub):
    url = hub.database or f"sqlite:///{hub.home}/.soba/hub.db"
    engine = sa.create_engine(url.replace("postgresql://", "postgresql+psycopg://"))
    with engine.connect() as db:
        found = db.execute(sa.text("SELECT SUM(dollars) FROM spending")).scalar()
    engine.dispose()
    return found


@pytest.mark.parametrize("hub_release", ["this-hub", "released-hub"])
def test_runs_that_ended_during_a_sleep_never_start_or_continue(tmp_path, request, hub_release):
    kind = (
        Hub if hub_release == "this-hub" else released(Hub, request.getfixturevalue("old_release"))
    )
    with kind(tmp_path / "hub") as hub, Machine(tmp_path / "machine") as machine:
        app, line = hub.start("--grace-seconds", "1").app(), Line(hub.port)
        machine.launch("soba-worker", "--max-runs", "1")
        model = machine.pair(app, url=line.url).server
        model.play(held := Held(write("late")))
        model.otherwise = write("started")
        runs = [app.start().json()["id"]]
        held.reached.wait()
        runs += [app.start().json()["id"] for _ in range(8)]
        with machine.asleep():
            go_offline(app, line)
            held.released.set()
            assert {result_of(app, run)["status"] for run in runs} == {"failed"}
            line.plugged = True
        wait_until_idle(machine)
        assert not list(machine.folder.iterdir()) and len(model.requests) == 1
        if hub_release == "this-hub":
            assert completed_receipt(app, runs[0])["changed"] == []


@pytest.mark.parametrize(
    ("step", "check"),
    [
        (bash("touch late"), None),
        ("Done.", "touch late"),
        (Fail(503, "", {"Retry-After": "0"}), None),
    ],
    ids=["command", "check", "retry"],
)
def test_no_kind_of_step_follows_a_sleep_in_which_the_run_was_cancelled(tmp_path, step, check):
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine") as machine:
        app, line = hub.start().app(), Line(hub.port)
        model = machine.pair(app, url=line.url).server
        model.play(held := Held(step))
        model.otherwise = "Done."
        run = app.start(check=check).json()["id"]
        held.reached.wait()
        with machine.asleep():
            go_offline(app, line)
            held.released.set()
            app.http.post(f"/v1/runs/{run}/cancel")
        wait_for_refused_connections(machine, line)
        result = completed_receipt(app, run)
        assert (result["status"], result["changed"], result["checks"]) == ("cancelled", [], [])
        assert not list(machine.folder.iterdir()) and len(model.requests) == 1


def wait_for_refused_connections(machine, line, count=4):
    """Leave the worker awake and offline for long enough to take a step, if it were going to."""
    refused = threading.Semaphore(0)
    line.join = lambda near: (near.close(), refused.release())
    for _ in range(count):
        refused.acquire()
    del line.join
    line.plugged = True


@pytest.mark.parametrize(
    ("module", "tool"),
    [(claude_code, "edit"), (codex, "edit"), (codex, "shell")],
    ids=["claude-code", "codex-patch", "codex-command"],
)
@pytest.mark.parametrize("cancel", [True, False], ids=["cancelled", "confirmed"])
def test_an_agents_call_waits_for_the_hub(tmp_path, home, monkeypatch, module, tool, cancel):
    with (
        module.Harness(monkeypatch) as agent,
        Hub(tmp_path / "hub") as hub,
        Machine(home) as machine,
    ):
        app, line = hub.start().app(), Line(hub.port)
        machine.pair(app, "--runtime", agent.runtime, "--monthly-budget", 5, url=line.url)
        (file := machine.folder / "a.txt").write_text("old line\n")
        monkeypatch.chdir(machine.folder)
        step = agent.edit("a.txt", "old line", "new line")
        if module is claude_code:  # it must read the file first
            read, step = step
            agent.play(read)
        elif tool == "shell":
            step = agent.shell("echo new line > a.txt")
        agent.play(held := Held(step), "Done.")
        run = app.start(accept=["own-key"]).json()["id"]
        held.reached.wait()
        with machine.asleep():
            go_offline(app, line)
            held.released.set()
            if cancel:
                app.http.post(f"/v1/runs/{run}/cancel")
        wait_for_refused_connections(machine, line, 5)
        result = completed_receipt(app, run)
    changed = [] if cancel else [file.name]
    assert (result["status"], result["changed"]) == (
        "cancelled" if cancel else "completed",
        changed,
    )
    assert (file.read_text() == "new line\n") != cancel


@pytest.mark.parametrize("grace", ["120", "1"])
def test_a_disconnected_run_continues_only_within_the_grace_period(tmp_path, grace):
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine") as machine:
        app, line = hub.start("--grace-seconds", grace).app(), Line(hub.port)
        model = machine.pair(app, url=line.url).server
        model.play(held := Held(write("a")), "Done.")
        run = app.start().json()["id"]
        held.reached.wait()
        go_offline(app, line)
        if grace == "1":
            assert result_of(app, run)["error"]["code"] == "machine_lost"
        held.released.set()
        if grace == "120":
            until((machine.folder / "a").exists)
        wait_for_refused_connections(machine, line, 1)
        assert completed_receipt(app, run)["changed"] == ([] if grace == "1" else ["a"])


def test_a_revoked_machines_receipt_holds_what_the_events_show(hub, machine):
    app = hub.app()
    model = machine.pair(app, *PAID).server
    tokens = {"input_tokens": 990, "output_tokens": 10}
    model.play(write("a", **tokens), Turn("", [bash("touch b")], **tokens))
    model.play(Turn("", [bash(CHECK)], **tokens), Turn("Half", ending="hang"))
    run = app.start(accept=["own-key"]).json()["id"]
    wait_for_event(app, run, "tool_finished", 3)
    app.http.delete(f"/v1/machines/{machine.id}")
    result = result_of(app, run)
    assert (result["receipt_complete"], result["changed"]) == (False, ["a", "b"])
    assert (result["text"], result["checks"]) == (
        "Writing a.",
        [{"command": CHECK, "exit_code": 3}],
    )
    assert (result["usage"]["input_tokens"], result["cost"]) == (2970, pytest.approx(0.003))
    assert app.events(run)[-1]["result"] == result
    shown = page_text(app, f"/runs/{run}")
    assert "a, b; the rest is unknown" in shown and "at least $0.0030" in shown


def test_a_cancel_just_after_the_machine_fell_asleep_in_mid_reply(hub, machine):
    app = hub.app()
    first = write("a", input_tokens=990, output_tokens=10)
    machine.pair(app, *PAID).server.play(first, Turn("Half", ending="hang"))

    async def main():
        keywords = {"hub": hub.url, "key": app.key, "user": "ann", "accept": ["own-key"]}
        async with soba.open_session(**keywords) as session:
            with contextlib.ExitStack() as sleep:
                async for event in session.stream("Go"):
                    seen.append(event)
                    if event.type == "text_delta" and event.text == "Half":
                        sleep.enter_context(machine.asleep())
                        session.cancel()
            return session.status()

    seen = []
    status = asyncio.run(main())
    told = seen[-1].result
    assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
    assert (told.status, told.receipt_complete, told.changed) == ("cancelled", False, ("a",))
    assert (told.cost, status.cost) == (pytest.approx(0.001), None)
    result = completed_receipt(app, seen[0].run_id)
    assert result["cost_estimated"] and told.cost < result["cost"] == pytest.approx(spending(hub))


def test_the_pages_say_what_a_run_waits_for_and_where_a_lost_one_stopped(hub):
    app = hub.app()
    with StandInWorker(app, "ann") as worker:
        run = worker.start_run(hub)
        worker.send({"type": "tool_started", "name": "bash", "arguments": {"command": "make"}})
        worker.send(*deltas("Half a ", "reply"))
    until(lambda: not app.machines()[0]["online"])
    queued = app.start(wait_seconds=600).json()["id"]
    shown = page_text(app, f"/runs/{queued}")
    assert "is offline (last seen just now). The run is waiting for it." in shown
    assert "last seen just now" in page_text(app, "/")
    app.http.post(f"/v1/runs/{run}/cancel")
    shown = page_text(app, f"/runs/{run}")
    assert "Half a reply" in shown and "running" not in shown and "waiting" not in shown.lower()


def test_nothing_is_claimed_of_a_run_that_reported_nothing(hub, machine):
    app, line = hub.app(), Line(hub.port)
    machine.pair(app, *PAID, url=line.url).server.play(held := Held("Done."))
    run = app.start(accept=["own-key"]).json()["id"]
    held.reached.wait()
    go_offline(app, line)
    result = app.http.post(f"/v1/runs/{run}/cancel").json()["result"]
    held.released.set()
    assert (result["receipt_complete"], result["cost"]) == (False, None)
    shown = page_text(app, f"/runs/{run}")
    assert "nothing" not in shown and "Changed unknown Tokens unknown Cost unknown" in shown


def test_a_machine_that_returns_stops_the_run_and_completes_its_receipt(hub, any_machine):
    app, line, machine = hub.app(), Line(hub.port), any_machine
    model = machine.pair(app, *PAID, url=line.url).server
    tokens = {"input_tokens": 990, "output_tokens": 10}
    endless = Turn("", [bash("touch c; sleep 600")], **tokens)
    model.play(write("a", **tokens), held := Held(write("b", **tokens)), endless)
    run = app.start(accept=["own-key"]).json()["id"]
    wait_for_event(app, run, "tool_finished")
    go_offline(app, line)
    first = app.http.post(f"/v1/runs/{run}/cancel").json()["result"]
    assert (first["receipt_complete"], first["changed"]) == (False, ["a"])
    told = app.events(run)
    held.released.set()
    until((machine.folder / "c").exists)
    line.plugged = True
    result = completed_receipt(app, run)
    assert (result["status"], result["changed"]) == ("cancelled", ["a", "b", "c"])
    assert result["cost"] == pytest.approx(0.003) == spending(hub)
    assert app.events(run) == told and "unknown" not in page_text(app, f"/runs/{run}")
    wait_until_idle(machine)


def test_a_quiet_run_is_stopped_when_its_machine_returns(hub, any_machine):
    app, line = hub.app(), Line(hub.port)
    any_machine.pair(app, url=line.url).server.play(bash("touch a; sleep 600"))
    run = app.start().json()["id"]
    wait_for_event(app, run, "tool_started")
    until((any_machine.folder / "a").exists)
    go_offline(app, line)
    app.http.post(f"/v1/runs/{run}/cancel")
    line.plugged = True
    assert completed_receipt(app, run)["changed"] == ["a"]


@pytest.mark.parametrize("ended_first", [False, True])
def test_a_killed_worker_reports_what_it_can_find_out(hub, any_machine, ended_first):
    app, machine = hub.app(), any_machine
    machine.pair(app).server.play(write("a"), bash(command := "touch b; sleep 600"))
    run = app.start().json()["id"]
    wait_for_event(app, run, "tool_started", 2)
    until((machine.folder / "b").exists)
    machine.kill()
    if ended_first:
        until(lambda: not app.machines()[0]["online"])
        app.http.post(f"/v1/runs/{run}/cancel")
    machine.start()
    wait_until_idle(machine)
    result = result_of(app, run)
    assert result["error"]["code"] == ("cancelled" if ended_first else "machine_lost")
    assert result["changed"] == (["a", "b"] if type(machine) is Machine else ["a"])
    assert result["checks"] == [{"command": command, "exit_code": None}]
    assert not result["receipt_complete"] and result["usage"]["output_tokens"] == 20


def test_a_recovered_receipt_names_no_private_file_and_survives_a_short_journal(tmp_path):
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "m", denyPaths=["*.key"]) as machine:
        app = hub.start().app()
        machine.pair(app).server.play(write("a"), bash("touch b; sleep 600"))
        run = app.start().json()["id"]
        wait_for_event(app, run, "tool_started", 2)
        until((machine.folder / "b").exists)
        machine.kill()
        (machine.folder / "owners.key").write_text("private")
        (journal,) = machine.home.glob(".soba/worker/*/runs/*")
        journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:3]))
        machine.start()
        result = result_of(app, run)
    assert (result["changed"], result["usage"]["output_tokens"]) == (["a", "b"], 20)


def test_a_late_receipt_restores_no_deleted_content(tmp_path, storage):
    with Hub(tmp_path / "hub", **storage) as hub, Machine(tmp_path / "machine") as machine:
        app, line = hub.start("--retention-days", "0").app(), Line(hub.port)
        model = machine.pair(app, *PAID, url=line.url).server
        model.play(held := Held(Turn("The late answer.", input_tokens=990)))
        run = app.start(accept=["own-key"]).json()["id"]
        held.reached.wait()
        go_offline(app, line)
        app.http.post(f"/v1/runs/{run}/cancel")
        held.released.set()
        until(lambda: not app.state(run)["result"])
        line.plugged = True
        wait_until_idle(machine)
        assert app.state(run)["result"] is None and b"late answer" not in hub.stored()
        assert spending(hub) == pytest.approx(0.001)


def test_a_returning_machine_is_not_told_of_runs_that_it_has_forgotten(hub):
    last_events = {
        "malformed": {"type": 7},
        "oversized": {"type": "notice", "more": [0] * 600_000},
        "killed": {
            "type": "run_finished",
            "result": {"status": "failed", "receipt_complete": False},
        },
    }
    app = hub.app()
    for user, event in last_events.items():
        with StandInWorker(app, user) as worker:
            run = worker.start_run(hub)
            assert worker.send(event)["over"] and not result_of(app, run)["receipt_complete"]
            worker.connect(hub)
            worker.post(0, [])
            assert json.loads(worker.socket.recv())["type"] == "ack"


def test_a_hosted_run_that_loses_its_replica_keeps_its_usage(hub, server):
    hub.kill()
    app = hub.start("--grace-seconds", "1").app("Shop", "--monthly-budget", 1)
    server.play(Turn("Asking.", [call("ask")], input_tokens=990))
    run = app.start(accept=["hosted"], tools=[{"name": "ask"}]).json()["id"]
    wait_for_event(app, run, "tool_requested")
    hub.kill()
    hub.start("--grace-seconds", "1")
    result = result_of(app, run)
    assert (result["error"]["code"], result["receipt_complete"]) == ("hub_lost", False)
    assert (result["text"], result["cost"]) == ("Asking.", pytest.approx(0.001))


def test_a_client_that_gives_up_keeps_what_it_saw(tmp_path, monkeypatch):
    monkeypatch.setattr(client_session, "_LONG_RETRY_SECONDS", 0.2)
    with (
        Hub(tmp_path / "hub") as hub,
        Machine(tmp_path / "m") as machine,
        ThreadPoolExecutor() as pool,
    ):
        app, seen = hub.start().app(), []
        machine.pair(app).server.play(write("a"), bash(CHECK), Turn("Half", ending="hang"))
        running = pool.submit(app.run, on_event=seen.append)
        until(lambda: [event.type for event in seen].count("tool_finished") == 2)
        hub.kill()
        result = running.result()
    assert (result.status, result.receipt_complete, result.runtime) == ("failed", False, "lab")
    assert (result.changed, result.checks) == (("a",), (ReceiptCheck(CHECK, 3),))
