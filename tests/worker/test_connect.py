"""`soba-worker connect` and `stop`, at a terminal and without one, against a real hub."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import pytest

from support import claude_code, tiny_model
from support.hub import Hub, until
from support.hub_mirror import HubMirror

pytestmark = pytest.mark.slow


def worker(machine, *words, check=True):
    return machine.command("soba-worker", *words, check=check)


def grants(machine):
    return json.loads(worker(machine, "grants", "--json").stdout)


def terms(machine):
    (grant,) = grants(machine)
    return grant["access"], grant["all_local"], grant["runtimes"], grant["monthly_budget"]


def offered(app, user="ann"):
    (found,) = until(lambda: [one for one in app.machines(user) if one["online"]])
    return sorted(offer["id"] for offer in found["offers"])


@contextlib.contextmanager
def at_terminal(machine, *words):
    child = pexpect.spawn(
        "soba-worker", list(map(str, words)), env=machine.env, encoding="utf-8", timeout=60
    )
    with child:
        yield child


def converse(machine, words, *answers, status=0):
    """Give each answer once its question is shown, and return all that was shown."""
    shown = ""
    with at_terminal(machine, *words) as child:
        for question, answer in answers:
            child.expect_exact(question)
            shown += child.before + child.after
            child.send(answer if answer in ("\x03", "\x04") else f"{answer}\n")
        shown += child.read()
    assert child.exitstatus == status and "Traceback" not in shown, shown
    return shown


def connecting(app, *flags, user="ann"):
    return "connect", app.hub.url, app.link(user)["code"], *flags


DEFAULTS = ("use lab? [Y/n]", ""), ("use paid? [y/N]", ""), ("Files [3]", ""), ("folder?", "")


def test_the_defaults_share_local_models_from_a_worker_that_outlives_the_terminal(hub, machine):
    app = hub.app()
    shown = converse(machine, connecting(app), *DEFAULTS)
    assert "Connected to Shop" in shown and "install-service" in shown
    assert terms(machine) == ("write", True, [], 0) and offered(app) == ["lab"]
    machine.server.play("Hello.")
    assert app.run().text == "Hello."
    log = machine.home / ".soba/worker/worker.log"
    assert str(log) in shown and "Run " in log.read_text() and log.stat().st_mode & 0o077 == 0

    assert "running already" in worker(machine, check=False).stderr
    assert "has stopped" in worker(machine, "stop").stdout
    until(lambda: not app.machines()[0]["online"])
    assert "No worker is running" in worker(machine, "stop").stdout


def test_answers_become_the_terms_and_bad_ones_are_asked_again(hub, machine):
    app = hub.app()
    converse(
        machine,
        connecting(app),
        *[("use lab?", "perhaps"), ("Answer y or n", "y"), ("use paid?", "yes")],
        *[("a month", "nan"), ("Answer with an amount", "$2.50")],
        *[("Files", "4"), ("Answer 1, 2 or 3", "2")],
        *[("folder?", "~"), ("whole home folder", "~/my notes")],
    )
    assert terms(machine) == ("read", True, ["paid"], 2.5) and offered(app) == ["lab", "paid"]
    assert grants(machine)[0]["folder"] == str(machine.home / "my notes")


def test_a_local_runtime_that_is_declined_is_not_shared(hub, machine):
    app = hub.app()
    words = connecting(app, "--access", "none", "--monthly-budget", 3)
    nothing = ("use lab?", "n"), ("use paid?", "n"), ("Download it", "")
    assert "Nothing was paired" in converse(machine, words, *nothing, status=2)
    converse(machine, words, ("use lab?", "n"), ("use paid?", "y"))
    assert terms(machine) == ("none", False, ["paid"], 3) and offered(app) == ["paid"]


def test_an_agent_is_shared_only_on_a_yes_after_its_warning(hub, machine, monkeypatch):
    monkeypatch.setenv("HOME", str(machine.home))
    del machine.variables["PATH"]
    with claude_code.Harness(monkeypatch) as harness:
        harness.subscribe()
        app = hub.app()
        agent = ("It uses your sign-in", "y")
        shown = converse(machine, connecting(app), DEFAULTS[0], agent, *DEFAULTS[1:])
        assert "use Claude Code? [y/N]" in shown and "subscription" in shown
        assert offered(app) == ["claude-code", "lab"]


def test_leaving_a_question_spends_no_code(hub, machine):
    app = hub.app()
    words = connecting(app)
    assert "can still be used" in converse(machine, words, ("use lab?", "\x03"), status=130)
    converse(machine, words, *DEFAULTS[:3], ("folder?", "\x04"), status=2)
    assert not grants(machine) and not app.machines() and not (machine.home / "soba-apps").exists()
    assert "Connected" in converse(machine, (*words, "--runtime", "lab", "--access", "none"))


def test_the_address_is_checked_before_any_question(hub, machine):
    for address, message in [
        ("http://127.0.0.1:9", "Cannot reach"),
        ("hub.example.com", "starts with https://"),
        (f"{hub.url}/v1", "answered"),
    ]:
        shown = converse(machine, ("connect", address, "CODE"), status=2)
        assert message in shown and "[Y/n]" not in shown
    assert "wrong, used" in worker(machine, "connect", hub.url, "CODE", check=False).stderr
    assert not json.loads(worker(machine, "--status", "--json").stdout)["worker"]["running"]


@pytest.mark.parametrize("release", ["this", "first"])
def test_connecting_again_keeps_the_grant_and_its_sessions(tmp_path, machine, request, release):
    with Hub(tmp_path / "hub") as hub:
        hub.variables = request.getfixturevalue("old_release") if release == "first" else {}
        app, machine.server.otherwise = hub.start().app(), "Hello."
        worker(machine, *connecting(app, "--access", "read", "--runtime", "lab"))
        before, _ = grants(machine), offered(app)
        session = app.run("The first task").session_id

        assert "running already" in worker(machine, *connecting(app)).stdout
        assert "is unchanged" in converse(machine, connecting(app)) and grants(machine) == before
        assert [one["id"] for one in app.machines()] == [before[0]["id"]]
        worker(machine, "grants", "set", "--add", "--runtime", "paid", "--monthly-budget", 1)
        until(lambda: offered(app) == ["lab", "paid"])
        assert app.run(session=session).text == "Hello."
        assert "The first task" in json.dumps(machine.server.last)

        app.http.delete(f"/v1/machines/{before[0]['id']}").raise_for_status()
        assert "had revoked" in worker(machine, *connecting(app)).stdout
        assert terms(machine) == ("read", False, ["lab", "paid"], 1)
        assert offered(app) == ["lab", "paid"]


def test_a_second_app_of_one_hub_gets_its_own_questions(hub, machine):
    worker(machine, *connecting(hub.app()))
    other = hub.app("Other")
    shown = converse(machine, connecting(other), ("use lab?", "\x03"), status=130)
    assert "get a new code" in shown and not other.machines()
    answers = ("use lab?", "n"), ("use paid?", "y"), ("a month", "1"), ("Files", "1")
    converse(machine, connecting(other), *answers)
    assert [(g["app"], g["access"], g["all_local"]) for g in grants(machine)] == [
        ("Shop", "write", True),
        ("Other", "none", False),
    ]


def test_flags_widen_the_grant_that_the_hub_picks_only_with_the_owners_word(hub, machine):
    app = hub.app()
    worker(machine, *connecting(app, "--dir", "~/notes", "--access", "read"))
    before = grants(machine)
    done = worker(machine, *connecting(app, "--access", "write"), check=False)
    assert done.returncode == 2 and "Nothing was changed" in done.stderr
    shown = converse(machine, connecting(app, "--access", "write"), ("Change it?", ""), status=2)
    assert f"read and write {machine.home}/notes" in shown
    assert grants(machine) == before and len(app.machines()) == 1
    converse(machine, connecting(app, "--access", "write"), ("Change it?", "y"))
    assert grants(machine) == [before[0] | {"access": "write"}]


@pytest.mark.parametrize("command", ["pair", "connect"])
def test_pairing_a_shared_machine_again_for_reading_keeps_its_users_apart(hub, machine, command):
    def pair(*flags):
        code = hub.manage("pair", app.id)["code"]
        return worker(machine, command, hub.url, code, *flags).stdout

    app = hub.app()
    pair("--dir", "~/users")
    (machine.home / "users/ann").mkdir()
    assert "Nothing was moved" in pair("--access", "read")
    (grant,) = grants(machine)
    assert grant["shared"] and grant["access"] == "read" and not os.listdir(grant["folder"])


def test_a_hub_cannot_choose_an_id_or_a_holder_that_reaches_other_files(machine):
    def pair(**fields):
        reply = {"token": "t", "app": "App", "holder": "h"} | fields
        with pairing_server(reply) as url:
            return worker(machine, "pair", url, "CODE", check=False)

    (machine.home / ".soba/worker/mac_0/sessions").mkdir(parents=True)
    for taken in ("Shop", "lock", "-h", "mac_A", "mac_a\n", "mac_0"):
        done = pair(machine=taken)
        assert done.returncode == 2 and "The hub gave an id" in done.stderr
    assert not grants(machine)

    reply = {"machine": "mac_1", "token": "t", "app": "App", "holder": "h", "shared": True}
    with pairing_server(reply) as url:
        worker(machine, "pair", url, "CODE")
        reply |= {"machine": "mac_2", "shared": False}
        worker(machine, "pair", url, "CODE")
    assert len({grant["folder"] for grant in grants(machine)}) == 2


@contextlib.contextmanager
def pairing_server(reply):
    """Yield the URL of a server that answers every POST with `reply`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(201)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_stop_signals_no_process_that_merely_has_the_workers_id(machine):
    """As when the worker is in a container that shares the home."""
    (folder := machine.home / ".soba/worker").mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other, ThreadPoolExecutor(1) as pool:
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(other.pid, end="", file=lock, flush=True)
            stopping = pool.submit(worker, machine, "stop")
            until(lambda: list(folder.glob("stop.*")) or other.poll())
        assert "has stopped" in stopping.result().stdout and other.poll() is None
    assert not list(folder.glob("stop.*"))


