"""Verified runs: Soba runs the user's check, and sends a failure back to the model."""

import asyncio
import json

import pytest

import soba as api
from soba.config.loader import load
from soba.core.formatting import receipt
from soba.engine.testfiles import is_test_file
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import codex
from support.chat import SPENT
from support.command import cli, configure, defining, notices, of_type, write_json
from support.script import Turn, bash, call
from support.server import ModelServer
from support.subagents import child_events, task

CHECK = "grep -qs right answer || { echo WRONG_$((6 * 7)); exit 4; }"
SLOW = pytest.mark.slow


def write(content, path="answer"):
    return call("write", path=path, content=content)


def checks(result):
    return [(check.command, check.exit_code) for check in result.checks]


def lines(result):
    return [line for line, _kind in receipt(result)]


def checks_started(events):
    return [e for e in of_type(events, "tool_started") if e.call_id.startswith("check_")]


def test_a_failure_goes_back_to_the_model_in_its_own_session(agent, workspace):
    (workspace / "answer").write_text("old\n")
    agent.play("First answer.", agent.edit("answer", "old", "right"), "Second answer.")
    events, overrides = [], {"runtime": agent.runtime, "checkCommand": "false"}
    result = api.run("The task", check=CHECK, overrides=overrides, on_event=events.append)
    assert (result.status, result.verified, result.text) == ("completed", True, "Second answer.")
    assert (result.changed, checks(result)) == (("answer",), [(CHECK, 0)])
    ids = [event.call_id for event in checks_started(events)]
    assert [e.exit_code for e in of_type(events, "tool_finished") if e.call_id in ids] == [4, 0]
    sent = json.dumps(agent.server.last)
    assert [sent.count(text) for text in ("First answer.", "WRONG_42", ids[0])] == [1, 1, 0]
    assert "replaced by this record" not in sent


@pytest.mark.parametrize(("turns", "checked"), [(2, 1), (3, 2), (4, 3)])
def test_the_turn_limit_spans_the_attempts(agent, turns, checked):
    agent.play(agent.shell("echo looking"))
    agent.server.otherwise = "Done."
    events, overrides = [], {"runtime": agent.runtime, "maxTurns": turns, "checkAttempts": 9}
    options = {"on_event": events.append, "approve": lambda request: True}
    result = api.run("The task", check="exit 1", overrides=overrides, **options)
    assert (result.status, result.error.code, result.verified) == ("limit", "max_turns", False)
    assert (len(agent.server.requests), len(checks_started(events))) == (turns, checked)


def test_the_command_fails_after_three_checks_and_prints_only_the_last_answer(soba, server):
    server.play("One.", "Two.", "Three.", "Resumed.")
    done = soba("--check", CHECK, "task")
    assert (done.returncode, done.stdout, len(server.requests)) == (1, "Three.\n", 3)
    assert "One.\nWarning: The check failed (exit 4)" in done.stderr
    assert f"Checked: {CHECK} (exit 4)\nNot verified: the check did not pass.\n" in done.stderr
    assert "It was run 3 times" in done.stderr and "Changed" not in done.stderr
    assert [message["role"] for message in server.last["messages"][1:]] == [
        *("user", "assistant", "user", "assistant", "user")
    ]
    shown = json.loads(cli("runs", "show", "--json").stdout)
    result = shown["events"][-1]["result"]
    assert (shown["verified"], result["error"]) == (False, {"code": "check_failed"})

    resumed = soba.run(session=result["session_id"])
    assert resumed.verified is None and json.dumps(server.last).count("WRONG_42") == 3


def test_the_setting_checks_only_after_a_change(soba, server):
    overrides = {"checkCommand": CHECK, "checkAttempts": 2}
    events = soba.events("An answer.", overrides=overrides)
    assert (events[-1].result.verified, checks_started(events)) == (None, [])
    assert lines(events[-1].result) == []
    assert soba.run(SPENT, overrides=overrides).verified is None

    # Putting the file back is no way out of the second check.
    result = soba.run(write("wrong"), "One.", bash("rm answer"), "Two.", overrides=overrides)
    assert (result.error.code, result.verified, result.changed) == ("check_failed", False, ())

    result = soba.run(write("right"), SPENT, overrides=overrides)
    assert (result.error.code, result.verified) == ("quota", False)
    assert lines(result)[-1] == "Not verified: the run ended before its check passed."


