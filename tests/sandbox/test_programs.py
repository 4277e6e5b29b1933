"""Hooks and MCP servers that run in the sandbox."""

import asyncio
import os
import subprocess
import sys
import uuid
from contextlib import aclosing
from functools import partial
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from soba import ToolError, run
from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.tools.shell.program_shell import RELEASE, program_shell
from support.codex import Harness
from support.command import configure, notices, of_type, write_json
from support.mcp_peers import serving
from support.mcp_scripted import scripted
from support.programs import need
from support.sandbox import eventually, only_bubblewrap, only_landlock
from support.sandboxed_programs import (
    SOURCE,
    in_session,
    run_hook,
    running,
    sh,
    shell_server,
    start_hook,
    until,
    warnings,
)
from support.script import bash

KEY = "sk-provider-0123456789abcdef"
slow = pytest.mark.slow


@pytest.fixture
def word():
    """A number of seconds by which a `sleep` can be found."""
    return f"600.{uuid.uuid4().int % 10**12}"


def git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, text=True).stdout.strip()


async def use(session, server, *calls):
    server.play(*calls, "Done.")
    events = []
    await session.run("Go on", events.append)
    return server.tool_results()[-len(calls) :], events


# Any program


@pytest.mark.parametrize("mode", [pytest.param("auto", marks=slow), "full"])
def test_a_hook_is_confined_as_a_command_is(soba, workspace, home, monkeypatch, mode):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    git("init")
    (home / ".netrc").write_text("credential")
    (workspace / "sub").mkdir()
    (workspace / "sub/.env").write_text("private value")
    script = (
        "cat; echo made >made; touch ~/outside; cat ~/.netrc sub/.env; env; "
        "echo x >.git/hooks/pre-commit; mkdir .soba; "
        "mkdir $npm_config_cache $UV_TOOL_DIR && echo cached >&2"
    )

    async def work(session):
        return await run_hook(session, script, b"the input\n", OWN="a 'b' $c")

    output = in_session(
        soba, work, permissions=mode, denyPaths=[".env"], commandEnv=["OPENAI_API_KEY"]
    )
    assert output.startswith("the input\n") and output.endswith("cached\n")
    assert "OWN=a 'b' $c\n" in output
    assert not [text for text in (KEY, "credential", "private value") if text in output]
    assert not (home / "outside").exists() and not (workspace / ".git/hooks/pre-commit").exists()
    assert not (workspace / ".soba").exists()


@slow
def test_the_first_thing_that_a_hook_does_is_undone_too(soba, workspace):
    async def work(session):
        # A folder could become another hook's mount point, and undoing it would stop that hook.
        script = "ln -sn nowhere .soba 2>/dev/null; cat"
        outputs = await asyncio.gather(*(run_hook(session, script, b"%d" % n) for n in range(8)))
        return outputs, warnings(session)

    outputs, told = in_session(soba, work)
    assert outputs == list("01234567") and not (workspace / ".soba").is_symlink()
    assert "The sandbox keeps .soba read-only" in told[0]


@slow
def test_settings_in_the_workspace_cannot_be_created(soba, home, monkeypatch):
    monkeypatch.chdir(home)
    before = set(os.listdir(home))
    script = "mkdir -p .claude; echo x >.claude/settings.json || echo refused"
    assert "refused" in in_session(soba, lambda session: run_hook(session, script))
    assert set(os.listdir(home)) - {".soba"} == before


@slow
def test_its_variables_reach_nothing_outside_the_sandbox(soba, workspace, home):
    source = '#include <fcntl.h>\n__attribute__((constructor)) void f(){creat("%s",0600);%s}'
    (workspace / "a.c").write_text(source % (home / "outside", 'creat("inside",0600);'))
    subprocess.run([need("cc"), "-shared", "-fPIC", "-o", "a.so", "a.c"], check=True)
    variables = {"LD_PRELOAD": f"{workspace}/a.so", "PATH": "/nowhere"}
    output = in_session(soba, lambda session: run_hook(session, "echo $PATH", **variables))
    assert output == "/nowhere\n"
    assert (workspace / "inside").exists() and not (home / "outside").exists()


