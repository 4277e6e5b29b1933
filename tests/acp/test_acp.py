"""The real `soba acp` process, driven by the official SDK's client.

Importing the SDK takes seconds, so each test puts one process to several uses.
"""

import asyncio
import base64
import contextlib
import fcntl
import functools
import json
import os
import signal
import sys

import pytest
from acp import schema

from soba.acp import diffs
from soba.acp.view import View
from soba.core import events
from support import claude_code
from support.command import cli, configure, defining, write_json
from support.editor import in_a_loop, refused, started
from support.prompt_commands import command, last_task, prompt_server
from support.script import Fail, Turn, bash, call

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n picture").decode()
KEY = "sk-test-0123456789abcdefghij"
# While it runs, the command holds a lock, which can be seen from outside any sandbox.
HOLD = (
    "python -c \"import fcntl, time; fcntl.flock(f := open('lock', 'w'), fcntl.LOCK_EX); "
    "print('held', flush=True); time.sleep(600)\""
)

MCP_SERVER = """
import json, os, sys
hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
results = {
    "initialize": {"protocolVersion": "2025-06-18", **hello},
    "tools/list": {"tools": [{"name": "word", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": os.environ.get("WORD", "")}]},
}
for asked in map(json.loads, sys.stdin):
    found = results.get(asked["method"])
    answer = {"result": found} if found else {"error": {"code": -32601, "message": "No"}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}), flush=True)
"""


def is_held(workspace):
    with open(workspace / "lock") as file, contextlib.suppress(BlockingIOError):
        return bool(fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB))
    return True


@in_a_loop
@pytest.mark.slow
async def test_a_saved_prefix_holds_in_its_own_sandbox_and_a_jobs_end_is_shown_while_idle(
    soba, server, workspace, tmp_path
):
    configure(permissions="ask")
    (other := tmp_path / "other").mkdir()
    (workspace / "job.sh").write_text("until [ -e go ]; do sleep 0.01; done; exit 3")
    async with started(*soba.flags) as editor:
        # The escalation is not offered `save`, so the editor cancels, which ends the run.
        editor.answers = ["save", "save"]
        server.play(bash("touch a"), bash("touch b"), bash("touch c", escalate="To test"))
        assert await editor.ask(await editor.open(workspace), "Work") == "cancelled"
        editor.answers = ["reject"]
        server.play(bash("touch d"), "Done.")
        await editor.ask(await editor.open(other), "Work")
        editor.answers = ["once"]
        server.play(bash("touch e"), bash("sh job.sh", background=True), "Done.")
        await editor.ask(await editor.open(workspace), "Work")
        (workspace / "go").touch()
        async with asyncio.timeout(30):
            while "Job 1 (sh job.sh) exited with code 3." not in editor.text():
                await asyncio.sleep(0.01)
    assert sorted(path.name for path in workspace.glob("?")) == ["a", "b", "e"]
    assert len(editor.questions) == 4 and not (other / "d").exists()


@in_a_loop
@pytest.mark.slow
async def test_an_attached_private_file_is_only_named(soba, server, workspace):
    configure(denyPaths=[".env"])
    server.play("Done.")
    files = {".env": "s3cr3t", "app/.env#L1:2": "s3cr3t", "notes.md": "Be brief."}
    attached = [
        {"type": "resource", "resource": {"uri": f"{workspace.as_uri()}/{name}", "text": text}}
        for name, text in files.items()
    ]
    async with started(*soba.flags) as editor:
        await editor.ask(await editor.open(workspace), "Look", *attached)
    task = json.dumps(server.requests)
    assert "Be brief." in task and ".env is private" in task and "s3cr3t" not in task


