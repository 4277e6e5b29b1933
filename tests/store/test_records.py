"""Run records, and the commands that read them and the sessions."""

import json

from support.chat import error
from support.command import cli
from support.script import Fail, Turn, bash, call

PRIVATE = ["PROMPT", "THOUGHT", "SPEECH", "SOURCE", "OUTPUT", "PATTERN", "STEP", "REASON", "QUOTE"]


def work(soba, **overrides):
    calls = [
        call("write", path="a.py", content="SOURCE"),
        call("search", pattern="PATTERN"),
        call("plan", steps=["STEP"]),
        bash("echo OUTPUT; exit 4", escalate="REASON"),
    ]
    return soba.run(
        Turn("SPEECH <b>x</b> ![](http://x/y) `<i>`\n```", calls, "THOUGHT"),
        Fail(400, error("QUOTE")),
        prompt="PROMPT ```",
        overrides={"permissions": "ask", **overrides},
        approve=lambda request: True,
    )


def record(home):
    (path,) = (home / ".soba/runs").iterdir()
    return path.read_text()


def test_metadata_holds_what_was_done_and_no_content(soba, home):
    result = work(soba)
    assert [word for word in PRIVATE if word in record(home)] == []
    (listed,) = json.loads(cli("runs", "list", "--json").stdout)
    assert (listed["status"], listed["changed"]) == ("failed", ["a.py"])
    assert listed["usage"]["input_tokens"] == result.usage.input_tokens
    shown = cli("runs", "show", listed["id"][-8:]).stdout
    assert all(
        fact in shown for fact in ("program=echo", "allowed=true", "exit_code=4", "rejected")
    )
    assert listed["id"] in cli("runs").stdout


def test_damaged_lines_are_skipped(soba, home):
    work(soba, logging="full")
    whole = [cli("runs", action).stdout for action in ("list", "show")]
    assert whole[1].count("\n20") + 1 == len(record(home).splitlines())
    damaged = [
        {"type": "run_finished", "result": 5},
        {"type": "run_finished", "result": {"status": [], "cost": 1}},
        {"type": "run_finished", "result": {"cost": "1"}},
        {"type": "run_finished", "result": {"cost": 10**400}},
        {"type": "run_started", "workspace": None},
        {"type": "approval_requested", "request": "x"},
        {"type": "record", "version": "1"},
        {"type": "record", "time": 5},
        {"type": "record", "time": "9999-12-31T23:59:59-23:00"},
        {"type": []},
    ]
    with next((home / ".soba/runs").iterdir()).open("a") as file:
        print(*map(json.dumps, damaged), '{"a":' * 100_000, sep="\n", file=file)
    assert [cli("runs", action).stdout for action in ("list", "show")] == whole


def test_full_adds_the_content(soba, home):
    work(soba, logging="full")
    assert [word for word in PRIVATE if word not in record(home)] == []


def test_no_log(soba, server, home):
    server.play("Hi.")
    soba("--no-log", "task")
    assert not (home / ".soba/runs").exists() and (home / ".soba/sessions").exists()


def test_sessions(soba):
    session = work(soba).session_id
    assert "PROMPT" in cli("sessions", "list").stdout
    assert json.loads(cli("sessions", "--json").stdout)[0]["id"] == session
    assert "> PROMPT" in cli("sessions", "show", session).stdout
    exported = cli("sessions", "export").stdout
    assert "````\nPROMPT ```\n````" in exported and "OUTPUT" in exported
    assert "> SPEECH &lt;b>x&lt;/b> !\\[](http://x/y) `<i>`" in exported
    assert cli("sessions", "delete").returncode == 2
    assert cli("sessions", "delete", session).returncode == 0
    assert cli("sessions", "show", session).returncode == 2