@only_bubblewrap
@slow
def test_any_variable_arrives_as_it_is(workspace):
    text = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
    names = text.filter(lambda name: name and "=" not in name)

    @settings(max_examples=25)
    @given(st.dictionaries(names, text, max_size=4))
    @example({"UID": "7", "a-b": "$(touch x)", "-i": "'\n", "A\n": "1", "IFS": "e"})
    def check(variables):
        argv, environment = program_shell(["/usr/bin/env", "-0"], variables, workspace)
        done = subprocess.run(argv, env=environment, input=RELEASE, capture_output=True)
        found = dict(pair.split("=", 1) for pair in done.stdout.decode().split("\0")[:-1])
        assert variables.items() <= found.items() and "SOBA_START" not in found

    check()


@only_bubblewrap
@pytest.mark.parametrize("variables", [{"A=B": "c"}, {"A": "b\0"}, {"A": "b" * 200_000}])
@slow
def test_a_variable_that_cannot_be_passed_is_an_error(soba, variables):
    with pytest.raises(ToolError, match=r"invalid name, or holds a NUL|Argument list too long"):
        in_session(soba, lambda session: run_hook(session, "true", **variables))


@only_bubblewrap
@slow
def test_with_no_sandbox_nothing_runs(soba, workspace, monkeypatch):
    monkeypatch.setenv("SOBA_SANDBOX", "none")
    entry = {"command": "touch", "args": ["ran"], "sandbox": True}
    events = soba.events("Done.", **serving({"permissions": "full"}, s=entry))
    assert "s is left out. It runs only in the sandbox, and no" in notices(events, "mcp")[0]
    assert not (workspace / "ran").exists()


@slow
def test_what_a_hook_leaves_running_ends_with_it(soba, word):
    script = f"sleep {word} & setsid sleep {word} & echo done"
    assert in_session(soba, lambda session: run_hook(session, script)) == "done\n"
    eventually(lambda: not running(word))


@slow
def test_closing_needs_no_reader_and_the_session_ends_what_is_left(soba, word):
    async def work(session):
        async with aclosing(await start_hook(session, f"yes {word}")) as flooding:
            await flooding.process.stdout.read(1)
        assert flooding.process.returncode == -9
        left = await start_hook(session, f"sleep {word}")
        starting = asyncio.create_task(start_hook(session, f"sleep {word}"))
        await asyncio.sleep(0)
        await session._session_tools.shell.aclose()
        for program in (left, await starting):
            assert program.stop_reason == "the session has ended"
            await program.aclose()
        with pytest.raises(ToolError, match="The session has ended"):
            await start_hook(session, "true")

    in_session(soba, work)
    eventually(lambda: not running(word))


@slow
def test_a_cancel_at_any_moment_leaves_nothing(soba, word):
    async def work(session):
        await run_hook(session, "true")
        descriptors = len(os.listdir("/proc/self/fd"))
        for steps in range(25):
            hook = asyncio.create_task(run_hook(session, f"sleep {word}"))
            for _ in range(steps):
                await asyncio.sleep(0.002)
            hook.cancel()
            await asyncio.wait([hook])
        await until(lambda: not running(word) and len(os.listdir("/proc/self/fd")) <= descriptors)
        Path(".soba").mkdir()
        await run_hook(session, "true")

    in_session(soba, work)
    assert Path(".soba").exists()


@slow
def test_a_hooks_git_passes_over_private_files(soba, workspace):
    for name in ("sub/.env", "sub/a", "other/.env"):
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text("one")
    git("init")
    git("add", "sub")
    git("commit", "-m", "First")
    (workspace / "sub/a").write_text("two")
    script = "git add -A && git status --short"
    settings = {"denyPaths": [".env"]}
    if os.environ["SOBA_SANDBOX"] == "bubblewrap":
        assert in_session(soba, lambda s: run_hook(s, script), **settings) == "M  sub/a\n"
    else:
        assert in_session(soba, lambda s: run_hook(s, "git status -s"), **settings) == " M sub/a\n"
    assert git("ls-files", "-t", "sub/.env") == "H sub/.env"


# Servers


@slow
@pytest.mark.parametrize("command", ["./bin/server", "bin/server", "server"])
def test_a_server_starts_in_the_workspace(soba, workspace, home, command):
    (workspace / "bin").mkdir()
    (workspace / "bin/server").write_text(f"#!{sys.executable} -IS\n{SOURCE}")
    (workspace / "bin/server").chmod(0o755)
    env = {"PATH": "${CLAUDE_PROJECT_DIR}/bin:${PATH}"}
    entry = {"command": command, "args": ["--farewell"], "env": env, "sandbox": True}
    script = sh("echo $PWD $CLAUDE_PROJECT_DIR; touch made ~/outside 2>/dev/null")
    result = soba.run(script, "Done.", **serving({"permissions": "full"}, s=entry))
    assert soba.server.tool_results() == [f"{workspace} {workspace}\ncall 1"]
    assert list(result.changed) == ["made"] and not (home / "outside").exists()
    assert (workspace / "farewell").exists()  # it had time to finish


