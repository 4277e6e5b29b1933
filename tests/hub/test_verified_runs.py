"""A run's check through a hub, also where the worker, the hub or the client is a release older."""

import json
import os
import subprocess
import sys

import pytest

import soba
from support.command import defining, of_type
from support.hub import Hub, Machine, Party, until
from support.pages import page_text
from support.script import bash, call
from support.server import ModelServer
from support.subagents import define, task

CHECK = "grep -q right test_a.py"


def reasons(error):
    return {one.runtime: one.reason for one in error.value.passed_over}


@pytest.mark.slow
def test_a_check_runs_on_the_machine_within_the_grant(hub, tmp_path):
    app = hub.app("Shop", "--monthly-budget", "1")
    with Machine(tmp_path / "machine", checkCommand="false", checkAttempts=2) as machine:
        model = machine.pair(app).server
        (machine.folder / "test_a.py").write_text("wrong")
        edit = call("edit", path="test_a.py", old="wrong", new="right")
        model.play("One.", call("read", path="test_a.py"), edit, "Two.")
        events = []
        result = app.run(check=f"{CHECK} # <b>", on_event=events.append)
        assert (result.text, result.verified) == ("Two.", True)
        assert result.changed_tests == ("test_a.py",)
        page = page_text(app, f"/runs/{events[0].run_id}")
        assert "Verified: the check passed." in page and "# <b> exit 0" in page
        assert "Existing tests changed or deleted test_a.py" in page

        (machine.home / "private").write_text("the owner's secret")
        model.play("One.", "Two.")
        run = app.start(check=f"cat {machine.home}/private").json()["id"]
        seen = app.events(run)
        result = app.state(run)["result"]
        assert (result["error"]["code"], result["verified"]) == ("check_failed", False)
        assert "2 times" in result["error"]["message"] and "secret" not in json.dumps(seen)

        model.play(call("write", path="new", content="x"), "Done.")
        result = app.run()
        assert (result.status, result.verified) == ("completed", None)

    with pytest.raises(soba.NoRuntime) as error:
        app.run(check="true", accept=["hosted"])
    assert reasons(error)["house"] == "It has no shell."
    assert app.start(check=" ").status_code == 400


@pytest.mark.slow
def test_an_older_worker_is_passed_over_and_an_older_client_is_served(hub, tmp_path, old_release):
    app = hub.app()
    with Machine(tmp_path / "machine") as machine:
        machine.variables = old_release
        machine.pair(app).server.otherwise = "Done."
        with pytest.raises(soba.NoRuntime) as error:
            app.run(check="true")
        assert "cannot take `check`" in reasons(error)["lab"] and not machine.server.requests
        result = app.run()
        assert (result.text, result.verified) == ("Done.", None)

        script = f"import soba; print(soba.run('Hi', hub={hub.url!r}, key={app.key!r}, user='ann'))"
        env = os.environ | old_release
        printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
        assert "text='Done.'" in printed and "verified" not in printed


@pytest.mark.slow
def test_a_worker_that_is_downgraded_after_the_match_gives_no_success(hub, machine, old_release):
    app = hub.app()
    machine.pair(app).server.otherwise = "Done."
    # A hub that restarts counts its machines as online, with the offers that they last made.
    hub.process.terminate()
    hub.process.communicate()
    machine.kill()
    hub.start()
    run = app.start(check="true").json()["id"]
    with Party(machine.home) as older:
        older.variables = old_release
        older.launch("soba-worker")
        result = until(lambda: app.state(run)["result"])
    assert (result["status"], result["verified"]) == ("failed", False)
    assert "did not run the check" in result["error"]["message"]


@pytest.mark.slow
def test_an_older_hub_refuses_a_check_and_serves_the_rest(tmp_path, machine, old_release):
    with Hub(tmp_path / "hub") as hub:
        hub.variables = old_release
        app = hub.start().app()
        machine.pair(app).server.otherwise = "Done."
        with pytest.raises(soba.SobaError, match="older Soba, without `check`"):
            app.run(check="true")
        result = app.run()
        assert (result.text, result.verified) == ("Done.", None)


@pytest.mark.slow
def test_a_failed_check_moves_on_the_machine_which_has_only_the_projects_agents(hub, tmp_path):
    def answer(text):
        return bash(f"echo {text} > test_a.py")

    app = hub.app()
    with Machine(tmp_path / "machine") as machine, ModelServer() as strong:
        providers = machine.server.provider(), strong.provider("strong")
        machine.configure(**defining(*providers, checkAttempts=1))
        define("owners", folder=machine.home / ".soba/agents")
        machine.pair(app).server.play(answer("wrong"), "MISLEADING")
        define("projects", folder=machine.folder / ".soba/agents")
        strong.play(task(agent="projects"), answer("right"), "The child's.", "Done.")
        events = []
        result = app.run(accept=["local"], handoff=True, check=CHECK, on_event=events.append)
        page = page_text(app, f"/runs/{result.run_id}")
    assert (result.runtime, result.verified, result.changed) == ("strong", True, ("test_a.py",))
    assert [one.error_code for one in result.runtimes] == ["check_failed", ""]
    assert "MISLEADING" not in str(strong.requests) and "- owners" not in str(strong.requests)
    inner = [event.event.type for event in of_type(events, "child_event")]
    assert inner.count("tool_finished") == 1 and "text_delta" not in inner
    assert "Runtime lab/scripted (local): did not pass the check" in page
    assert "bash echo right > test_a.py" in page
