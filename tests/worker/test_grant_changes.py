"""`soba-worker grants set`, the advice that names it, and what `--status` says of a grant."""

import json
import os
import shlex
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import claude_code
from support.command import write_json
from support.hub import until
from support.hub_health import endings
from support.script import Turn, bash, call

pytestmark = pytest.mark.slow

BOTH = "--runtime", "lab", "--runtime", "paid", "--monthly-budget", 1


def status(machine):
    return json.loads(machine.command("soba-worker", "--status", "--json").stdout)


def grants(machine):
    return json.loads(machine.command("soba-worker", "grants", "--json").stdout)


def change(machine, *flags):
    """Change the grant, and wait until the worker has taken that up."""

    def changes():
        return (machine.home / "log").read_text().count("The grant was changed")

    before, done = changes(), machine.command("soba-worker", "grants", "set", *flags)
    until(lambda: changes() > before)
    return done.stdout


def save_grants(machine, *terms):
    (folder := machine.home / "granted").mkdir()
    base = {"id": "m", "hub": "http://127.0.0.1:9", "app": "App", "token": "t"}
    content = {"version": 1, "grants": [base | {"folder": str(folder)} | one for one in terms]}
    return write_json(machine.home / ".soba/worker/grants.json", content)


def fixes(report):
    return {one["id"]: one["fix"] for one in report["withheld"]}


def paste(machine, fix):
    assert fix.startswith("soba-worker grants set ")
    machine.command(*shlex.split(fix))


def test_the_advice_that_a_hub_is_sent_changes_one_thing_on_one_grant(hub, machine):
    def report():
        return app.machines()[0]

    app = hub.app()
    machine.pair(hub.app("Other")).pair(app, "--access", "none")
    other, before = grants(machine)
    advice = fixes(report())
    assert str(machine.folder) not in json.dumps(report())
    paste(machine, advice["paid"])
    until(lambda: [offer["id"] for offer in report()["offers"]] == ["lab", "paid"])
    assert {"lab", "paid"} <= set(report()["grant"]["runtimes"])
    paste(machine, advice["codex"])  # from before the first change, which it must not undo
    assert grants(machine) == [other, before | {"runtimes": ["paid", "codex"], "monthly_budget": 5}]

    said = change(machine, machine.id, "--all-local")
    assert "no longer use codex, paid" in said and grants(machine)[1]["runtimes"] == []
    until(lambda: [offer["id"] for offer in report()["offers"]] == ["lab"])


def test_each_piece_of_advice_has_its_runtime_offered(machine):
    def follow(runtime):
        paste(machine, fixes(status(machine)["grants"][0])[runtime])
        assert runtime in status(machine)["grants"][0]["offered"]

    save_grants(machine, {"id": "-m", "runtimes": ["paid"]})
    follow("paid")
    follow("lab")
    month = time.strftime("%Y-%m", time.gmtime())
    write_json(machine.home / ".soba/worker/-m/spending.json", {"months": {month: 12.5}})
    follow("paid")
    shutil.rmtree(machine.home / "granted")
    (machine.home / "soba-apps/-m/private").mkdir(parents=True)
    follow("lab")
    (grant,) = grants(machine)
    assert not os.listdir(grant["folder"])
    assert (grant["runtimes"], grant["monthly_budget"]) == (["paid", "lab"], 18)


def test_a_shared_grant_is_advised_no_agent_and_keeps_its_users_apart(machine):
    save_grants(machine, {"shared": True})
    advice = fixes(status(machine)["grants"][0])
    assert advice["codex"] == advice["claude-code"] == "" and "--runtime paid" in advice["paid"]
    (machine.home / "granted/ann").mkdir()
    done = machine.command("soba-worker", "grants", "set", "--access", "read", check=False)
    assert "every user reads all" in done.stderr and grants(machine)[0]["access"] == "write"
    machine.command("soba-worker", "grants", "set", "--access", "read", "--dir", "~/public")
    assert grants(machine)[0]["access"] == "read"


def test_a_bad_change_leaves_the_grants_alone(machine):
    path = save_grants(machine, {}, {"id": "n", "app": "m"})
    before = path.read_bytes()
    for flags, message in [
        ("--access read", "Name one grant"),
        ("x --access read", "no grant `x`"),
        ("m", "Say what to change"),
        ("m --add --access read", "Say what to add"),
        ("m --runtime codx", "Did you mean `codex`"),
        ("m --monthly-budget 5", "Name the runtimes"),
        ("m --monthly-budget -1", "--monthly-budget"),
        ("m --dir ~", "whole home"),
        ("m --dir ~/.soba/config.json/x", "not a folder"),
    ]:
        done = machine.command("soba-worker", "grants", "set", *flags.split(), check=False)
        assert done.returncode == 2 and message in done.stderr
    assert path.read_bytes() == before
    done = machine.command("soba-worker", "grants", "set", "m", "--runtime", "codex")
    assert "READ MOST OF" in done.stdout and "nothing to serve" in done.stderr
    assert [grant["runtimes"] for grant in grants(machine)] == [["codex"], []]