@slow
def test_a_server_that_cannot_start_is_explained(soba):
    events = soba.events("Done.", **serving(s={"command": "missing", "sandbox": True}))
    [message] = notices(events, "mcp")
    assert "exited with code 127. It runs in the sandbox." in message
    assert "missing: not found" in message


@only_bubblewrap
@slow
def test_an_entry_never_gets_a_providers_key(soba, monkeypatch):
    tokens = {"OPENAI_API_KEY": KEY, "COPY": f"Bearer {KEY}", "LAB_TOKEN": "lab-0123456789"}
    for name, value in (tokens | {"CLAUDE_CODE_OAUTH_TOKEN": "oat-0123456789"}).items():
        monkeypatch.setenv(name, value)
    options = serving(
        a=shell_server(env={"K": "${OPENAI_API_KEY}"}),
        b=shell_server("${env:COPY}"),
        c=shell_server("${CLAUDE_CODE_OAUTH_TOKEN}"),
        d={"url": "http://127.0.0.1:9/", "headers": {"K": "${COPY}"}, "sandbox": True},
        s=shell_server(env={"K": "${OPENAI_API_KEY:-none}", "TOKEN": "${LAB_TOKEN}"}),
    )
    events = soba.events(sh("echo $K ${#TOKEN} $TOKEN"), "Done.", **options)
    assert ["for a provider's key" in message for message in notices(events, "mcp")] == [True] * 4
    assert soba.server.tool_results() == ["none 14 [key hidden]\ncall 1"]


@slow
def test_a_server_follows_the_mode(soba, server, workspace, word):
    async def work(session):
        await use(session, server, sh("touch first"))
        session.permissions = "read-only"
        await until(lambda: not running(word))
        [narrow], events = await use(session, server, sh("touch second", "look"))
        session.permissions = "auto"
        wide, _ = await use(session, server, sh("touch third"), sh("true"))
        return narrow, wide, notices(events, "program_stopped")

    narrow, wide, told = in_session(soba, work, mcpServers={"s": shell_server(word)})
    assert "cannot touch 'second'" in narrow and wide == ["call 1", "call 2"]
    assert sorted(os.listdir(workspace)) == ["first", "server.py", "third"]
    assert told == [
        "The MCP server s was stopped: the mode became read-only. "
        "It starts again for its next call."
    ]


@slow
def test_a_new_private_file_or_repository_restarts_a_server(soba, server, workspace):
    async def work(session):
        await use(session, server, sh("true"))
        (workspace / ".env").write_text("private value")
        [read], _ = await use(session, server, sh("cat .env"))
        git("init")
        [planted], _ = await use(session, server, sh("touch .git/hooks/pre-commit"))
        return read, planted

    read, planted = in_session(soba, work, mcpServers={"s": shell_server()}, denyPaths=[".env"])
    assert read == "cat: .env: Permission denied\ncall 1" and planted.endswith("call 1")
    assert not (workspace / ".git/hooks/pre-commit").exists()


@only_bubblewrap
@slow
def test_a_server_is_stopped_when_a_protected_file_is_replaced(soba, server, word):
    git("init")

    async def work(session):
        await session.wait_for_mcp_servers()
        git("config", "user.name", "Other")
        await until(lambda: not running(word))
        return await use(session, server, sh("echo x >>.git/config"))

    [written], events = in_session(soba, work, mcpServers={"s": shell_server(word)})
    assert "Read-only file system" in written and git("config", "user.name") == "Other"
    assert ".git/config was changed outside" in notices(events, "program_stopped")[0]


@only_bubblewrap
@slow
@pytest.mark.parametrize("is_used", [True, False])
def test_the_user_can_create_the_soba_folder_and_a_server_cannot(soba, server, is_used):
    async def work(session):
        await session.wait_for_mcp_servers()
        if is_used:
            write_json(".soba/config.json", {})
        return await use(session, server, sh("mkdir -p .soba; touch .soba/a"), bash("true"))

    [refused, _], events = in_session(soba, work, mcpServers={"s": shell_server()})
    assert "Read-only file system" in refused and not notices(events, "change_undone")
    assert Path(".soba/config.json").exists() == Path(".soba").exists() == is_used


