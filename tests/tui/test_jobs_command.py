"""Jobs in the interactive interface: `/jobs`, the status line and the notices."""

import subprocess

import pytest

from support.command import configure, defining
from support.screen import Screen
from support.script import bash, call


@pytest.fixture
def ui(server, monkeypatch):
    monkeypatch.setenv("SOBA_SANDBOX", "bubblewrap")
    subprocess.run(["git", "init", "-q"], check=True)
    configure(**defining(server.provider()))
    with Screen(size=(40, 120)) as screen:
        yield screen.idle()


def start(ui, server, *commands):
    server.play(*(bash(command, background=True) for command in commands), "Started.")
    ui.enter("Start").until(lambda: f"jobs: {len(commands)}" in ui.status).idle()


@pytest.mark.slow
def test_jobs_are_shown_and_their_ends_are_reported_while_idle(ui, server, workspace):
    ui.enter("/jobs").until("No job has been started")
    start(ui, server, "echo serving; sleep 600", "until [ -e go ]; do sleep 0.05; done; exit 3")
    ui.enter("/jobs").until(r"1  running  0:00:\d\d +echo serving")
    ui.enter("/jobs 1").until(r"\n  serving")
    ui.enter("/jobs stop 9").until("There is no job 9")
    (workspace / "go").touch()
    ui.until(r"! Job 2 \(until.*\) exited with code 3").until(lambda: "jobs: 1" in ui.status)
    subprocess.run(["git", "config", "user.name", "Other"], check=True)
    ui.until(r"! Job 1 .* was stopped: .git/config was changed").until(
        lambda: "jobs" not in ui.status
    )


@pytest.mark.slow
def test_a_job_can_be_stopped_during_a_run_and_ends_with_its_session(ui, server):
    start(ui, server, "sleep 600", "sleep 700")
    server.play(call("jobs", action="wait", id=1), "It is over.")
    ui.enter("Wait").until("jobs wait 1").enter("/jobs stop 1").until("It is over.").idle()
    assert "the user stopped it" in server.tool_results()[-1]
    ui.enter("/new").until(r"Job 2 \(sleep 700\) was stopped: the session ended").idle()
    start(ui, server, "sleep 800")
    assert ui.press("\x04").ended() == 0
    assert "Job 1 (sleep 800) was stopped: the session ended" in ui.visible
