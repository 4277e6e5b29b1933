"""A failing stage of a command's final pipeline is reported, and the shell behaves as ever."""

import random
import subprocess
from contextlib import closing

import pytest

from soba.core.formatting import receipt
from soba.policy.check_commands import is_check, pipe_may_hide_failure
from soba.tools.shell.stage_probe import StageProbe
from support.script import bash, call

SLOW = pytest.mark.slow
FULL = {"permissions": "full"}


@pytest.fixture(autouse=True)
def suite(workspace):
    """`./tests CODE` is a test suite that exits with CODE."""
    (workspace / "tests").write_text('#!/bin/sh\necho "suite gave $1"\nexit $1\n')
    (workspace / "tests").chmod(0o755)


def outcomes(soba, commands):
    """Each command's exit code, as its `tool_finished` event has it."""
    events = soba.events([bash(command) for command in commands], "Done.", overrides=FULL)
    codes = [event.exit_code for event in events if event.type == "tool_finished"]
    return dict(zip(commands, codes, strict=True))


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "none"])
def test_a_failing_stage_is_told_to_the_model_and_is_the_checks_code(soba, monkeypatch, backend):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    command, approvals = "./tests 14 2>&1 | tail -4", []
    result = soba.run(
        call("write", path="a", content="a"),
        bash(command),
        bash('ls -A "$TMPDIR"'),
        "Done.",
        approve=lambda request: approvals.append(request.subject) or True,
    )
    _, told, left_behind = soba.server.tool_results()
    assert told == (
        "suite gave 14\n"
        "[Exit code 14 from stage 1 of the pipeline (`tests`), although the last stage gave 0.]"
    )
    assert receipt(result) == [
        ("Changed: a", "changed"),
        (f"Checked: {command} (exit 14)", "failed"),
    ]
    assert ".stages" not in left_behind and "PIPESTATUS" not in str(approvals)


def test_the_code_is_that_of_the_last_failing_stage_of_the_final_pipeline(soba):
    expected = {
        "./tests 0 | tail": 0,
        "./tests 3 | ./tests 4 | cat": 4,
        "./tests 3 | (cat; exit 5)": 5,
        "cd . && timeout 9 ./tests 3 2>&1 | tail -1 # a comment": 3,
        "(cd . && ./tests 3 |& tee /dev/null)": 3,
        "false || ./tests 3 | tail": 3,
        "cat <<'END' | ./tests 3 | tail\ntext\nEND": 3,
        "set -eu; trap 'echo bye' EXIT; ./tests 3 | tail": 3,
        "./tests 3 | head -5": 3,
        "true || ./tests 3 | tail": 0,
        "! ./tests 3 | false": 0,
        "./tests 3 | tail; ./tests 0": 0,
        "grep absent tests | sort": 0,
    }
    assert outcomes(soba, list(expected)) == expected


def test_a_producer_that_head_ended_has_not_failed(soba):
    commands = [
        "yes | head -1",
        "seq 999999 | cat | head -n 2",
        "seq 999999 | grep -q 7",
        "python -S -c 'while 1: print(1)' | head -1",
    ]
    assert outcomes(soba, commands) == dict.fromkeys(commands, 0)
    assert not any("Exit code" in told for told in soba.server.tool_results())


def test_the_shell_does_not_act_on_a_failing_stage(soba):
    told = soba.use(
        bash("set -e; false | cat && echo and; false | cat || echo or; echo $? | cat"),
        bash("trap 'echo exit $?' EXIT; trap 'echo err' ERR; ./tests 3 | tail"),
        overrides=FULL,
    )
    assert told[0] == "and\n0\n"
    assert told[1].startswith("suite gave 3\nexit 0\n[Exit code 3 ")


@pytest.mark.parametrize(
    "command",
    [
        "./tests 3 | tail; echo done",
        "for i in 1; do ./tests 3 | tail; done",
        "time for i in 1; do ./tests 3 | tail; done",
        "sh -c './tests 3 | tail'",
        "./tests 3 | head -1",
    ],
)
def test_a_code_that_cannot_be_known_is_not_reported_as_a_pass(soba, command):
    result = soba.run(call("write", path="a", content="a"), bash(command), "Done.", overrides=FULL)
    assert [(check.exit_code, check.exit_code_hidden) for check in result.checks] == [(None, True)]
    assert receipt(result)[-1] == (
        f"Checked: {command} (result unknown: a pipe or a later command hid the exit code)",
        "unchecked",
    )


def test_a_runs_own_check_fails_by_its_failing_stage(soba, workspace):
    (workspace / "code").write_text("2")
    check = "./tests $(cat code) | tail"
    result = soba.run("Done.", check=check, overrides={"checkAttempts": 1})
    assert (result.verified, result.error.code) == (False, "check_failed")
    assert [(one.command, one.exit_code) for one in result.checks] == [(check, 2)]

    result = soba.run("Done.", bash("echo 0 > code"), "Fixed.", check=check)
    assert (result.verified, result.text) == (True, "Fixed.")
    assert "suite gave 2" in str(soba.server.last)

    result = soba.run("Done.", check="./tests 2 | tail && echo fine")
    assert result.verified is False and "a pipe hid an exit code" in result.error.message


