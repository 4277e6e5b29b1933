"""The one-shot command."""

import json
import os
import signal
import stat
import subprocess

import pexpect
import pytest

from soba.cli.main import main
from soba.cli.table import print_table
from support.command import cli, events_of
from support.script import Fail, Turn, bash, call

EVIL = "\x1b]0;title\x07\x1b[2Jsafe\x9b1m\rtext"


def prompt_of(server):
    return server.last["messages"][-1]["content"]


def start(soba, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(["soba", *soba.flags, *arguments], text=True, **pipes)


def test_stdout_holds_the_answer_alone(soba, server):
    server.play(Turn("Let me look.", [call("search")]), "The answer.")
    done = soba("what", "is", "here")
    assert (done.returncode, done.stdout, prompt_of(server)) == (0, "The answer.\n", "No files.")
    assert server.last["messages"][1]["content"] == "what is here"
    assert "Let me look." in done.stderr and "search" in done.stderr


def test_piped_input_is_added_to_the_task_or_is_the_task(soba, server):
    server.play("One.", "Two.")
    soba("Explain", stdin="\ufeffa log\n")
    assert prompt_of(server) == "Explain\n\na log\n"
    soba(stdin="Just this")
    assert prompt_of(server) == "Just this"


def test_a_task_may_look_like_a_command_or_a_flag(soba, server):
    server.play("Fine.")
    assert soba("--", "config", "--json").stdout == "Fine.\n"
    assert prompt_of(server) == "config --json"


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], "", "no task"),
        (["--bogus", "task"], "", "--bogus"),
        (["--max-turns", "many", "task"], "", "--max-turns"),
        (["--workspace", "/no/such/folder", "task"], "", "not a folder"),
        (["-c", "task"], "", "no session to continue"),
        (["task"], "x" * (9 << 20), "over 8 MiB"),
        (["task"], "a\0b", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_usage(soba, server, arguments, stdin, message):
    done = soba(*arguments, stdin=stdin)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("docter", "Did you mean `soba doctor`? For a task, write: soba -- docter"),
        ("session list --json", "`soba sessions list`"),
        ("help undo", "`soba undo --help`"),
        ("update the readme", "For a task, write: soba -- update"),
        ("sessions are slow", "For a task, write: soba -- sessions"),
        ("sessions list -n -1", "-n"),
        ("--no-color runs show", "There are no runs yet."),
        ("doctor --apikey sk-0123456789abcdefghij", "--apikey …"),
        *(
            (task, "soba login")
            for task in ("logic", "run tests", "help me", "-- docter", "-- help")
        ),
        ("-c run", "no session to continue"),
    ],
)
def test_a_mistyped_command_is_no_task_but_a_short_task_is(words, message, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_wide_characters_keep_a_table_aligned(capsys):
    print_table(("A", "B"), [("汉字", "x"), ("abc", "y")])
    assert capsys.readouterr().out == "A     B\n汉字  x\nabc   y\n"


def test_debug_shows_the_traceback():
    assert "Traceback" in cli("--debug", "--max-turns", "many", "task").stderr


def test_exit_codes(soba, server):
    server.play(Fail(400, "No"), call("search"))
    assert soba("task").returncode == 1
    assert soba("task", "--max-turns", 1).returncode == 3


def test_json(soba, server):
    server.play(call("write", path="a", content="a"), f"Done\u2028{EVIL}")
    done = soba("--json", "task")
    events = events_of(done)
    assert done.stderr == "" and len(done.stdout.splitlines()) == len(events)
    assert not set(done.stdout) & set("\x1b\x9b")
    assert all({"type", "run_id", "seq"} <= event.keys() for event in events)
    result = events[-1]["result"]
    assert (result["text"], result["changed"]) == (f"Done\u2028{EVIL}", ["a"])
    assert set(result) >= {"status", "error", "usage", "cost", "session_id", "runtime", "model"}


def test_control_sequences_never_reach_the_terminal(soba, server, workspace):
    (workspace / "evil").write_text(EVIL)
    calls = [bash("cat evil"), call("write", path=EVIL, content=EVIL), call(EVIL, a=EVIL)]
    server.play(Turn(EVIL, [*calls, call("plan", steps=[EVIL])]), Fail(400, EVIL))
    terminal = soba.terminal("task")
    shown = terminal.read()
    assert "safe" in shown
    assert not any(code in shown for code in ("\x1b]", "\x1b[2J", "\x9b", "\x07", "\rtext"))


def test_no_color(soba, server):
    server.play(call("search"), "One.", call("search"), "Two.")
    assert "\x1b[36m" in soba.terminal("task").read()
    assert "m•" not in soba.terminal("--no-color", "task").read()


def test_approvals_at_a_terminal(soba, server, workspace):
    server.play(*(call("write", path=name, content=f"new {name}") for name in "abcd"), "Done.")
    terminal = soba.terminal("--permissions", "ask", "task")
    for name, answer in zip("abc", ["y", "use c instead", "a"], strict=True):
        terminal.expect_exact(f"+new {name}")
        terminal.expect_exact("Allow?")
        terminal.sendline(answer)
    terminal.expect(pexpect.EOF)
    assert sorted(path.name for path in workspace.iterdir()) == ["a", "c", "d"]
    assert "use c instead" in server.tool_results()[1]


def test_ctrl_c_at_a_question_cancels(soba, server, workspace):
    server.play(bash("touch made"))
    terminal = soba.terminal("--permissions", "ask", "task")
    terminal.expect_exact("Allow?")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130 and not (workspace / "made").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_run_and_the_session_can_continue(soba, server, number):
    server.play(bash("echo begun; sleep 100"), "Went on.")
    with start(soba, "--json", "task") as process:
        while json.loads(process.stdout.readline())["type"] != "tool_output":
            pass
        process.send_signal(number)
        rest, errors = process.communicate()
    assert (process.returncode, errors) == (130, "")
    assert json.loads(rest.splitlines()[-1])["result"]["status"] == "cancelled"
    assert soba("-c", "again").stdout == "Went on.\n"


def test_a_reader_that_leaves_ends_the_run_quietly(soba, server):
    server.otherwise = lambda body: bash(f"sleep 0.1; echo {len(body['messages'])}")
    with start(soba, "--json", "task") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 1)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_output_to_a_full_disk_is_an_error(soba, server):
    server.play("The answer.")
    command = ["sh", "-c", '"$@" > /dev/full', "sh", "soba", *soba.flags, "task"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "soba: Cannot write the output: No space left on device.\n"


def test_the_first_run_creates_a_private_home_with_no_copy_of_the_defaults(soba, server, home):
    server.play("Hi.")
    soba("task")
    assert list(json.loads((home / ".soba/config.json").read_text())) == ["$schema"]
    for path in [home / ".soba", *(home / ".soba").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_version_and_help():
    assert cli("-v").stdout.startswith("soba 0.")
    assert "exit codes" in cli("--help").stdout
    assert [cli(word).stdout for word in ("help", "version")] == [
        cli(flag).stdout for flag in ("-h", "-v")
    ]


def test_a_plain_run_imports_nothing_that_it_does_not_use(soba, server):
    server.play(call("read", path="."), "Done.")
    done = soba("task", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "Done.\n" and "pycurl" in imported
    unused = {"mcp", "acp", "pydantic", "yaml", "argcomplete", "rich", "prompt_toolkit", "numpy"}
    unused |= {
        "httpx2",
        "jsonschema",
        "soba.tools.web_search",
        "soba.tools.web_fetch.urls",
        "w3lib",
        "soba.cli.update_check",
        "soba.tools.mcp",
    }
    assert imported & unused == set()
