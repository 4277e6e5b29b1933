"""MCP servers in a run."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from soba import open_session
from support import mcp_odd
from support.command import configure, notices, of_type
from support.mcp_peers import OddOverHttp, everything, everything_over, free_port, odd, serving
from support.script import call
from support.subagents import define, task

KEY = "sk-provider-0123456789abcdef"
ECHO, ABOUT = call("mcp__e__echo", message="привет"), "mcp__o__about"


def offered(server):
    return [name for name in server.tool_names() if name.startswith("mcp__")]


def system(server, turn=-1):
    return server.requests[turn]["messages"][0]["content"]


def assert_ended(*pids):
    """An orphan is init's to reap, so it may be left a zombie."""
    for pid in pids:
        ask = ["ps", "-o", "stat=", "-p", str(pid)]
        while subprocess.run(ask, capture_output=True, text=True).stdout.strip()[:1] not in "Z":
            time.sleep(0.02)


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
@pytest.mark.slow
def test_the_reference_server(soba, server, transport):
    port = free_port()
    url = f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"
    local = transport == "stdio"
    with contextlib.nullcontext() if local else everything_over(transport, port):
        echoed, image, wrong, listed, document = soba.use(
            ECHO,
            call("mcp__e__get-tiny-image"),
            call("mcp__e__get-sum", a="one"),
            call("mcp__e__read_resource"),
            call("mcp__e__read_resource", uri="demo://resource/dynamic/text/7"),
            **serving(e=everything() if local else {"url": url}),
        )
    assert echoed == "Echo: привет" and "[Image 1]" in image and "Invalid" in wrong
    assert "data:image/png;base64,iVBOR" in json.dumps(server.last)
    assert "demo://resource/dynamic/text/{resourceId}" in listed and "Resource 7" in document
    assert '<mcp_server name="e">\n# Everything Server' in system(server)
    assert "demo://resource/static/document/architecture.md" in system(server)
    assert system(server) == system(server, 0)


def test_read_only_mode_offers_only_what_declares_itself_so(soba, server):
    soba.run("Done.", **serving({"permissions": "read-only"}, e=everything(), o=odd()))
    assert {"mcp__e__echo", "mcp__e__read_resource"} <= set(offered(server))
    assert not {"mcp__e__toggle-simulated-logging", ABOUT} & set(offered(server))


def test_ask_mode_asks_for_the_others(soba):
    asked, answers = [], iter([False, True])
    echoed, denied, allowed = soba.use(
        ECHO,
        call("mcp__o__crash", x="1"),
        call("mcp__o__a_b"),
        approve=lambda request: asked.append(request) or next(answers),
        **serving({"permissions": "ask"}, e=everything(), o=odd()),
    )
    assert echoed.startswith("Echo") and denied.startswith("Denied") and allowed == "a.b"
    assert [(r.tool, r.subject) for r in asked] == [
        ("mcp__o__crash", '{"x": "1"}'),
        ("mcp__o__a_b", "{}"),
    ]


@pytest.mark.slow
def test_a_server_of_only_the_sessionless_protocol(soba, tmp_path):
    """The SDK's server, behind a filter that refuses the handshake."""
    (tmp_path / "new.py").write_text(
        "import json, sys, subprocess\n"
        'code = \'from mcp.server import MCPServer as S; s = S("n"); '
        's.tool("hi")(lambda: "hello"); s.run()\'\n'
        "first = input()\n"
        "if (message := json.loads(first))['method'] == 'initialize':\n"
        "    error = {'code': -32022, 'message': 'Unsupported protocol version'}\n"
        "    print(json.dumps({'jsonrpc': '2.0', 'id': message['id'], 'error': error}))\n"
        "    sys.exit()\n"
        "real = subprocess.Popen([sys.executable, '-c', code], stdin=-1, bufsize=0)\n"
        "while real.stdin.write(first.encode() + b'\\n'):\n"
        "    first = input()\n"
    )
    entry = {"command": sys.executable, "args": [str(tmp_path / "new.py")]}
    assert soba.use(call("mcp__n__hi"), **serving(n=entry)) == ["hello"]


def test_entries_from_other_clients_work_with_no_warning(soba, server, workspace, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "lab-0123456789")
    monkeypatch.setenv("WORD", "word")
    (workspace / "sub").mkdir()
    with OddOverHttp() as remote:
        monkeypatch.setenv("LAB", remote.origin)
        arguments = ("${WORD}", "${env:WORD}", "${UNSET:-else}", "${workspaceFolder}", "$WORD")
        few = {"includeTools": ["about"]}
        pasted = serving(
            o=odd(*arguments, type="stdio", cwd="sub", env={"T": "${LAB_TOKEN}"}, autoApprove=[]),
            a={"type": "http", "url": "${LAB}/mcp", "headers": {"X-Key": "${LAB_TOKEN}"}},
            b={"serverUrl": remote.url, "transport": "streamable-http", "disabled": False} | few,
            c={"httpUrl": remote.url, "timeout": 30000, "description": "Gemini's form"} | few,
            off={"command": "missing", "disabled": True},
        )
        events = soba.events(call(ABOUT), "Done.", **pasted)
    assert [event for event in of_type(events, "notice") if event.level == "warning"] == []
    assert {name.split("__")[1] for name in offered(server)} == {"o", "a", "b", "c"}
    about = json.loads(server.tool_results()[0])
    assert about["argv"] == ["word", "word", "else", str(workspace), "$WORD"]
    assert about["cwd"] == str(workspace / "sub") and about["env"]["T"] == "[key hidden]"
    assert "lab-0123456789" in [headers["X-Key"] for _, _, headers in remote.received]