def test_the_log_of_a_running_worker_does_not_grow_for_ever(hub, machine):
    app, log = hub.app(), machine.home / ".soba/worker/worker.log"
    worker(machine, *connecting(app))
    with log.open("a") as file:
        file.write("earlier\n" * 150_000)
    machine.server.play("Hello.")
    app.run()
    assert re.match(r"\d{4}-\d\d-\d\d .* Run ", log.read_text())
    assert log.stat().st_mode & 0o077 == 0 and "earlier" in log.with_suffix(".log.1").read_text()


def test_the_first_releases_worker_is_left_running_and_serves_the_grant(hub, machine, old_release):
    machine.variables |= old_release
    try:
        machine.pair(hub.app("First"))
        del machine.variables["PYTHONPATH"]
        app, machine.server.otherwise = hub.app(), "Hello."
        done = worker(machine, *connecting(app), check=False)
        assert "running already" in done.stdout and "older Soba" in done.stderr
        assert offered(app) == ["lab"] and app.run().text == "Hello."
        assert "older Soba" in worker(machine, "grants", "set", "Shop", "--access", "none").stderr
        until(lambda: app.machines()[0]["grant"]["access"] == "none")
        done = worker(machine, "stop", check=False)
        assert done.returncode == 2 and "older Soba" in done.stderr
        assert machine.process.poll() is None
    finally:
        machine.kill()