def test_a_check_that_writes_files_passes_and_is_undone_with_the_run(soba, workspace):
    def bash(command: str):
        """Stands in for Soba's."""
        raise AssertionError(command)

    command = "sleep 0.05; echo ok > report.xml"
    overrides = {"limits.commandTimeoutMs": 1}
    result = soba.run(write("right"), "Done.", check=command, tools=[bash], overrides=overrides)
    assert lines(result) == [
        "Changed: answer, report.xml",
        f"Checked: {command} (exit 0)",
        "Verified: the check passed.",
    ]
    assert cli("undo").returncode == 0 and list(workspace.iterdir()) == []


def test_the_check_is_sandboxed_and_its_output_is_masked_and_bounded(soba, server, home, workspace):
    (workspace / "leak").write_text(key := "sk-made-up-0123456789")
    command = f"touch {home}/out; seq 100000; cat leak; exit 1 # {key}"
    overrides = {"apiKey": key, "checkAttempts": 2}
    events = soba.events("One.", "Two.", check=command, overrides=overrides)
    told = server.last["messages"][-1]["content"]
    assert "\n100000\n" in told and len(told) < 17_000
    assert key not in told + repr(events) and not (home / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"denyCommands": ["touch"]}, "denyCommands forbids `touch`"),
        ({"permissions": "ask"}, "nobody is there to ask"),
        ({"permissions": "read-only"}, "In read-only mode, the model cannot fix that"),
    ],
)
def test_what_the_model_cannot_fix_ends_the_run(soba, server, workspace, overrides, reason):
    result = soba.run("Done.", check="touch ran", overrides=overrides)
    assert (result.status, result.error.code, result.verified) == ("failed", "check_failed", False)
    assert reason in result.error.message
    assert "Do not" not in result.error.message and "Do without" not in result.error.message
    assert len(server.requests) == 1 and not (workspace / "ran").exists()


def test_in_ask_mode_the_check_asks(soba):
    asked = []
    options = {
        "overrides": {"permissions": "ask"},
        "approve": lambda r: not asked.append(r.subject),
    }
    assert soba.run("Done.", check="true", **options).verified is True
    assert asked == ["true"]


@SLOW
def test_a_timeout_is_a_failure(soba, server):
    overrides = {"bashMaxTimeoutSeconds": 1, "checkAttempts": 1}
    result = soba.run("Done.", check="sleep 60", overrides=overrides)
    assert (result.verified, checks(result)) == (False, [("sleep 60", None)])
    assert "timed out after 1 s" in result.error.message
    assert "--bash-max-timeout-seconds" in result.error.message


@SLOW
def test_the_time_limit_ends_a_check(soba):
    soba.server.otherwise = "Done."
    result = soba.run(check="sleep 60", overrides={"maxRunMinutes": 0.005})
    assert (result.error.code, result.verified) == ("max_run_minutes", False)


def test_the_cost_limit_spans_the_attempts(server):
    server.otherwise = Turn("Done.", input_tokens=600)
    overrides = defining(server.provider(pricing={"input": 1000, "output": 0}))
    result = api.run("The task", check="exit 1", max_cost=1, overrides=overrides)
    assert (result.error.code, result.verified, len(server.requests)) == ("max_cost", False, 2)
    assert checks(result) == [("exit 1", 1)]


def test_a_session_has_a_check_a_run_can_replace_it_and_a_cancel_ends_it(soba, server):
    server.otherwise, events = "Done.", []

    async def main():
        async with api.open_session(**soba.options(check="true")) as session:

            def cancel_on_output(event):
                events.append(event)
                if event.type == "tool_output":
                    session.cancel()

            cancelled = await session.run("1", check=waiting, on_event=cancel_on_output)
            streamed = [event async for event in session.stream("2", check="exit 0")]
            return cancelled, streamed[-1].result, await session.run("3")

    waiting = "seq 100; sleep 60"
    cancelled, own, inherited = asyncio.run(main())
    assert (cancelled.status, cancelled.verified) == ("cancelled", False)
    assert checks(cancelled) == [(waiting, None)] and len(of_type(events, "tool_finished")) == 1
    assert (own.verified, checks(own)) == (True, [("exit 0", 0)])
    assert (inherited.verified, checks(inherited)) == (True, [("true", 0)])