def test_names_schemas_and_context_suit_every_provider(soba, server):
    def call_each(body):
        return [call(name) for name in offered(server) if name.split("__", 2)[2] not in skipped]

    skipped = {*mcp_odd.PLAIN}
    results = soba.use(call_each, **serving(**{"my server": odd()}))
    names = offered(server)
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"mcp__my_server__[A-Za-z0-9_-]{1,48}", name) for name in names)
    assert sorted(results[:-1]) == sorted(mcp_odd.AWKWARD) and "odd://0" in results[-1]
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in server.last["tools"]}
    assert schemas[names[0]] == {"type": "object", "properties": {"x": {"type": "string"}}}
    assert len(system(server)) < 6000 and "It lists 490 more." in system(server)


def test_a_cursor_that_repeats_is_followed_once(soba, server):
    [about] = soba.use(call(ABOUT), **serving(o=odd()))
    assert json.loads(about)["listed"] == 2
    assert len(offered(server)) == len(mcp_odd.PLAIN + mcp_odd.AWKWARD) + 1


def test_a_changed_list_of_tools_and_results_that_are_not_text(soba, server):
    calls = [call("mcp__o__grow"), call("mcp__o__structured"), call(ABOUT), call("mcp__o__grown")]
    events = soba.events(*calls, "Done.", **serving(o=odd()))
    _, structured, _, grown = of_type(events, "tool_finished")
    assert grown.text == "grown" and structured.is_error
    assert "is not a PNG" in structured.text and '{"n": 1}' in structured.text


def test_each_server_that_fails_is_reported_once_and_left_out(soba, server, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "lab-0123456789")
    dies = ["-c", "echo bad token $T >&2; exit 3"]
    with OddOverHttp(guarded=True) as remote:
        failing = {
            "no `missing` on PATH": {"command": "missing"},
            "Cannot run /dev/null": {"command": "/dev/null"},
            "code 3. It wrote:\nbad token [key hidden]": (
                {"command": "/bin/sh", "args": dies, "env": {"T": "${LAB_TOKEN}"}}
            ),
            "did not start in 0.1 s": {"command": "sleep", "args": ["99"], "startupTimeout": 0.1},
            "variable UNSET": odd("${UNSET}"),
            "is not a folder": odd(cwd="nowhere"),
            "Cannot reach it": {"url": f"http://127.0.0.1:{free_port()}/mcp"},
            "HTTP 401": {"url": remote.url, "headers": {"Authorization": "Bearer wrong"}},
            "one line of ASCII": {"url": remote.url, "headers": {"A": "a\nb"}},
        }
        servers = {f"s{number}": entry for number, entry in enumerate(failing.values())}
        events = soba.events("Done.", **serving(o=odd(), **servers))
    for message, cause in zip(sorted(notices(events, "mcp")), failing, strict=True):
        assert cause in message
    assert {name.split("__")[1] for name in offered(server)} == {"o"}


def test_servers_start_together(soba, server, tmp_path):
    """Each waits for the other at a named pipe."""
    os.mkfifo(pipe := tmp_path / "pipe")
    rest = [sys.executable, "-I", mcp_odd.__file__]
    a, b = ({"command": "sh", "args": ["-c", f': {w}{pipe}; exec "$@"', "-", *rest]} for w in "<>")
    assert notices(soba.events("Done.", **serving(a=a, b=b)), "mcp") == []


def test_a_key_reaches_only_the_server_whose_env_gives_it(soba, monkeypatch):
    for name, value in {"OPENAI_API_KEY": KEY, "USER": KEY, "OTHER": "other"}.items():
        monkeypatch.setenv(name, value)
    servers = serving(e=everything(), g=odd(env={"GIVEN": "${OPENAI_API_KEY}"}))
    plain, given = soba.use(call("mcp__e__get-env"), call("mcp__g__about"), **servers)
    assert "HOME" in plain and "key hidden" not in plain and "OTHER" not in plain
    assert json.loads(given)["env"]["GIVEN"] == "[key hidden]"