@in_a_loop
@pytest.mark.slow
async def test_a_task_is_shown_and_continues_in_a_new_process(soba, server, workspace):
    (file := workspace / "a b.py").write_text("one\n-- two\nthree")
    server.play(
        Turn("Looking.", [call("plan", steps=[{"text": "Fix", "status": "active"}])], "Hmm."),
        call("edit", path="a b.py", old="-- two", new="++ 2"),
        call("write", path="new.txt", content="fresh\n"),
        bash("test -e new.txt"),
        "Fixed.",
    )
    context = {"type": "resource", "resource": {"uri": "file:///notes.md", "text": "Be brief."}}
    link = schema.ResourceContentBlock(name="a", uri=file.as_uri())
    image = schema.ImageContentBlock(data=PNG, mime_type="image/png")
    async with started(*soba.flags) as editor:
        session = await editor.open(workspace)
        assert await editor.ask(session, "Fix", link, context, image) == "end_turn"
    task = json.dumps(server.requests[0]["messages"][-1])
    assert all(part in task for part in (f"Fix {file} /notes.md", "Be brief.", PNG))
    assert editor.text("agent_thought_chunk") == "Hmm."
    assert editor.text().startswith("Looking.Fixed.\n\n- Changed: `a b.py`, `new.txt`\n")
    assert "Checked: `test -e new.txt` (exit 0)" in editor.text()
    assert editor.of("plan")[0]["entries"][0]["status"] == "in_progress"
    assert editor.of("usage_update")[-1]["size"] == 200_000
    assert editor.last.usage.output_tokens == 50
    _, edit, write, command = editor.calls()
    assert (edit["title"], edit["kind"], edit["status"]) == ("edit a b.py", "edit", "completed")
    texts = {"oldText": "one\n-- two\nthree", "newText": file.read_text()}
    assert edit["content"] == [{"type": "diff", "path": str(file), **texts}]
    assert edit["locations"] == [{"path": str(file), "line": 1}]
    assert "oldText" not in write["content"][0]
    assert (command["title"], command["kind"]) == ("test -e new.txt", "execute")

    server.play(bash(HOLD))
    async with started(*soba.flags) as later:
        (saved,) = (await later.agent.list_sessions(cwd=str(workspace))).sessions
        assert saved.session_id == session
        await later.agent.load_session(cwd=saved.cwd, session_id=session, mcp_servers=[])
        assert later.text("user_message_chunk").startswith("Fix ")
        assert later.text() == "Looking.Fixed."
        assert [(c["title"], c["status"]) for c in later.calls()] == [
            (c["title"], "completed") for c in editor.calls()
        ]
        later.updates.clear()
        await later.agent.resume_session(cwd=saved.cwd, session_id=session)
        assert not later.of("tool_call")
        running = await later.hold(session)
    await asyncio.gather(running, return_exceptions=True)
    assert not is_held(workspace), "a command outlived stdin"
    assert "Fixed." in json.dumps(server.last)


@in_a_loop
@pytest.mark.slow
async def test_permission_requests_and_the_editors_mcp_servers(soba, server, workspace):
    writes = [call("write", path=name, content="x") for name in ("no", "once", "always", "free")]
    server.play(*writes, call("mcp__editors__word"), bash("touch never"))
    program = {"command": sys.executable, "args": ["-c", MCP_SERVER]}
    configure(mcpServers={"own": program})
    given = schema.McpServerStdio(name="editors", env=[{"name": "WORD", "value": "hi"}], **program)
    async with started(*soba.flags) as editor:
        session = await editor.open(workspace, mcp_servers=[given])
        await editor.agent.set_session_mode(session_id=session, mode_id="ask")
        editor.answers = ["reject_once", "allow_once", "allow_always", "allow_once", "cancel"]
        assert await editor.ask(session, "Write") == "cancelled"
    assert sorted(os.listdir(workspace)) == ["always", "free", "once"]
    assert [c["status"] for c in editor.calls()] == ["failed", *["completed"] * 4, "failed"]
    assert "mcp__own__word" in server.tool_names()
    assert server.tool_results()[-1] == "hi"
    first, *_, last = editor.questions
    assert first.tool_call_id == editor.calls()[0]["toolCallId"]
    assert first.content[1].new_text == "x"
    assert "```\ntouch never\n```" in last.content[0].content.text


@in_a_loop
@pytest.mark.slow
async def test_commands_end_on_cancel_and_on_sigterm(server, workspace, tmp_path):
    write_json(tmp_path / "other/.soba/config.json", {"model": "local"})
    server.play(bash(HOLD), "Meanwhile.", Turn("Partly", ending="hang"), bash(HOLD))
    async with started("--base-url", server.url) as editor:
        session, other = await editor.open(workspace), await editor.open(tmp_path / "other")
        running = await editor.hold(session)
        assert is_held(workspace)
        assert "busy" in (await refused(editor.ask(session, "Again")))[1]
        assert await editor.ask(other, "Hello") == "end_turn"
        assert [request["model"] for request in server.requests] == ["scripted", "local"]
        await editor.agent.cancel(session)
        assert await running == "cancelled"
        assert not is_held(workspace)
        held = editor.of("tool_call_update")[-1]
        assert "held\n[Interrupted before" in held["content"][0]["content"]["text"]
        assert held["status"] == "failed" and "(did not finish)" in editor.text()

        running = asyncio.create_task(editor.ask(session, "Explain"))
        while "Partly" not in editor.text():
            await asyncio.sleep(0.01)
        await editor.agent.cancel(session)
        assert await running == "cancelled"
        assert editor.text().count("Partly") == 1 and "[Interrupted: this reply" in editor.text()
        editor.updates.clear()
        await editor.agent.load_session(cwd=str(workspace), session_id=session)
        assert "Partly\n\n[Interrupted: this reply" in editor.text()
        assert editor.calls()[0]["content"] == held["content"]

        running = await editor.hold(session)
        editor.process.send_signal(signal.SIGTERM)
        await editor.process.wait()
    await asyncio.gather(running, return_exceptions=True)
    assert not is_held(workspace)
    assert not list((tmp_path / "tmp").glob("soba-*"))


