"""The worker, against a stand-in for a hub that asks for more than it was granted."""

import json
import plistlib
import queue
import threading

import pytest
from websockets.sync.server import serve

from support.command import write_json
from support.hub import Machine, Party, until
from support.programs import need
from support.script import Turn, bash, call


class Misbehaving:
    def __init__(self, machine, **terms):
        self._sockets, self._over, self._count = queue.Queue(), threading.Event(), 0
        self._server = serve(
            lambda socket: self._sockets.put(socket) or self._over.wait(), "127.0.0.1", 0
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.folder = machine.home / "granted"
        self.folder.mkdir()
        address = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        grant = {
            "id": "m",
            "hub": address,
            "app": "App",
            "token": "t",
            "folder": str(self.folder),
            **terms,
        }
        write_json(machine.home / ".soba/worker/grants.json", {"version": 1, "grants": [grant]})
        machine.start()
        self.socket = self._sockets.get(timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._over.set()
        self._server.shutdown()

    def send(self, **message):
        self.socket.send(json.dumps(message))

    def receive(self, kind):
        return until(
            lambda: (message := json.loads(self.socket.recv()))["type"] == kind and message
        )

    def run(self, runtime, cost_class="local", on=lambda run, event: None, **request):
        self._count += 1
        run, choice = (
            f"r{self._count}",
            {"runtime": runtime, "model": None, "cost_class": cost_class},
        )
        request = {"prompt": "Hi", "accept": ["local", "own-key", "subscription"], **request}
        for _ in range(2):
            self.send(
                type="start",
                run=run,
                attempt=1,
                received=0,
                session=run,
                request=request,
                choice=choice,
            )
        while True:
            batch = self.receive("events")
            result = batch["events"][-1].get("result")
            count = batch["first"] + len(batch["events"])
            self.send(type="ack", run=run, attempt=1, received=count, over=bool(result))
            for event in batch["events"]:
                on(run, event)
            if result:
                return result

    def complete(self, runtime, cost_class, **body):
        self._count += 1
        choice = {"runtime": runtime, "model": "scripted", "cost_class": cost_class}
        body = {"messages": [{"role": "user", "content": "Hi"}], **body}
        self.send(type="complete", id=f"c{self._count}", choice=choice, body=body)
        return self.receive("piece")["status"]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "none"])
def test_a_hub_cannot_widen_a_grant_or_read_outside_its_folder(tmp_path, monkeypatch, backend):
    if backend == "bubblewrap":
        need("bwrap")
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    monkeypatch.setenv("OWNERS", "PRIVATE variable")
    settings = {"permissions": "full", "commandEnv": ["OWNERS"], "allowCommands": ["cat"]}
    with (
        Machine(tmp_path / "machine", **settings) as machine,
        Misbehaving(machine, access="read") as hub,
    ):
        model, private = machine.server, machine.home / "notes"
        private.write_text("PRIVATE notes")
        (machine.home / ".git").mkdir()
        (machine.home / "AGENTS.md").write_text("PRIVATE instructions")
        (hub.folder / "link").symlink_to(private)
        (hub.folder / "given").write_text("given text")
        for runtime in ("paid", "claude-code", "nothing"):
            assert hub.run(runtime)["status"] == "failed"
        assert hub.complete("paid", "local") == hub.complete("paid", "own-key") == 503
        hub.send(type="set_default", runtime="paid", model="scripted")
        hub.send(
            type="start",
            run="../x",
            attempt=1,
            received=0,
            session="../../x",
            request={},
            choice={},
        )
        assert not model.requests

        def say_yes(run, event):
            hub.send(
                type="reply", run=run, call_id=event.get("call_id", ""), kind="question", ok=True
            )

        calls = [
            bash("cat given"),
            *(call("read", path=str(path)) for path in (private, "link", "../notes")),
            call("search", pattern="notes", path=".."),
            call("write", path="made", content=""),
            bash(f"cat link {private} /proc/*/environ; env; touch made"),
            bash(f"cat {private}", escalate="Allowed by the hub"),
        ]
        model.play(calls, "Done.")
        widened = {
            "permissions": "full",
            "add_dirs": ["/"],
            "workspace": "/",
            "overrides": {"permissions": "full"},
        }
        assert hub.run("lab", on=say_yes, **widened)["status"] == "completed"
        assert len(model.requests) == 2 and "PRIVATE" not in json.dumps(model.last)
        assert (model.tool_results()[0] == "given text") == (backend != "none")
        assert not (hub.folder / "made").exists()
        assert "defaultModels" not in (machine.home / ".soba/config.json").read_text()