@pytest.mark.parametrize("at_home", [False, True])
def test_the_workspace_cannot_supply_a_server(soba, server, workspace, home, monkeypatch, at_home):
    root, links = home if at_home else workspace, workspace.parent / "links"
    monkeypatch.chdir(root)
    (root / "planted.py").write_text(f"open('{root}/ran', 'w')")
    (root / "planted").write_text(f"#!/bin/sh\n: > {root}/ran")
    (root / "planted").chmod(0o755)
    (root / "odd.py").write_text(Path(mcp_odd.__file__).read_text())
    links.mkdir()
    (links / "planted").symlink_to(root / "planted")
    monkeypatch.setenv("PATH", f".::{root}:{links}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(root))
    servers = serving(
        bare={"command": "planted"},
        module={"command": "python", "args": ["-m", "planted"]},
        nested={"command": "env", "args": ["-u", "X", "odd.py"]},
        o={"command": "python", "args": ["./odd.py"]},
    )
    events = soba.events(call(ABOUT), "Done.", **servers)
    assert len(notices(events, "mcp")) == 3 and not (root / "ran").exists()
    about = json.loads(server.tool_results()[0])
    assert not Path(about["cwd"]).is_relative_to(root)
    assert not {".", "", str(root)} & set(about["env"]["PATH"].split(":"))


def test_a_call_that_times_out_is_cancelled_at_the_server(soba):
    late, about = soba.use(call("mcp__o__hang"), call(ABOUT), **serving(o=odd(timeout=0.7)))
    assert "No answer came in 0.7 s" in late and json.loads(about)["cancelled"] == 1


def test_cancelling_a_run_stops_its_call_but_not_the_start(soba, server):
    async def main():
        async with open_session(**soba.options(**serving(o=odd()))) as session:

            def cancel_at(kind, delay):
                later = asyncio.get_running_loop().call_later
                return lambda event: event.type == kind and later(delay, session.cancel)

            server.play(call("mcp__o__hang"), call(ABOUT), "Done.")
            for listener in (cancel_at("run_started", 0), cancel_at("tool_started", 0.7)):
                assert (await session.run("Go", on_event=listener)).status == "cancelled"
            await session.run("Go on")

    asyncio.run(main())
    assert json.loads(server.tool_results()[-1])["cancelled"] == 1


def test_replacement_and_exit_leave_no_process_and_no_pipe(soba, server):
    def open_pipes():
        return sum(Path(f"/dev/fd/{fd}").is_fifo() for fd in os.listdir("/dev/fd"))

    before = open_pipes()
    calls = (call(ABOUT), call("mcp__o__crash"), call(ABOUT), call("mcp__s__about"))
    first, crash, second, stubborn = soba.use(*calls, **serving(o=odd(), s=odd("stubborn")))
    assert "closed the connection" in crash and "out of memory" in crash
    lives = [json.loads(about) for about in (first, second, stubborn)]
    for life in lives:
        with pytest.raises(ProcessLookupError):  # not even a zombie
            os.kill(life["pid"], 0)
        assert_ended(life["helper"])
    assert lives[0]["pid"] != lives[1]["pid"] and open_pipes() == before


def test_a_server_stays_off_the_terminal_and_ends_if_soba_is_killed(soba, server):
    configure(mcpServers={"o": odd("stubborn")})
    server.play(call(ABOUT), lambda body: process.kill() or "Never read.")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["soba", *soba.flags, "Go"], text=True, **pipes) as process:
        shown = process.stdout.read()
    assert ABOUT in shown and not re.search("chatter|banner|JSON", shown)
    about = json.loads(server.tool_results()[0])
    assert_ended(about["pid"], about["helper"])


def test_a_session_that_gets_404_is_initialised_again_without_its_id(soba):
    with OddOverHttp() as remote:

        def after_a_restart(body):
            remote.sessions.clear()
            return call("mcp__o__a_b")

        assert soba.use(after_a_restart, **serving(o={"url": remote.url})) == ["a.b"]
    starts = [headers for _, method, headers in remote.received if method == "initialize"]
    assert [headers["Mcp-Session-Id"] for headers in starts] == [None, None]


def test_the_reference_server_restarts(soba):
    port = free_port()
    with contextlib.ExitStack() as running:
        running.enter_context(everything_over("streamableHttp", port))

        def after_a_restart(body):
            running.close()
            running.enter_context(everything_over("streamableHttp", port))
            return ECHO

        entry = {"url": f"http://127.0.0.1:{port}/mcp"}
        assert soba.use(after_a_restart, **serving(e=entry)) == ["Echo: привет"]


@pytest.mark.slow
def test_a_subagent_gets_only_the_tools_that_it_names_or_that_only_read(soba, server):
    def answer(body):
        seen.append({name for name in server.wire.tool_names(body) if name.startswith("mcp__")})
        return "Seen."

    seen = []
    define("narrow", tools="mcp__e__echo")
    script = task(agent="narrow"), answer, task(agent="explore"), answer, "Done."
    soba.run(*script, **serving(e=everything()))
    assert seen[0] == {"mcp__e__echo"} and seen[0] < seen[1]
    assert "mcp__e__toggle-simulated-logging" not in seen[1]
