"""A command that is too long to be one argument runs as a short one does."""

import random
import subprocess
from pathlib import Path

import pytest

from soba.tools.shell.long_command import bash_invocation
from support.sandbox import eventually
from support.script import bash, call

FULL = {"permissions": "full"}
PADDING = f"# {'é' * 70_000}\n"


def heredoc(name, text):
    return f"cat > {name} <<'END'\n{text}END\n"


def text_of(size):
    pieces = [*"'\"`$\\!#;|{}()*~ \t\r\n\x01\x7f", "\\\n", "$(id)", " trap ", "é", "日本", "😀"]
    block = "".join(random.Random(16).choices(pieces, k=500)) + "\n"
    return block * (size // len(block.encode()) + 1)


@pytest.mark.parametrize("size", [143_000, pytest.param(2_200_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "none"])
def test_a_long_heredoc_arrives_whole(soba, monkeypatch, backend, size):
    monkeypatch.setenv("SOBA_SANDBOX", backend)
    text = text_of(size)

    def finish(body):
        eventually(Path("done").exists)
        return "Done."

    soba.run(
        bash(heredoc("first", text) + "cat; echo $0 $#; ls /proc/self/fd | wc -l"),
        bash(heredoc("piped", text) + "(exit 3) | cat"),
        bash(heredoc("background", text) + "touch done", background=True),
        finish,
        approve=lambda request: True,
        overrides={"contextWindow": 100_000_000},
    )
    first, piped, _ = soba.server.tool_results()
    assert first == "bash 0\n4\n"
    assert piped.startswith("[Exit code 3 from stage 1")
    for name in ("first", "piped", "background"):
        assert Path(name).read_bytes() == text.encode()


@pytest.mark.parametrize(
    "script",
    [
        'echo "$0" $# $LINENO "$IFS" "$LC_ALL" $-\nnonesuch\necho $LINENO; exit 7',
        "f() {\n  echo $LINENO ${FUNCNAME[*]}\n}\nf; read line; echo $?; x=é; echo ${#x}",
        "set -e; false && true; echo on; false; echo never",
        "trap 'echo bye $?' EXIT; (exit 4)",
        "trap 'echo err $LINENO' ERR\nfalse",
        "shopt -s extglob\necho @(none|such)",
        "echo ${#BASH_EXECUTION_STRING} | tr -d 0-9; return; cat <<END\nunended",
    ],
)
def test_a_long_command_behaves_as_a_short_one(script):
    def outcome(command):
        argv, stdin = bash_invocation("bash", command)
        done = subprocess.run(argv, input=stdin, capture_output=True, timeout=30)
        return done.returncode, done.stdout, done.stderr

    assert outcome(PADDING + script) == outcome(f"#\n{script}")


def test_commands_on_both_sides_of_the_kernels_limit_run(soba):
    commands = ["echo ran #".ljust(size, "x") for size in (131_071, 131_072)]
    commands.append("echo ran | cat #".ljust(131_071, "x"))
    overrides = FULL | {"contextWindow": 1_000_000}
    assert soba.use(*map(bash, commands), overrides=overrides) == ["ran\n"] * 3


def test_no_part_of_a_command_that_was_cut_short_runs():
    argv, stdin = bash_invocation("bash", f"echo ran\n{PADDING}")
    done = subprocess.run(argv, input=stdin[:-9], capture_output=True, timeout=30)
    assert (done.returncode, done.stdout) == (126, b"")


def test_the_rules_see_past_a_long_heredoc(soba):
    [result] = soba.use(
        bash(heredoc("file", text_of(143_000)) + "touch denied"),
        overrides={"denyCommands": ["touch"], "contextWindow": 1_000_000},
    )
    assert "denyCommands forbids `touch`" in result and not Path("file").exists()


@pytest.mark.slow
def test_a_command_past_a_limit_is_refused(soba):
    too_long, too_many, too_deep = soba.use(
        bash("#" * ((4 << 20) + 1)),
        bash("echo a b c\n" * 20_000),
        bash("true && " * 17_000 + "true"),
        overrides={"contextWindow": 100_000_000},
    )
    assert "has 4194305 bytes, and the limit is 4194304" in too_long
    assert "too much shell syntax" in too_many and "too much shell syntax" in too_deep


def test_a_long_heredoc_does_not_leave_the_sandbox_beside_a_sandboxed_command(soba):
    escalated = bash(heredoc("file", text_of(143_000)), escalate="to write")

    def stop(body):
        assert not Path("file").exists()
        return call("jobs", action="stop", id=1)

    _, refused, _, allowed = soba.use(
        bash("sleep 60", background=True),
        escalated,
        stop,
        escalated,
        approve=lambda request: True,
        overrides={"contextWindow": 1_000_000},
    )
    assert "Stop the background commands first" in refused and allowed == "[No output.]"