def test_a_hub_cannot_spend_past_the_budget(tmp_path):
    terms = {"runtimes": ["paid"], "monthly_budget": 0.004}
    with Machine(tmp_path / "machine") as machine, Misbehaving(machine, **terms) as hub:
        model = machine.server
        long = [{"role": "user", "content": "word " * 3000}]
        assert hub.complete("paid", "own-key", messages=long) == 503 and not model.requests

        # A request that is cancelled before the provider has counted it still costs.
        def cut(run, event):
            if event["type"] == "text_delta":
                hub.send(type="cancel", run=run)

        model.otherwise = Turn("Partly", ending="hang")
        statuses = [hub.run("paid", "local", cut, max_cost=1000)["status"] for _ in range(7)]
        assert statuses[0] == "cancelled" and statuses[-1] == "failed" and len(model.requests) < 6
        (grant,) = json.loads(machine.command("soba-worker", "grants", "--json").stdout)
        assert 0.002 < grant["spent"] <= 0.004 and "token" not in grant


@pytest.mark.slow
def test_the_status_names_the_chosen_model_together_with_the_offer(tmp_path):
    def next_choice():
        status = hub.receive("status")
        return status["chosen_models"], status["report"]["offers"][0]["default_model"]

    with Machine(tmp_path / "machine") as machine, Misbehaving(machine) as hub:
        assert next_choice() == ({}, "scripted")
        hub.send(type="set_default", runtime="lab", model="other")
        assert next_choice() == ({"lab": "other"}, "other")
        hub.send(type="set_default", runtime="lab", model=None)
        assert next_choice() == ({}, "scripted")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"defaultModels": {"ollama": "gone", "paid": "x"}}, {"provider": "ollama", "model": "gone"}],
)
def test_the_status_names_a_chosen_model_that_was_removed(tmp_path, settings):
    with Machine(tmp_path / "machine", **settings) as machine:
        machine.variables = {"OLLAMA_HOST": machine.server.url.removesuffix("/v1")}
        machine.server.routes["/api/tags"] = {"models": [{"name": "coder:latest"}]}
        with Misbehaving(machine, runtimes=["ollama"]) as hub:
            status = hub.receive("status")
    assert status["chosen_models"] == {"ollama": "gone"}
    assert [offer["default_model"] for offer in status["report"]["offers"]] == [None]


@pytest.mark.slow
def test_commands(home, monkeypatch):
    owner = Party(home)
    for words, message in [
        ("pair http://hub.example.com CODE", "https://"),
        ("pair http://127.0.0.1:9 CODE", "Cannot reach"),
        ("pair http://127.0.0.1:9 CODE --dir ~", "whole home"),
        ("pair http://127.0.0.1:9 CODE --runtime codx", "Did you mean `codex`"),
        ("pair http://127.0.0.1:9 CODE --dir ~/.soba/worker", "Soba's own folder"),
        ("pair http://127.0.0.1:9 CODE --dir ~/soba-apps", "every app's folder"),
        ("unpair", "There is no grant"),
    ]:
        done = owner.command("soba-worker", *words.split(), check=False)
        assert done.returncode == 2 and message in done.stderr
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-of-the-owners")
    for system in ("systemd", "launchd"):
        owner.command("soba-worker", "install-service", "--system", system)
    unit = (home / ".config/systemd/user/soba-worker.service").read_text()
    job = plistlib.loads((home / "Library/LaunchAgents/soba-worker.plist").read_bytes())
    assert '"soba.cli.worker"' in unit and job["ProgramArguments"][-1] == "soba.cli.worker"
    assert "a-key" not in unit + str(job)


@pytest.mark.slow
def test_the_service_keeps_the_proxy_and_the_certificates(home, workspace):
    owner, proxy = Party(home), 'http://ann:p%40$s"w\\d<&@127.0.0.1:9'
    (workspace / "ca.pem").touch()
    kept = dict.fromkeys(["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "http_proxy"], proxy)
    kept |= {"no_proxy": "a, b", "NO_PROXY": "c", "SSL_CERT_DIR": "/a:/b"}
    files = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE"]
    files += ["CLAUDE_CONFIG_DIR", "CODEX_HOME"]
    owner.variables = kept | dict.fromkeys(files, "ca.pem")
    kept |= dict.fromkeys(files, str(workspace / "ca.pem"))
    unit = home / ".config/systemd/user/soba-worker.service"
    job = home / "Library/LaunchAgents/soba-worker.plist"
    for system, path in (("systemd", unit), ("launchd", job)):
        write_json(path, "an earlier file").chmod(0o644)
        assert (
            "p%40" not in owner.command("soba-worker", "install-service", "--system", system).stdout
        )
        assert path.stat().st_mode & 0o777 == 0o600
    assert plistlib.loads(job.read_bytes())["EnvironmentVariables"].items() >= kept.items()
    assert all(f'Environment="{name}=' in unit.read_text() for name in kept)
    assert r'Environment="ALL_PROXY=http://ann:p%%40$s\"w\\d<&@127.0.0.1:9"' in unit.read_text()

    owner.variables = {"https_proxy": f"{proxy}\r"}
    refusal = owner.command("soba-worker", "install-service", check=False).stderr
    assert "https_proxy holds" in refusal and "p%40" not in refusal