def test_a_killed_worker_is_replaced(hub, machine):
    def running():
        return json.loads(worker(machine, "--status", "--json").stdout)["worker"]

    app = hub.app()
    worker(machine, *connecting(app))
    os.kill(running()["pid"], signal.SIGKILL)
    until(lambda: running() == {"running": False, "pid": None})
    assert "Started the worker" in worker(machine, *connecting(app)).stdout


def test_it_says_why_the_worker_did_not_start(hub, machine):
    machine.variables["SOBA_SANDBOX"] = "misspelt"
    done = worker(machine, *connecting(hub.app()), check=False)
    assert done.returncode == 1 and "Connected" not in done.stdout
    assert "The worker has stopped" in done.stderr and "SOBA_SANDBOX" in done.stderr


@pytest.mark.parametrize("command", ["pair", "connect"])
def test_with_nothing_to_serve_and_no_terminal_it_warns_and_downloads_nothing(
    hub, machine, command
):
    app = hub.app()
    assert not worker(machine, command, hub.url, app.link()["code"]).stderr
    machine.configure()
    assert "nothing to serve" in worker(machine, command, hub.url, app.link()["code"]).stderr
    assert not (machine.home / ".soba/models").exists()


def customize_python(machine, code):
    """Have every Python process of the machine run `code` as it starts."""
    (folder := machine.home / "site").mkdir()
    (folder / "sitecustomize.py").write_text(code)
    machine.variables["PYTHONPATH"] = str(folder)


def test_a_missing_extra_is_named_before_the_code_is_spent(hub, machine):
    machine.configure()
    customize_python(machine, "import sys; sys.modules['xllamacpp'] = None")
    app = hub.app()
    shown = converse(machine, connecting(app), ("Pair anyway", ""), status=2)
    assert "6.2 GB" in shown and "`embedded` extra" in shown and not app.machines()


SMALL_DEFAULT_MODEL = """
import hashlib, pathlib, shutil
from soba.models.embedded import install, smollm3
from soba.models.embedded.download_cache import PinnedModelFile, PinnedModelRevision
data = pathlib.Path({path!r}).read_bytes()
file = PinnedModelFile("tiny.gguf", len(data), hashlib.sha256(data).hexdigest())
smollm3.PIN, smollm3.CONVERTED_BYTES = PinnedModelRevision("lab/tiny", {revision!r}, (file,)), 1
smollm3.kv_cache_bytes = lambda window: 1
install.convert = lambda folder, target, report: shutil.copy(folder / file.name, target)
"""


@pytest.mark.parametrize("fault", [None, "hang", 403])
def test_the_embedded_model_is_downloaded_after_pairing(hub, machine, tmp_path, fault):
    machine.configure()
    app, path = hub.app(), tiny_model.write_gguf(tmp_path / "tiny.gguf")
    words, yes = connecting(app, "--access", "none"), ("Download it", "y")
    with HubMirror() as mirror:
        revision = mirror.publish("lab/tiny", {"tiny.gguf": path.read_bytes()})
        customize_python(machine, SMALL_DEFAULT_MODEL.format(path=str(path), revision=revision))
        machine.variables["HF_ENDPOINT"] = mirror.url
        mirror.faults.extend([fault] * 9 if fault else [])
        if fault == "hang":
            shown = converse(machine, words, yes, ("Downloading", "\x03"), status=130)
            assert "The machine is paired" in shown and len(app.machines()) == 1
        elif fault:
            assert "is not ready" in converse(machine, words, yes, status=1)
            assert offered(app) == []
        else:
            assert "Downloading" in converse(machine, words, yes)
            assert offered(app) == ["embedded"]
