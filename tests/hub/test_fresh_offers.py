"""A machine's offers follow its runtimes as they break, are mended and gain models."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import soba
from support import chat, claude_code, codex, ollama_chat
from support.command import write_json
from support.hub import Hub, Machine, until
from support.script import Fail
from support.server import ModelServer

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("storage", [{}])

HELLO = [{"role": "user", "content": "Hi"}]
PRICED = {"pricing": {"input": 1, "output": 1}}


def offered(app):
    return [offer["id"] for offer in app.machines()[0]["offers"]]


def log(machine):
    return (machine.home / "log").read_text()


def complete(app, model="auto", accept="local"):
    body = {"model": model, "messages": HELLO, "user": "ann"}
    return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": accept})


def pull(machine, name):
    machine.server.routes["/v1/models"]["data"].append({"id": name, "context_length": 77_000})


def listings(machine):
    return sum(request.path == "/v1/models" for request in machine.server.received)


def test_a_new_model_serves_a_run_and_a_completion_at_once(hub, machine):
    machine.pair(app := hub.app())
    machine.server.otherwise = "Hello"
    with pytest.raises(soba.NoRuntime):
        app.run(model="new")
    pull(machine, "new")
    assert app.run(model="new").model == "new"
    pull(machine, "newer")
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: complete(app, "lab/newer"), range(8)))
    assert [answer.json()["model"] for answer in answers] == ["lab/newer"] * 8


def test_a_replica_asks_a_machine_that_is_on_another(tmp_path, cluster, machine):
    shared = {"database": cluster[0].database(), "nats": cluster[1].url}
    with Hub(tmp_path / "a", **shared) as first, Hub(tmp_path / "b", **shared) as second:
        app = first.start().app()
        machine.pair(app, url=second.start().url)
        machine.server.play("Hello")
        pull(machine, "new")
        assert app.run(model="new").text == "Hello"


@on_sqlite
def test_a_new_model_is_preferred_to_a_metered_one_and_a_removed_one_is_left(hub, machine, server):
    listed = machine.server.routes["/v1/models"]["data"]
    del listed[0]
    provider = {"id": "lab", "baseUrl": machine.server.url, "adapter": "openai"}
    machine.configure(registry={"customProviders": [provider]})
    machine.pair(app := hub.app("Shop", "--monthly-budget", "9"))
    server.otherwise = "Paid"
    for _ in range(2):
        machine.server.otherwise = "Free"
        pull(machine, "scripted")
        assert app.run(model="scripted", accept=["local", "hosted"]).text == "Free"
        listed.pop()
        machine.server.otherwise = Fail(404, chat.error("No such model", "model_not_found"))
        assert app.run(model="scripted", accept=["local", "hosted"]).text == "Paid"
        until(lambda: len(app.machines()[0]["offers"][0]["models"]) == 1)


@on_sqlite
def test_the_first_model_that_ollama_pulls_serves_at_once(hub, machine, monkeypatch):
    with ModelServer(ollama_chat) as ollama:
        details = {"model_info": {"general.architecture": "q", "q.context_length": 40_000}}
        ollama.routes = {"/api/tags": {"models": []}, "/api/show": details}
        ollama.otherwise = "Hello"
        monkeypatch.setenv("OLLAMA_HOST", ollama.origin)
        machine.configure()
        machine.pair(app := hub.app())
        assert offered(app) == []
        ollama.routes["/api/tags"] = {"models": [{"name": "qwen:latest"}]}
        assert app.run().model == "qwen:latest"
        ollama.routes["/api/tags"]["models"].append({"name": "gemma:latest"})
        assert complete(app, "ollama/gemma").status_code == 200


@on_sqlite
def test_a_request_that_matches_asks_nothing_and_those_that_do_not_are_limited(hub, machine):
    machine.pair(app := hub.app("Shop", "--monthly-budget", "9"))
    machine.server.otherwise = "Hello"
    before = listings(machine)
    for _ in range(3):
        assert app.run(model="scripted", accept=["local", "hosted"]).text == "Hello"
    assert listings(machine) == before
    assert {app.start(model="absent").status_code for _ in range(40)} == {409}
    assert before < listings(machine) < before + 30
    pull(machine, "new")
    assert app.run(model="new").text == "Hello"


@on_sqlite
def test_a_sleeping_machine_does_not_hold_up_a_refusal_for_ever(hub, machine):
    machine.pair(app := hub.app())
    machine.process.send_signal(signal.SIGSTOP)
    try:
        assert app.start(model="absent").status_code == 409
    finally:
        machine.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("old", ["hub", "worker"])
def test_the_first_release_serves_without_being_asked(tmp_path, old_release, monkeypatch, old):
    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "machine") as machine:
        with monkeypatch.context() as patch:
            if old == "hub":
                patch.setenv("PYTHONPATH", old_release["PYTHONPATH"])
            app = hub.start().app()
        with monkeypatch.context() as patch:
            if old == "worker":
                patch.setenv("PYTHONPATH", old_release["PYTHONPATH"])
            machine.pair(app)
        before = listings(machine)
        assert app.start(model="absent").status_code == 409
        assert listings(machine) == before
        machine.server.play("Hello")
        assert app.run().text == "Hello"


@on_sqlite
@pytest.mark.parametrize("first", ["run", "completion"])
def test_a_key_that_is_now_refused_withholds_its_provider_until_it_changes(
    hub, machine, server, first
):
    provider = machine.server.provider() | {"costClass": "local"}
    machine.configure(registry={"customProviders": [provider]})
    machine.pair(app := hub.app("Shop", "--monthly-budget", "9"))
    machine.server.otherwise, server.otherwise = Fail(401, chat.error("Bad key")), "Paid"
    if first == "completion":
        assert complete(app, accept="local,hosted").headers["soba-cost-class"] == "hosted"
    for _ in range(2):
        assert app.run(accept=["local", "hosted"]).text == "Paid"
        assert offered(app) == []
    assert len(machine.server.completions) == 1
    assert "lab is not offered. Its sign-in or key was refused. Fix: soba login lab" in log(machine)
    machine.server.otherwise = "Free"
    write_json(machine.home / ".soba/credentials.json", {"keys": {"lab": "n" * 20}}).chmod(0o600)
    assert app.run().text == "Free"


@on_sqlite
@pytest.mark.parametrize("first", ["run", "completion"])
def test_a_server_that_has_stopped_is_withheld_until_it_is_back(hub, machine, server, first):
    with ModelServer() as stopped:
        machine.configure(registry={"customProviders": [stopped.provider()]})
        machine.pair(app := hub.app("Shop", "--monthly-budget", "9"))
    server.otherwise = "Paid"
    if first == "completion":
        assert complete(app, accept="local,hosted").headers["soba-cost-class"] == "hosted"
    else:
        assert app.run(accept=["local", "hosted"]).text == "Paid"
    assert offered(app) == [] and "lab is not offered." in log(machine)
    machine.configure(registry={"customProviders": [machine.server.provider()]})
    until(lambda: offered(app) == ["lab"])


@pytest.fixture(params=[claude_code, codex], ids=["claude-code", "codex"])
def agent(request, hub, machine, monkeypatch, tmp_path):
    """A real agent that is signed in on the machine, with its program in a folder of its own."""
    monkeypatch.setenv("HOME", str(machine.home))
    with request.param.Harness(monkeypatch) as harness:
        is_codex = request.param is codex
        harness.sign_in = harness.store_key if is_codex else harness.subscribe
        harness.fix = "codex login" if is_codex else "claude auth login"
        harness.file = machine.home / (
            ".codex/auth.json" if is_codex else ".claude/.credentials.json"
        )
        harness.sign_in()
        name = harness.fix.split()[0]
        (tmp_path / "bin").mkdir()
        harness.program = tmp_path / "bin" / name
        harness.program.symlink_to(shutil.which(name))
        folders = os.environ["PATH"].split(os.pathsep)
        others = [folder for folder in folders if not shutil.which(name, path=folder)]
        monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), *others]))
        harness.app = hub.app()
        flags = ["--runtime", harness.runtime, "--runtime", "lab", "--monthly-budget", "9"]
        machine.pair(harness.app, *flags)
        yield harness


@on_sqlite
@pytest.mark.parametrize("fault", ["signed out", "revoked", "uninstalled"])
def test_an_agent_is_withheld_at_its_first_failure_and_offered_once_mended(agent, machine, fault):
    app, accept = agent.app, ["subscription", "own-key", "local"]
    assert offered(app) == [agent.runtime, "lab"]
    aside = agent.program.with_name("aside")
    if fault == "signed out":
        agent.file.unlink()
    elif fault == "revoked":
        refusal = {"type": "error", "error": {"type": "authentication_error", "message": "No"}}
        agent.server.otherwise = Fail(401, refusal)
    else:
        agent.program.rename(aside)
    routes = []

    def note(event):
        if event.type == "routed":
            routes.append((event.runtime, offered(app)))

    machine.server.otherwise = "From the lab"
    for _ in range(2):
        assert app.run(accept=accept, on_event=note).text == "From the lab"
    assert routes[0][0] == agent.runtime and routes[1:] == [("lab", ["lab"])] * 2
    fix = "npm install" if fault == "uninstalled" else agent.fix
    assert f"{agent.runtime} is not offered." in log(machine) and f"Fix: {fix}" in log(machine)
    assert fix in json.dumps(app.machines()[0]["withheld"])

    if fault == "uninstalled":
        aside.rename(agent.program)
    else:
        agent.sign_in()
    until(lambda: offered(app) == [agent.runtime, "lab"])
    agent.server.otherwise = "From the agent"
    assert app.run(accept=accept).text == "From the agent"