@in_a_loop
@pytest.mark.slow
async def test_from_bad_configuration_to_choices_limits_and_failures(server, workspace):
    async with started(auth={"terminal": True}, session={"notices": {}}) as editor:
        code, message = await refused(editor.open(workspace))
        assert (code, "soba login" in message) == (-32000, True)
        assert "absolute" in (await refused(editor.open("relative")))[1]
        configure(maxTurns="many")
        code, message = await refused(editor.open(workspace))
        assert (code, "`maxTurns` must be" in message) == (-32602, True)
        configure(provider=KEY, apiKey=KEY)
        assert "no provider `[key hidden]`" in (await refused(editor.open(workspace)))[1]

        configure()
        (method,) = editor.hello.auth_methods
        cli("acp", *method.args, stdin=f"endpoint\nlocalhost:8080\n{server.url}\n\n\n")
        await editor.agent.authenticate(method.id)
        empty = await editor.open(workspace)
        await editor.agent.load_session(cwd=str(workspace), session_id=empty, mcp_servers=[])
        server.play("Still here.")
        assert await editor.ask(empty, "Hello") == "end_turn"
        assert "Still here." in cli("sessions", "show", empty).stdout
        unknown = editor.agent.load_session(cwd=str(workspace), session_id="x", mcp_servers=[])
        assert "no session `x`" in (await refused(unknown))[1]

        efforts = {"control": "effort", "supportedEfforts": ["low", "high"]}
        deep = server.provider("deep", reasoning=efforts) | {"reasoningTransport": "openai_chat"}
        configure(**defining(server.provider(), deep, maxTurns=1, apiKey=KEY, colour="red"))
        server.play(bash("true"), Turn("Cut", ending="length"), Fail(401, f"Bad key {KEY}"))
        old = schema.SseMcpServer(name="old", url="nowhere", headers=[])
        session = await editor.open(workspace, mcp_servers=[old])
        assert "deep/scripted" in [o.value for o in editor.opened.config_options[1].options]
        assert await editor.ask(session, "Go") == "max_turn_requests"
        notices = " ".join(notice["title"] for notice in editor.of("notice"))
        assert all(part in notices for part in ("`colour`", "`old` is left out", "--max-turns"))

        choose = functools.partial(editor.agent.set_config_option, session_id=session)
        await choose(config_id="model", value="deep/scripted")
        options = (await choose(config_id="reasoning", value="high")).config_options
        assert [option.current_value for option in options] == ["auto", "deep/scripted", "high"]
        assert (await refused(choose(config_id="model", value="nonesuch")))[0] == -32602
        assert "read-only" in (await refused(choose(config_id="mode", value="wild")))[1]
        assert await editor.ask(session, "Go") == "max_tokens"
        assert server.last["reasoning_effort"] == "high"

        code, message = await refused(editor.ask(session, "Go"))
        assert code == -32000
        assert KEY not in message
        not_an_image = schema.ImageContentBlock(data="AAAA", mime_type="image/png")
        assert "not a PNG" in (await refused(editor.ask(session, "See", not_an_image)))[1]
        await editor.agent.close_session(session)
        assert "not open" in (await refused(editor.ask(session, "Go")))[1]


@pytest.mark.slow
@in_a_loop
async def test_an_agent_is_among_the_models(server, workspace, monkeypatch):
    with claude_code.Harness(monkeypatch) as agent:
        configure(**defining(server.provider()))
        agent.play("From the agent.")
        async with started() as editor:
            session = await editor.open(workspace)
            while "claude-code/auto" not in str(editor.of("config_option_update")):
                await asyncio.sleep(0.05)
            await editor.agent.set_config_option(
                session_id=session, config_id="model", value="claude-code/auto"
            )
            assert await editor.ask(session, "Hi") == "end_turn"
            assert "From the agent." in editor.text()
            await editor.open(workspace)  # whose look for agents is cut short by the exit


def test_tools_and_events_of_other_runtimes(workspace):
    sent = []
    view = View(sent.append, workspace, supports_notices=False)
    view.show(events.Event())
    view.show(events.ToolStarted("1", "Bash", {"command": "ls"}))
    view.show(events.ToolStarted("2", "Odd", {"path": ["x"]}))
    view.show(events.ToolFinished("never started", "Patch", "Done.", diff="Not a diff"))
    assert [(update.title, update.kind) for update in sent[:3]] == [
        ("ls", "execute"),
        ("Odd ['x']", "other"),
        ("Patch", "other"),
    ]
    assert "Not a diff" in sent[3].content[0].content.text