@SLOW
@pytest.mark.parametrize("reader", ["tail -4", "head -500", "head -3", "grep -v x", "tee log"])
@pytest.mark.parametrize("passes", [True, False])
def test_pytest_itself_behind_a_pipe(soba, workspace, reader, passes):
    tests = "".join(f"def test_{n}():\n    assert {passes}\n" for n in range(14))
    (workspace / "test_many.py").write_text(tests)
    check = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q 2>&1 | {reader}"
    assert soba.run("Done.", check=check, overrides={"checkAttempts": 1}).verified is passes


BLOCKS = (
    *("( {} )", "( {})", "(\n{}\n)", "( {}; )", "{{ {}; }}", "if true; then {}; fi"),
    *("if false; then :; else {}; fi", "for i in 1; do {}; done", "case a in a) {};; esac"),
)


def random_line(rng, depth=2):
    """A well-formed command line."""

    def stage():
        if depth and rng.random() < 0.15:
            return rng.choice([*BLOCKS, "echo $( {} )"]).format(random_line(rng, depth - 1))
        return rng.choice(["true", "false", "ok", "bad 2>&1", "bad", ": 'é | )'", "[ a = b ]"])

    def pipeline():
        stages = [stage() for _ in range(rng.choice([1, 2, 2, 3]))]
        return rng.choice(["", "", "", "! "]) + rng.choice([" | ", "|", " |\n"]).join(stages)

    line = pipeline()
    for _ in range(rng.randrange(3)):
        line += rng.choice([" && ", " || ", "; ", "\n", " \\\n&& "]) + pipeline()
    return line


# With SIGPIPE ignored and no complaints shown, a reader that leaves early cannot vary the result.
FUNCTIONS = "trap '' PIPE; ok() { return 0; }; bad() { return 3; }; echo() { :; }\n"
OPENINGS = ("", "", "set -e; ", "set -u; ", "trap 'printf exit$?' EXIT; ", "trap 'printf e' ERR; ")
ENDINGS = ("", "", ";", "\n", " # a | b", " # )\n\n", " <<END\n) | a\nEND", " <<END\nunended")
FRAGMENTS = (
    *("true", "false", "printf a", "|", "|", " | ", " | ", "||", "&&", ";", "\n", "(", ")", "{ "),
    *("; }", " ", " ", "'", '"', "\\", "\\\n", "#", "$(", "`", "!", " 2>&1", "<<E", "\nE\n", "é"),
    *("exit 4", "if ", "; then ", "; fi", "$?", "$_", "\t", "$LINENO"),
)


def run_bash(script):
    done = subprocess.run(["bash", "-c", script], input=b"", capture_output=True, timeout=30)
    return done.returncode, done.stdout


def probe_and_compare(line):
    """Check that the probe changes nothing, and return the stages that it found."""
    with closing(StageProbe(line, None)) as probe:
        if probe.script == line:
            return None
        code, output = run_bash(line)
        assert run_bash(probe.script) == (code, output), line
        return probe.stages() if code == 0 else None


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=SLOW)])
def test_the_probe_changes_no_command_and_gives_each_stage_its_own_code(count):
    rng, known = random.Random(15), 0
    codes = {"ok": 0, "true": 0, "false": 1, "bad": 3, "test": 1}
    for _ in range(count):
        line = FUNCTIONS + rng.choice(OPENINGS) + random_line(rng) + rng.choice(ENDINGS)
        stages = probe_and_compare(line)
        for words, code in zip(*(stages or ((), ())), strict=True):
            assert code == codes.get(words[0], code), line
            known += words[0] in codes
    assert known > count // 10


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=SLOW)])
def test_a_failure_in_the_final_pipeline_is_either_found_or_called_unknown(count):
    rng = random.Random(15)
    for _ in range(count):
        line = rng.choice(["bad | ok", "bad 2>&1 | cat | ok", "ok | bad |& ok"])
        for _ in range(rng.randrange(4)):
            before = random_line(rng) + rng.choice(["; ", "\n"])
            line = rng.choice(["", "", before, "ok && ", "false || "]) + line
            line = rng.choice(["{}", *BLOCKS]).format(line)
        line = FUNCTIONS + line + rng.choice(ENDINGS)
        stages = probe_and_compare(line)
        assert 3 in stages[1] if stages else pipe_may_hide_failure(line), line


@pytest.mark.parametrize("count", [300, pytest.param(30_000, marks=SLOW)])
def test_any_text_is_judged_without_an_error_and_runs_as_it_would_have(count):
    rng = random.Random(15)
    for _ in range(count):
        line = "".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 9)))
        line = rng.choice(["", "false | true", "false | "]) + line
        assert is_check(line, changed_files=False) or not is_check(line, changed_files=True)
        assert "|" in line or not pipe_may_hide_failure(line)
        probe_and_compare(line)