def test_a_run_survives_the_changes_that_leave_it_what_it_uses(hub, machine):
    def answer(body):
        asked.set()
        changed.wait(60)
        return "Done."

    app, asked, changed = hub.app(), threading.Event(), threading.Event()
    machine.pair(app, *BOTH, "--access", "none").server.otherwise = answer
    run = app.start(runtimes=["paid"], accept=["own-key"]).json()["id"]
    asked.wait(60)
    change(machine, "--access", "read", "--dir", "~/other")
    change(machine, "--monthly-budget", 2, "--access", "write")
    change(machine, "--runtime", "paid", "--monthly-budget", 0.5)
    changed.set()
    result = app.ended(run)["result"]
    assert result["text"] == "Done." and len(machine.server.requests) == 1
    assert grants(machine)[0]["spent"] == pytest.approx(result["cost"]) != 0


@pytest.mark.parametrize(
    "flags",
    ["--access read", "--dir ~/other", "--runtime lab", "--monthly-budget 0.001"],
)
def test_a_narrowing_ends_the_run_that_used_it(hub, machine, flags):
    app = hub.app()
    machine.pair(app, *BOTH).server.otherwise = Turn("Partly", ending="hang")
    run = app.start(runtimes=["paid"], accept=["own-key"]).json()["id"]
    until(lambda: machine.server.requests)
    change(machine, *flags.split())
    result = app.ended(run)["result"]
    assert (result["status"], result["error"]["code"]) == ("limit", "grant_changed")
    assert len(machine.server.requests) == 1


def test_a_narrowing_ends_a_command_and_holds_in_a_resumed_session(hub, machine):
    app, model = hub.app(), machine.server
    machine.pair(app)
    (machine.folder / "notes").write_text("PRIVATE")
    model.play(bash("touch begun; sleep 600"))
    run = app.start("The first task").json()["id"]
    until((machine.folder / "begun").exists)
    change(machine, "--access", "read")
    session = app.ended(run)["result"]["session_id"]

    model.play([call("write", path="made", content="x"), bash("touch made")], "Done.")
    assert app.run(session=session).text == "Done." and not (machine.folder / "made").exists()
    change(machine, "--access", "none")
    model.play([call("read", path="notes"), bash("cat notes")], "Done.")
    assert app.run(session=session).text == "Done."
    assert "The first task" in json.dumps(model.last) and "PRIVATE" not in json.dumps(model.last)
    change(machine, "--access", "write", "--dir", "~/other")
    model.play(call("write", path="made", content="x"), "Done.")
    assert app.run(session=session).text == "Done." and (machine.home / "other/made").exists()


def test_a_queued_run_begins_under_the_new_terms(hub, machine):
    app, model = hub.app(), machine.server
    machine.flags = "--max-runs", "1"
    machine.pair(app)
    model.play(bash("touch begun; sleep 600"), call("write", path="made", content="x"), "Done.")
    app.start()
    until((machine.folder / "begun").exists)
    queued = app.start().json()["id"]
    change(machine, "--access", "read")
    assert app.ended(queued)["result"]["text"] == "Done." and not (machine.folder / "made").exists()


def test_an_agents_resumed_session_loses_its_earlier_folder(hub, machine, monkeypatch):
    monkeypatch.setenv("HOME", str(machine.home))
    del machine.variables["PATH"]
    with claude_code.Harness(monkeypatch) as agent:
        agent.subscribe()
        app, asked = hub.app(), {"runtimes": ["claude-code"], "accept": ["subscription"]}
        machine.pair(app, "--runtime", "claude-code")
        (notes := machine.folder / "notes").write_text("PRIVATE")
        agent.play("Noted.")
        session = app.run("The first task", **asked).session_id
        change(machine, "--dir", "~/other")
        made = machine.home / "other/made"
        agent.play(call("Read", file_path=str(notes)))
        agent.play(call("Write", file_path=str(made), content="x"), "Done.")
        assert app.run(session=session, **asked).text == "Done." and made.exists()
        sent = json.dumps(agent.server.last)
        assert "The first task" in sent and "PRIVATE" not in sent


def test_a_completion_ends_with_its_runtime(hub, machine):
    app = hub.app()
    machine.pair(app).server.otherwise = lambda body: machine.server.closing.wait(60) and "Late."
    body = {"user": "ann", "messages": [{"role": "user", "content": "Hi"}]}
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(app.http.post, "/v1/chat/completions", json=body)
        until(lambda: machine.server.requests)
        change(machine, "--runtime", "paid")
        assert response.result().status_code == 503 and "taken away" in response.result().text
    assert endings(app, 1) == {"grant_changed": 1}


def test_the_status_lists_every_model_and_what_a_grant_withholds(machine):
    names = [f"model-{number:03}" for number in range(300)]
    machine.server.routes["/v1/models"]["data"] += [{"id": name} for name in names]
    path = save_grants(machine, {"app": "App\x1b[2J\nforged"})
    shown = machine.command("soba-worker", "--status").stdout
    assert set(names) <= set(shown.split()) and len(shown.splitlines()) < 200
    assert "    soba-worker grants set m --add --runtime paid --monthly-budget 5\n" in shown
    assert "No worker is running" in shown and "\x1b" not in shown and "\nforged" not in shown

    machine.start()
    connection = until(lambda: status(machine)["grants"][0]["connection"])
    assert connection["state"] == "retrying" and "127.0.0.1:9" in connection["problem"]
    assert status(machine)["worker"] == {"running": True, "pid": machine.process.pid}
    path.write_text("{")
    assert status(machine)["offers"]