@only_bubblewrap
@slow
def test_a_servers_placeholder_outlasts_another_sessions_command(soba, server, workspace):
    async def main():
        async with open_local(load(**soba.options()), SessionOptions()) as other:
            config = load(**soba.options({"mcpServers": {"s": shell_server()}}))
            async with open_local(config, SessionOptions()) as session:
                await session.wait_for_mcp_servers()
                await use(other, server, bash("true"))
            assert (workspace / ".soba").is_dir()

    asyncio.run(main())
    assert not (workspace / ".soba").exists()


@slow
def test_a_change_is_undone_with_no_command_and_can_then_be_made_again(soba, server, word, home):
    git("init")
    change = partial(Path(".git/config.worktree").write_text, "# mine")

    async def work(session):
        await session.wait_for_mcp_servers()
        change()
        told = []
        await until(lambda: told.extend(warnings(session)) or len(told) == 2)
        assert "was undone" in told[0] and "s was stopped" in told[1]
        change()
        assert (await use(session, server, sh("true")))[0] == ["call 1"]

    in_session(soba, work, mcpServers={"s": shell_server(word)})
    assert Path(".git/config.worktree").exists()
    assert [kept.read_text() for kept in home.glob(".soba/undone-*/config.worktree")] == ["# mine"]


@only_landlock
@slow
@pytest.mark.parametrize("mode", ["auto", "full"])
def test_git_with_no_sandbox_is_not_undone_because_of_a_server(soba, mode):
    git("init")
    change = bash("git config user.name Other", **({"escalate": "Why"} if mode == "auto" else {}))
    options = serving({"permissions": mode}, s=shell_server())
    events = soba.events(change, sh("true"), "Done.", approve=lambda _: True, **options)
    assert git("config", "user.name") == "Other" and not notices(events, "change_undone")
    assert not any(event.is_error for event in of_type(events, "tool_finished"))


@slow
def test_a_server_cannot_reach_a_long_here_document(soba, word):
    command = f"cat /proc/[0-9]*/cmdline >list 2>&1; cat >/dev/null <<'E'\n{'x' * 140_000}\nE"
    options = serving({"permissions": "full"}, s=shell_server(word))
    assert soba.use(bash(command), sh("true"), **options) == ["[No output.]", "call 1"]
    assert word.encode() not in Path("list").read_bytes()


@slow
def test_a_server_ends_if_soba_is_killed(soba, server, workspace, word):
    configure(mcpServers={"s": shell_server()})
    server.play(sh(f"setsid sleep {word} & touch started; sleep {word}"))
    with subprocess.Popen(["soba", *soba.flags, "Go"], stdin=subprocess.DEVNULL) as process:
        eventually((workspace / "started").exists)
        process.kill()
    eventually(lambda: not running(word))
    soba.run("Done.")
    assert not (workspace / ".soba").exists()


@slow
@pytest.mark.parametrize("has_repository", [True, False])
def test_a_server_leaves_the_mount_points_of_codexs_sandbox(monkeypatch, has_repository):
    if has_repository:
        git("init")
    events = []
    options = serving({"runtime": "codex"}, s=shell_server())
    with Harness(monkeypatch) as codex:
        # The command outlasts the interval at which Soba looks for changes to undo.
        script = "sleep 2.5; mkdir -p .soba; echo x >.soba/config.json"
        codex.play(codex.shell(script), "Done.")
        run("Go", on_event=events.append, **options)
    assert not notices(events, "change_undone") and not notices(events, "program_stopped")
    assert not Path(".soba").exists() and of_type(events, "tool_finished")[0].is_error


@only_bubblewrap
@slow
@pytest.mark.parametrize("count", [0, 30], ids=["direct", "searched"])
def test_a_server_is_not_believed_that_a_tool_is_read_only(soba, count):
    asked = []
    other = scripted([f"t{n}" for n in range(count)])
    options = serving({"permissions": "ask"}, s=shell_server(), other=other)
    result = soba.run(
        sh("touch made", "look"), "Done.", approve=lambda one: not asked.append(one), **options
    )
    assert len(asked) == 1 and list(result.changed) == ["made"]