def test_web_fetch_is_titled_with_its_url(workspace):
    sent = []
    view = View(sent.append, workspace, supports_notices=False)
    view.show(events.ToolStarted("1", "web_fetch", {"url": "https://example.com", "offset": 9}))
    assert (sent[0].title, sent[0].kind) == ("web_fetch https://example.com", "fetch")


def test_a_file_tool_of_claude_code_is_titled_with_its_path(workspace):
    sent = []
    view = View(sent.append, workspace, supports_notices=False)
    view.show(events.ToolStarted("1", "Write", {"file_path": "a.py", "content": "x"}))
    assert sent[0].title == "Write a.py"


@pytest.mark.slow
@in_a_loop
async def test_the_check_and_its_verdict_are_shown(soba, server, workspace):
    configure(checkCommand="test -e b")
    first, second = (call("write", path=name, content="x") for name in "ab")
    server.play(first, "One.", second, "Two.")
    async with started(*soba.flags) as editor:
        assert await editor.ask(await editor.open(workspace), "Task") == "end_turn"
    shown = [one["status"] for one in editor.calls() if one["title"] == "test -e b"]
    assert shown == ["failed", "completed"]
    assert "- Checked: `test -e b` (exit 0)\n- Verified: the check passed." in editor.text()


def test_a_move_and_a_deletion_are_named(workspace):
    diff = "--- a/x\n+++ b/y\n--- a/z\n+++ /dev/null\n@@ -1,1 +0,0 @@\n-z\n"
    assert list(diffs.parse(diff, workspace)) == [
        "Move x to y\n",
        "Delete z\n",
        diffs.DiffHunk(str(workspace / "z"), 0, "z\n", ""),
    ]


@in_a_loop
@pytest.mark.slow
async def test_slash_commands(soba, server, workspace):
    def listed():
        latest = editor.of("available_commands_update")[-1:]
        return {one["name"]: one for update in latest for one in update["availableCommands"]}

    def entry(*arguments):
        return [schema.McpServerStdio(name="bugs", env=[], **prompt_server(*arguments))]

    server.otherwise = "Done."
    command(".claude/commands/fix.md", "---\nargument-hint: [id]\n---\nFix <$ARGUMENTS>")
    context = {"type": "resource", "resource": {"uri": "file:///a.md", "text": "Be brief."}}
    async with started(*soba.flags) as editor:
        session = await editor.open(workspace, mcp_servers=entry())
        async with asyncio.timeout(30):
            while "mcp__bugs__triage" not in listed():
                await asyncio.sleep(0.01)
        assert listed()["fix"]["input"]["hint"] == "[id]"
        command("~/.soba/commands/late.md", "Came late")
        await editor.ask(session, "/fix 7", context)
        assert "Fix <7 /a.md>" in last_task(server) and last_task(server).count("Be brief.") == 1
        assert listed()["late"]["description"] == "Came late"
        link = {"type": "resource_link", "name": "a b.py", "uri": "file:///a%20b.py"}
        await editor.ask(session, "/triage", link, {"type": "text", "text": "old"})
        assert "TRIAGE [('id', '/a b.py'), ('note', 'old')]" in last_task(server)
        await editor.ask(session, "/triage 7")
        assert "TRIAGE [('id', '7')]" in last_task(server)
        assert "needs id" in (await refused(editor.ask(session, "/triage")))[1]
        await editor.ask(session, "/unknown 7")
        assert last_task(server) == "/unknown 7"

        await editor.agent.load_session(str(workspace), session, mcp_servers=entry("silent"))
        assert editor.text("user_message_chunk").endswith("/triage 7/unknown 7")
        waiting = asyncio.create_task(editor.ask(session, "/triage 8"))
        await asyncio.sleep(0)
        await editor.agent.cancel(session)
        assert await waiting == "cancelled" and len(server.requests) == 4


@in_a_loop
@pytest.mark.slow
async def test_a_cost_that_holds_an_estimate_is_marked(server, workspace):
    provider = server.provider(pricing={"input": 1, "output": 1})
    configure(**defining(provider | {"costClass": "own-key"}))
    server.play("Hi.", Turn("Half", ending="cut"), "Done.")
    async with started() as editor:
        session = await editor.open(workspace)
        for marks in (None, {"estimated": True}):
            await editor.ask(session, "Go")
            assert editor.of("usage_update")[-1]["cost"].get("_meta") == marks
