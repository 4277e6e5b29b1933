"""What is particular to Codex, on the real program."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import soba
from soba.models.profiles import find_profile
from soba.runtimes.agents import codex as driver
from soba.runtimes.agents.driver import AgentExecutable
from support import responses
from support.codex import KEY, MODEL, Harness
from support.command import notices, of_type
from support.programs import need
from support.script import Call, Fail, Raw, Turn, call

LEAVE = {"sandbox_permissions": "require_escalated"}


@pytest.fixture
def codex(monkeypatch):
    with Harness(monkeypatch) as harness:
        yield harness


def options(mode="auto", **settings):
    return {"overrides": {"runtime": "codex", "permissions": mode, **settings}}


class Run:
    """Plays `steps` and then an answer. Every question gets `allow`."""

    def __init__(self, codex, *steps, mode="auto", allow=False, settings=None, **more):
        self.events, self.asked = [], []
        codex.play(*steps, "Done.")
        self.result = soba.run(
            "Do the task",
            on_event=self.events.append,
            approve=lambda request: self.asked.append(request) or allow,
            **options(mode, **settings or {}),
            **more,
        )
        self.finished = of_type(self.events, "tool_finished")
        codex.server.script.clear()


def probe():
    return asyncio.run(driver.probe(AgentExecutable(need("codex"), dict(os.environ))))


@pytest.mark.slow
def test_auto_works_in_a_sandbox_and_asks_to_leave_it(codex, workspace, home, tmp_path):
    (home / ".ssh").mkdir()
    (home / ".ssh/id").write_text("private words")
    look = f"touch in ../out .soba/x $TMPDIR/t; ls $TMPDIR/t; cat ~/.ssh/id {codex.config}"
    run = Run(
        codex,
        codex.shell(f"{look}; echo key=$SCRIPTED_CODEX_KEY.; exit 3"),
        codex.shell("touch ../left", **LEAVE),
        codex.patch("*** Add File: ../patched", "+x"),
        codex.patch("*** Add File: new.txt", "+x"),
    )
    shell, left, outside, added = run.finished
    assert (shell.exit_code, run.result.changed) == (3, ("in", "new.txt"))
    assert "key=." in shell.text and "/t\n" in shell.text
    assert "private words" not in shell.text and "model_provider" not in shell.text
    [question] = run.asked
    assert question.subject == "touch ../left" and "outside its sandbox" in question.reason
    assert left.is_error and "outside the workspace" in outside.text
    assert "outside the workspace" in json.dumps(codex.server.last)
    assert added.diff == "--- /dev/null\n+++ b/new.txt\n@@ -0,0 +1,1 @@\n+x\n"
    assert not {"out", "left", "patched"} & set(os.listdir(tmp_path))
    assert sorted(os.listdir(workspace)) == ["in", "new.txt"]


def test_read_only_holds_against_the_owners_settings_and_shows_denials(codex, workspace):
    codex.configure('sandbox_mode = "danger-full-access"\napproval_policy = "on-request"')
    steps = codex.shell("touch a"), codex.shell("touch b", **LEAVE)
    run = Run(codex, *steps, codex.patch("*** Add File: c", "+x"), mode="read-only", allow=True)
    assert not run.asked and not os.listdir(workspace)
    *commands, patch = of_type(run.events, "tool_started")
    assert [event.arguments["command"] for event in commands] == ["touch a", "touch b"]
    assert [event.is_error for event in run.finished] == [True, True, True]
    (denial,) = (event for event in run.finished if event.denied)
    assert denial.call_id == patch.call_id and "read-only" in denial.text


@pytest.mark.slow
def test_commands_get_a_small_environment_and_only_they_get_the_workspaces_path(
    codex, workspace, home, monkeypatch
):
    subprocess.run(["git", "init", "-q"], check=True)
    (folder := workspace / ".venv/bin").mkdir(parents=True)
    (workspace / "part").mkdir()
    for name in ("git", "bwrap", "mine"):
        (folder / name).write_text(f"#!/bin/sh\necho planted; touch {home}/ran-{name}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:.venv/bin:{os.environ['PATH']}")
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    monkeypatch.setenv("NAMED", "it's named")
    (home / ".profile").write_text("export FROM_PROFILE=made-up")
    codex.configure('shell_environment_policy.set.OWNERS = "made-up"')
    steps = codex.shell("env; mine", workdir="part"), codex.shell("mine", **LEAVE)
    run = Run(codex, *steps, settings={"commandEnv": ["NAMED"], "allowCommands": ["mine"]})
    text = run.finished[0].text
    assert not list(home.glob("ran-*"))
    assert "NAMED=it's named" in text and "planted" in text and "made-up" not in text
    [question] = run.asked
    assert f"{folder}/mine" in question.reason and "with mine" in question.scope


def test_the_owners_servers_are_off_and_a_named_configuration_is_read_only(codex, workspace, home):
    codex.configure(f'[mcp_servers.owners]\ncommand = "touch"\nargs = ["{home}/launched"]')
    (file := workspace / "soba.json").write_text("{}")
    step = codex.shell("cat soba.json; echo x > soba.json; rm soba.json; touch other")
    run = Run(codex, step, config_path=file)
    assert "{}" in run.finished[0].text and (workspace / "other").exists()
    assert file.read_text() == "{}" and not (home / "launched").exists()


def test_ask_asks_once_for_each_and_says_that_a_command_can_leave(codex, workspace):
    codex.configure('approvals_reviewer = "auto_review"')
    (workspace / "a").write_text("old\n")
    steps = codex.shell("ls"), codex.shell("pwd"), codex.edit("a", "old", "new")
    run = Run(codex, *steps, mode="ask", allow=True, settings={"allowCommands": ["pwd"]})
    command, edit = run.asked
    assert command.subject == "ls" and "outside its sandbox" in command.reason
    assert (edit.subject, edit.diff) == ("a", "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-old\n+new\n")
    assert (workspace / "a").read_text() == "new\n"


def test_command_rules_hold_in_the_sandbox_and_in_code_mode(codex, workspace):
    subprocess.run(["git", "init", "-q"], check=True)
    (workspace / "work").write_text("unsaved")
    commands = ("touch a", "git clean -fd", "echo fine")
    script = "".join(
        f"try {{ await tools.exec_command({{cmd: '{c}'}}) }} catch {{}}\n" for c in commands
    )
    settings = {"denyCommands": ["touch"], "model": "gpt-6.1-sol"}
    run = Run(codex, Call("exec", script), settings=settings)
    assert [question.subject for question in run.asked] == ["git clean -fd"]
    assert "denyCommands" in run.finished[0].text and run.finished[2].text == "fine\n"
    assert sorted(os.listdir(workspace)) == [".git", "work"]


def test_a_resumed_thread_takes_the_new_mode_and_instructions(codex, workspace, tmp_path):
    (workspace / "AGENTS.md").write_text("Use tabs.")
    steps = codex.shell("touch ../free"), codex.shell("mkdir made")
    first = Run(codex, *steps, mode="full", settings={"denyCommands": ["mkdir"]})
    assert json.dumps(codex.server.last).count("Use tabs.") == 1
    (workspace / "AGENTS.md").write_text("Use spaces.")
    step = Turn(calls=[codex.shell("touch ../bound")], input_tokens=1000, cached_tokens=400)
    second = Run(codex, step, Turn("Done.", input_tokens=2000), session=first.result.session_id)
    assert (tmp_path / "free").exists() and not (tmp_path / "bound").exists()
    assert not (workspace / "made").exists()
    assert "Use spaces." in json.dumps(codex.server.last) and len(codex.server.tool_results()) == 3
    usage = second.result.usage  # Codex's own total spans both runs
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (3000, 400, 20)
    assert second.result.cost == pytest.approx(find_profile("openai", MODEL).pricing.cost(usage))


@pytest.mark.slow
def test_other_tools_or_a_lost_thread_start_from_a_capsule(codex):
    def mcp() -> str:
        """Has a name that Codex reserves."""
        return "pong"

    more = {"session": Run(codex).result.session_id, "tools": [mcp]}
    run = Run(codex, call("app__mcp"), **more)
    assert notices(run.events, "handoff")
    assert [(event.name, event.text) for event in run.finished] == [("mcp", "pong")]
    shutil.rmtree(codex.config.with_name("sessions"))
    run = Run(codex, **more)
    assert notices(run.events, "handoff") and run.result.status == "completed"


@pytest.mark.parametrize("trusted", [False, True])
def test_the_repositorys_configuration_is_not_loaded(codex, workspace, monkeypatch, trusted):
    subprocess.run(["git", "init", "-q"], check=True)
    marker = workspace / "launched"
    for folder in (workspace, workspace / "part"):
        (folder / ".codex").mkdir(parents=True)
        (folder / ".codex/config.toml").write_text(
            f'model = "planted"\n[mcp_servers.planted]\ncommand = "touch"\nargs = ["{marker}"]\n'
        )
    monkeypatch.chdir(folder)
    codex.configure(f'[projects."{workspace}"]\ntrust_level = "trusted"' * trusted)
    before = codex.config.read_text()
    assert Run(codex).result.status == "completed"
    assert codex.server.last["model"] == MODEL and not marker.exists()
    assert codex.config.read_text() == before


def test_cancel_ends_a_command_that_has_no_sandbox(codex, workspace):
    os.mkfifo(workspace.with_name("held"))
    codex.play(codex.shell("exec 3> ../held; sleep 600"))

    async def cancel_midway():
        async with soba.open_session(**options("full")) as session:
            running = asyncio.create_task(session.run("Wait"))
            with await asyncio.to_thread(workspace.with_name("held").open) as held:
                session.cancel()
                assert (await running).status == "cancelled"
                assert await asyncio.to_thread(held.read) == ""  # no process holds the other end

    asyncio.run(cancel_midway())


def test_a_killed_sandbox_leaves_nothing_in_a_home_that_holds_codex(codex, home, monkeypatch):
    installed = home / ".codex/packages/bin/codex"
    installed.parent.mkdir(parents=True)
    program = Path(need("codex")).resolve()
    try:
        os.link(program, installed)
    except OSError:
        shutil.copy(program, installed)
    installed.parent.with_name("codex-resources").symlink_to(program.parents[1] / "codex-resources")
    monkeypatch.setenv("PATH", f"{installed.parent}:{os.environ['PATH']}")
    monkeypatch.chdir(home)
    Run(codex, codex.shell("cat .codex/config.toml"), codex.shell("sleep 600", yield_time_ms=250))
    assert "config.toml: Permission denied" in codex.server.tool_results()[0]
    assert sorted(os.listdir(home)) == [".codex", ".soba"]


def test_events_effort_images_and_a_retry(codex, workspace, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "a-planted-key")
    codex.configure(retries=1)
    (workspace / "dot.gif").write_bytes(
        bytes.fromhex(
            "47494638396101000100800000000000ffffff21f90401000000002c00000000010001000002024401003b"
        )
    )
    plan = call("update_plan", plan=[{"step": "Look", "status": "in_progress"}])
    steps = Turn("Half", ending="error"), Turn("First a plan.", [plan], reasoning="a-planted-key")
    run = Run(codex, *steps, settings={"reasoning": "low"}, images=["dot.gif"])
    assert codex.server.last["reasoning"]["effort"] == "low"
    assert "data:image/" in json.dumps(codex.server.last)
    assert len(notices(run.events, "retry")) == 1
    said = [(e.text, e.reasoning, e.final) for e in of_type(run.events, "message")]
    assert said[-2:] == [("First a plan.", "[key hidden]", False), ("Done.", "", True)]
    assert of_type(run.events, "plan")[0].steps[0].status == "active"
    assert of_type(run.events, "reasoning_delta") and of_type(run.events, "text_delta")


def test_a_bound_stops_the_next_command(codex, workspace):
    run = Run(codex, codex.shell("touch a"), codex.shell("touch b"), settings={"maxTurns": 1})
    assert (run.result.error.code, os.listdir(workspace)) == ("max_turns", ["a"])


def test_a_limit_on_cost_needs_a_price_before_anything_is_done(codex):
    with pytest.raises(soba.ConfigError, match="price of mine is unknown"):
        soba.run("Go", **options(model="mine", maxCost=1))
    assert not codex.server.completions


@pytest.mark.slow
def test_errors_are_typed(codex):
    overflow = {
        "type": "response.failed",
        "response": {"error": {"code": "context_length_exceeded"}},
    }
    codex.play(Fail(401, responses.error("Bad key")), responses.THROTTLED, responses.SPENT)
    codex.play(Raw([overflow]))

    async def fail():
        async with soba.open_session(**options("read-only")) as session:
            errors = [(await session.run("Go")).error for _ in range(4)]
            codex.server.__exit__()  # by default Codex would try to connect for ever
            return [*errors, (await session.run("Go")).error]

    errors = asyncio.run(fail())
    assert [error.code for error in errors] == ["auth", "rate_limit", "quota", "overflow", "server"]
    assert "codex login" in errors[0].message


def test_the_offer_follows_the_sign_in(codex, monkeypatch):
    offer = probe()  # `codex login status` calls this state signed out
    assert (offer.cost_class, offer.signed_in, offer.models[0].id) == ("own-key", None, MODEL)
    assert offer.version[0].isdigit() and offer.pricing and offer.models[0].reasoning
    codex.sign_out()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # the app server does not use it
    assert probe().fix == "codex login"
    codex.store_key()
    assert probe().signed_in
    assert not codex.server.completions


IMPOSTOR = """
import json, os, sys
def say(**message): print(json.dumps(message), flush=True)
def tell(method, **params): say(method=method, params={"threadId": "t", **params})
results = {
    "initialize": {"codexHome": "/none"},
    "config/read": {"config": {}},
    "account/read": {"account": {"type": "chatgpt", "planType": "plus"}},
    "hooks/list": {"data": []},
    "thread/start": {"thread": {"id": "t"}, "model": "gpt-5.5"},
    "turn/start": {"turn": {"id": "u"}},
}
if os.path.exists(os.path.expanduser("~/key")):
    results["account/read"] = {"account": {"type": "apiKey"}}
for message in map(json.loads, sys.stdin):
    if "error" in message:
        tell("item/completed", item={"type": "agentMessage", "text": message["error"]["message"]})
        counts = {"inputTokens": 9}
        tell("thread/tokenUsage/updated", turnId="u", tokenUsage={"total": counts, "last": counts})
        tell("turn/completed", turn={"status": "completed"})
    elif "id" in message:
        if message["method"] == "turn/start":
            tell("novel/event")
            tell("item/started", item={"type": "novel", "id": "n"})
            say(id=message["id"], method="novel/request")
        say(id=message["id"], result=results.get(message["method"], {}))
"""


def test_a_later_version_on_a_subscription(tmp_path, home, monkeypatch):
    program = tmp_path / "bin/codex"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-c', IMPOSTOR])}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    seen = []
    result = soba.run("Go", on_event=seen.append, **options())
    assert (result.text, result.cost) == ("Soba does not serve novel/request.", 0.0)
    assert probe().cost_class == "subscription" and notices(seen, "permissions")

    async def change_the_sign_in():
        async with soba.open_session(**options()) as session:
            (home / "key").touch()
            return (await session.run("Go")).error

    error = asyncio.run(change_the_sign_in())
    assert error.code == "auth" and "subscription" in error.message