def test_what_the_user_types_during_a_check_is_done_and_checked_too(soba, server):
    server.play("One.", write("x"), "Two.")
    events, options = [], SessionOptions(check="test ! -e answer")
    config = load(**soba.options({"checkAttempts": 1}))

    async def main():
        async with open_local(config, options) as session:

            def steer_once(event):
                events.append(event)
                if checks_started(events) == [event]:
                    session.steer("Write the answer too")

            return await session.run("The task", steer_once)

    result = asyncio.run(main())
    assert server.requests[1]["messages"][-1]["content"] == "Write the answer too"
    assert (result.text, result.verified, len(checks_started(events))) == ("Two.", False, 2)


def test_a_child_run_has_no_check_of_its_own(soba, server):
    script = task(), write("right"), "The child's.", "The parent's."
    events = soba.events(*script, overrides={"checkCommand": CHECK})
    child = child_events(events, "run_finished")[0].result
    assert events[-1].result.verified is True
    assert (child.verified, child.checks, len(checks_started(events))) == (None, (), 1)


@SLOW
def test_the_runtime_that_takes_over_gets_the_failure(server, monkeypatch):
    configure(**defining(server.provider()))
    server.play("One.", SPENT)
    with codex.Harness(monkeypatch) as agent:
        agent.play(agent.patch("*** Add File: answer", "+right"), "Two.")
        options = {"runtimes": ["lab", "codex"], "accept": ["local", "own-key"], "handoff": True}
        result = api.run("The task", check=CHECK, **options)
    assert (result.runtime, result.verified) == ("codex", True)
    assert "WRONG_42" in json.dumps(agent.server.requests[0])


def test_attempts_are_counted_across_a_failover(server):
    with ModelServer() as second:
        configure(**defining(server.provider(), second.provider("other")))
        server.play("One.", SPENT)
        second.otherwise, events = "Again.", []
        options = {"runtimes": ["lab", "other"], "handoff": True, "on_event": events.append}
        result = api.run("The task", check="exit 1", **options)
    assert (result.runtime, result.error.code, len(second.requests)) == ("other", "check_failed", 2)
    assert notices(events, "check")[-1] == "Running the check (attempt 3 of 3)."


def test_the_receipt_names_the_existing_tests_that_changed(soba, workspace):
    (workspace / "tests").mkdir()
    for name in ("calc.py", "calc_test.go", "tests/test_a.py", "tests/test_same.py"):
        (workspace / name).write_text("before\n")
    edits = "rm calc_test.go; echo x | tee calc.py tests/test_a.py tests/test_new.py"
    result = soba.run(bash(edits), "Done.", check="true")
    assert result.changed_tests == ("calc_test.go", "tests/test_a.py") and result.verified
    assert lines(result)[1] == "Existing tests changed or deleted: calc_test.go, tests/test_a.py"


def test_test_files_are_recognised_by_convention():
    tests = """
        test_a.py pkg/a_test.py conftest.py app/tests.py tests/data/in.json a_test.go
        pkg/testdata/x src/a.test.tsx a.spec.js src/__tests__/a.js src/__snapshots__/a.snap
        src/test/java/A.java FooTest.java FooIT.java Shop.Tests/A.cs AppTests/A.swift
        src/androidTest/A.kt spec/a_spec.rb src/tests.rs a_unittest.cc a_test.exs FooTest.php
    """
    others = """
        latest.py contest.py src/attest/a.go Latest.java AUDIT.java docs/testing.md
        how-to-test.md pytest.ini openapi.spec.json tests/__pycache__/test_a.pyc tests
    """
    assert [path for path in tests.split() if not is_test_file(path)] == []
    assert [path for path in others.split() if is_test_file(path)] == []


@pytest.mark.parametrize("check", ["", " \n", "a\0b", ["pytest"], True])
def test_a_check_must_be_a_command(soba, server, check):
    with pytest.raises(api.ConfigError, match="`check` must be a command that is not blank"):
        soba.run(check=check)
    assert not server.requests


def test_bad_settings_and_a_repositorys_are_refused(soba):
    done = soba("--check", " ", "task")
    assert done.returncode == 2 and "--check must be a command" in done.stderr
    with pytest.raises(api.ConfigError, match="`check` holds text that is not valid Unicode"):
        soba.run(check="\udcff")
    with pytest.raises(api.ConfigError, match="`checkAttempts` must be a whole number above 0"):
        soba.run(overrides={"checkAttempts": 0})
    with pytest.raises(api.ConfigError, match="`checkCommand` must be a command that is not blank"):
        soba.run(overrides={"checkCommand": " "})
    write_json(".soba/config.json", {"checkCommand": "true", "checkAttempts": 9})
    with pytest.raises(api.ConfigError, match="not `checkCommand`, `checkAttempts`"):
        soba.run()
