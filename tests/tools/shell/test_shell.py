"""The bash tool: results, limits, the environment, and the life of a command's processes."""

import asyncio
import fcntl
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from soba import open_session
from support.command import of_type, write_json
from support.script import bash, call

KEY = "sk-test-0123456789abcdef"
FULL = {"permissions": "full"}

# Each child inherits a lock, so the lock is free exactly when all of them have ended.
CHILDREN = (
    "exec 9> lock; flock 9; trap '' TERM; sleep 600 & (setsid sleep 600 &) ; "
    "timeout 600 sh -c 'touch started; exec sleep 600' & "
    "until [ -e started ]; do sleep 0.01; done; touch ready"
)


@pytest.fixture(params=["bubblewrap", "landlock", "none"])
def anywhere(request, monkeypatch):
    """Keywords that run commands under each back end in turn."""
    monkeypatch.setenv("SOBA_SANDBOX", request.param)
    return {"approve": lambda request: True}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ended():
    with open("lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def ready():
    return os.path.exists("ready")


def log_in(body):
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    return re.search(r"/\S+\.log", results[0])[0]


def test_a_result_has_both_streams_and_the_exit_code(soba, workspace, anywhere):
    events = soba.events(
        bash("pwd; echo err >&2; exit 3"),
        bash("true"),
        bash("kill -KILL $$"),
        bash(r"printf 'a\377é'"),
        "Done.",
        **anywhere,
    )
    assert soba.server.tool_results() == [
        f"{workspace}\nerr\n[Exit code 3.]",
        "[No output.]",
        "[Exit code 137.]",
        "a\ufffdé",
    ]
    assert [event.exit_code for event in of_type(events, "tool_finished")] == [3, 0, 137, 0]


def test_the_spec_is_small_and_the_same_in_every_mode(soba):
    specs = set()
    for mode in ("read-only", "ask", "auto", "full"):
        soba.use(overrides={"permissions": mode})
        tools = soba.server.last["tools"]
        specs |= {json.dumps(tool) for tool in tools if tool["function"]["name"] == "bash"}
    assert len(specs) == 1
    [spec] = specs
    assert len(spec) < 600 and "may be sandboxed" not in spec


def test_a_run_with_no_command_loads_no_parser(soba):
    soba.server.play("Hello.")
    imports = soba("Hi", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "soba.tools.shell" in imports
    unused = (
        r"tree_sitter|pypdfium2|apply_patch|notebook|diagnostics\.(client|syntax)|search\.globs"
    )
    assert not re.search(unused, imports)


def test_bad_arguments_go_back_to_the_model(soba):
    results = soba.use(bash(" "), bash("echo \0"), bash("true", timeout=-1))
    assert "blank" in results[0] and "NUL" in results[1] and "timeout" in results[2]


@pytest.mark.slow
def test_a_command_reaches_bash_as_it_was_written(soba, anywhere):
    chance = random.Random(7)
    pieces = [*"'\"`$\\!#;{}()*~ \t\r\n\x01\x7f", "\\\n", "$(id)", "é", "\x81\x88", "日本", "😀"]
    texts = ["".join(chance.choices(pieces, k=size)) for size in (3, 30, 300, 30_000)]
    commands = [f'printf %s "$BASH_EXECUTION_STRING" > {n}; exit\n{t}' for n, t in enumerate(texts)]
    soba.use(*map(bash, commands), **anywhere)
    assert [Path(str(n)).read_bytes().decode() for n in range(len(texts))] == commands


def test_a_closed_session_leaves_no_process_or_open_file(soba, anywhere):
    def held():
        return set(psutil.Process().children(recursive=True)), tables()

    def tables():
        return [f for f in psutil.Process().open_files() if f.path.endswith("mountinfo")]

    before = held()
    soba.use(bash("true"), bash("true", escalate="to look"), *[bash("true")] * 2, **anywhere)
    children, files = held()
    assert children <= before[0] and files == before[1]


def test_nothing_waits_for_a_key(soba, anywhere):
    [result] = soba.use(
        bash("cat; tty; (: </dev/tty) 2>/dev/null || git var GIT_PAGER"), **anywhere
    )
    assert result == "not a tty\ncat\n"


def test_children_end_with_the_shell(soba, anywhere):
    def after(body):
        eventually(ended)
        return "Done."

    assert soba.run(bash(f"{CHILDREN}; echo last"), after, **anywhere).status == "completed"
    assert soba.server.tool_results() == ["last\n"]


def test_output_that_trails_the_shell_is_kept(soba, anywhere):
    assert soba.use(bash("echo late > >(cat)"), **anywhere) == ["late\n"]


def test_a_timeout_ends_an_endless_pipeline(soba, workspace, anywhere):
    (workspace / "lock").touch()  # a command that changes a file is not listed as a check
    command = "exec 9> lock; flock 9; trap '' TERM; yes | cat > /dev/null"
    result = soba.run(bash(command, timeout=0.1), "Done.", **anywhere)
    assert "Timed out after 0.1 s" in soba.server.tool_results()[0]
    assert result.checks[0].exit_code is None
    eventually(ended)


def test_the_default_timeout_and_the_ceiling(soba):
    overrides = {"bashMaxTimeoutSeconds": 1, "limits": {"commandTimeoutMs": 50}}
    default, capped = soba.use(bash("sleep 60"), bash("sleep 60", timeout=60), overrides=overrides)
    assert "after 0.05 s" in default and "larger `timeout`" in default
    assert "after 1 s" in capped and "larger `timeout`" not in capped


def test_cancelling_ends_every_child_and_the_session_continues(soba, anywhere):
    async def scenario():
        async with open_session(**soba.options(**anywhere)) as session:
            running = asyncio.create_task(session.run("Wait"))
            await asyncio.to_thread(eventually, ready)
            session.cancel()
            assert (await running).status == "cancelled"
            eventually(ended)
            assert (await session.run("Go on")).status == "completed"

    soba.server.play(bash(f"{CHILDREN}; wait"), bash("echo again"), "Done.")
    asyncio.run(scenario())
    assert soba.server.tool_results()[-1] == "again\n"


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock", "none"])
def test_children_die_when_soba_is_killed(soba, sandbox):
    soba.server.play(bash(f"{CHILDREN}; wait"))
    arguments = [
        "soba",
        *soba.flags,
        "--permissions",
        "full" if sandbox == "none" else "auto",
        "Go",
    ]
    environment = os.environ | {"SOBA_SANDBOX": sandbox}
    with subprocess.Popen(arguments, env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            eventually(ready)
        finally:
            process.send_signal(signal.SIGKILL)
    eventually(ended)


def test_long_output_keeps_head_and_tail_and_spills_the_rest(soba):
    events = []
    result, spilled = soba.use(
        bash("seq 5000; exit 1"),
        lambda body: call("read", path=log_in(body), offset=2500, limit=1),
        overrides={"limits": {"commandOutputBytes": 1000}},
        on_event=events.append,
    )
    assert len(result.encode()) <= 1000
    assert result.startswith("1\n2\n") and result.endswith("5000\n[Exit code 1.]")
    assert spilled.startswith("2500\n")
    live = "".join(event.text for event in events if event.type == "tool_output")
    assert live.startswith("1\n2\n") and len(live) <= 1000


@pytest.mark.parametrize("limit", [1, 40, 200])
def test_a_tiny_limit_holds(soba, limit):
    overrides = {"limits": {"commandOutputBytes": limit}}
    [result] = soba.use(bash("yes é | head -500; touch ../beside"), overrides=overrides)
    assert len(result.encode()) <= limit


@pytest.mark.parametrize(
    "flood",
    [
        "tr '\\0' x < /dev/zero",
        pytest.param("cat /dev/zero", marks=pytest.mark.slow),
        pytest.param("yes $'\\e[31ma coloured line of some length\\e[0m'", marks=pytest.mark.slow),
    ],
)
def test_a_flood_of_output_fills_neither_memory_nor_disk(soba, flood):
    count = bash("cat $TMPDIR/output-* | wc -c")
    soba.server.play(bash(f"{flood} | head -c 200000000"), count, "Ok.")
    # A child's peak starts from its parent's size, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    arguments = [sys.executable, "-c", measure, "soba", *soba.flags, "Go"]
    assert int(subprocess.check_output(arguments, stdin=subprocess.DEVNULL)) < 100 * 1024
    assert int(soba.server.tool_results()[1]) == 8 << 20


def test_only_the_latest_spill_files_are_kept(soba):
    overrides = FULL | {"limits": {"commandOutputBytes": 300}}
    calls = [bash(f"seq {number} 999") for number in range(20)]
    assert soba.use(*calls, bash("ls $TMPDIR/*.log | wc -l"), overrides=overrides)[-1] == "16\n"


def test_a_result_holds_30_kb_unless_a_layer_sets_the_limit(soba, workspace):
    def sizes(**options):
        events = soba.events(bash("seq 20000"), "Done.", overrides=FULL | options)
        live = "".join(event.text for event in of_type(events, "tool_output"))
        return soba.server.tool_results()[0], len(live)

    whole = "".join(f"{number}\n" for number in range(1, 20001))
    result, live = sizes(contextWindow=1_000_000)
    assert 29_000 < len(result) <= 30_000 and "; all in /" in result
    assert live == len(whole)
    write_json(workspace / ".soba/config.json", {"limits": {"commandOutputBytes": 131072}})
    assert sizes(contextWindow=1_000_000) == (whole, len(whole))


def test_the_environment_is_small_and_holds_no_key(soba, monkeypatch):
    variables = {"TAVILY_API_KEY": "short", "COPY": f"Bearer {KEY}", "NAMED": "1", "OTHER": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    events = []
    overrides = {"apiKey": KEY, "commandEnv": ["TAVILY_API_KEY", "COPY", "NAMED"]}
    for result in soba.use(
        bash("env"),
        bash("env", escalate="to see"),
        overrides=overrides,
        approve=lambda request: True,
        on_event=events.append,
    ):
        names = {line.partition("=")[0] for line in result.split("\n")}
        assert names >= {"PATH", "HOME", "TMPDIR", "LANG", "NAMED"}
        assert not names & {"TAVILY_API_KEY", "COPY", "OTHER"}
    [notice] = [e for e in events if e.type == "notice" and e.code == "key_withheld"]
    assert "TAVILY_API_KEY" in notice.message


def test_a_key_printed_in_pieces_is_hidden_everywhere(soba, workspace):
    (workspace / "key").write_text(KEY)
    events = []
    result, on_disk = soba.use(
        bash("head -c 18 key; sleep 0.05; tail -c +19 key; echo; cut -c3- key; seq 999"),
        bash("grep -cFf key $TMPDIR/*.log"),
        overrides={"apiKey": KEY, "limits": {"commandOutputBytes": 1000}},
        on_event=events.append,
    )
    assert result.startswith("[key hidden]\n[key hidden]\n1\n")
    assert on_disk.startswith("0\n")
    assert KEY[:9] not in "".join(event.text for event in events if event.type == "tool_output")


def test_a_background_command_logs_and_ends_with_the_session(soba, anywhere):
    def read_log(body):
        eventually(ready)
        eventually(lambda: os.path.getsize(log_in(body)))
        assert not ended()
        return call("read", path=log_in(body))

    command = bash(f"echo serving; {CHILDREN}; wait", background=True)
    assert soba.use(command, read_log, **anywhere)[1] == "serving\n"
    eventually(ended)


def test_stopping_a_job_ends_all_of_its_processes(soba, anywhere):
    def stop(body):
        eventually(ready)
        return call("jobs", action="stop", id=1)

    command = bash(f"{CHILDREN}; wait", background=True)
    results = soba.use(command, stop, bash("flock -w 30 lock echo ended"), **anywhere)
    assert results[2] == "ended\n"


def test_a_background_log_is_capped_and_ends_with_the_exit_code(soba):
    def inspect(body):
        log = log_in(body)
        return bash(f"until grep -q Exit {log}; do sleep 0.02; done; wc -c < {log}; tail -3 {log}")

    _, result = soba.use(bash("seq 2000000; exit 4", background=True), inspect)
    size, ending = result.split("\n", 1)
    assert int(size) <= 8 << 20
    assert ending == "2000000\n\n[Exit code 4.]\n"


def test_only_keys_are_masked_and_not_the_words_around_them(soba, workspace, home, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/opt/warehouse/bin")
    server = {
        "disabled": True,
        "command": "server",
        "args": ["--api-key", "given-as-flag", "--sort-key=wordpiece"],
        "env": {"PGPASSWORD": "postgres", "SSH_KEY_PATH": f"{home}/id", "A_SECRET": "warehouse"},
    }
    remote = {"disabled": True, "url": "http://127.0.0.1:9/?features=database&code=in-the-query"}
    words = "database postgres wordpiece lm-studio"
    (result,) = soba.use(
        bash(f"echo {words} $HOME ${{PATH##*:}} given-as-flag in-the-query"),
        overrides={"mcpServers": {"a": server, "b": remote}, "apiKey": "lm-studio"},
    )
    assert result == f"{words} {home} /opt/[key hidden]/bin [key hidden] [key hidden]\n"
