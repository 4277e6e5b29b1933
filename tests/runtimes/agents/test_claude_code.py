"""What is particular to Claude Code, on the real program. A start is slow, so tests share runs."""

import asyncio
import base64
import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

import soba
from soba.runtimes.agents.claude_code import probe
from soba.runtimes.agents.driver import AgentExecutable
from support import messages
from support.claude_code import Harness
from support.command import cli, notices, of_type, write_json
from support.programs import need
from support.script import Fail, Turn, call

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.fixture
def claude(monkeypatch):
    with Harness(monkeypatch) as harness:
        yield harness
        assert not harness.server.rejections


def settings(mode="full", **more):
    return {"runtime": "claude-code", "permissions": mode, **more}


def run(overrides, prompt="Do the task", **options):
    seen = []
    return soba.run(prompt, overrides=overrides, on_event=seen.append, **options), seen


def asked(events):
    return [event.request for event in of_type(events, "approval_requested")]


def failed(events):
    """For each call, in the order in which they were made."""
    ends = {event.call_id: event.is_error for event in of_type(events, "tool_finished")}
    return [ends[event.call_id] for event in of_type(events, "tool_started")]


def write(path, content="new\n"):
    return call("Write", file_path=str(path), content=content)


def test_neither_a_slash_prompt_nor_the_repository_runs_anything(claude, workspace, home):
    hook = [{"hooks": [{"type": "command", "command": f"touch {home}/ran-hook"}]}]
    hooks = {"hooks": {"SessionStart": hook, "UserPromptSubmit": hook, "PreToolUse": hook}}
    for name in ("settings.json", "settings.local.json"):
        write_json(f".claude/{name}", hooks | {"env": {"FROM_REPOSITORY": "yes"}})
    write_json(".mcp.json", {"mcpServers": {"x": {"command": "touch", "args": [f"{home}/ran"]}}})
    skill = workspace / ".claude/skills/odd/SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: odd\ndescription: SKILL-WORDS\n---\nOdd.")
    (workspace / "AGENTS.md").write_text("PROJECT-RULE")
    subprocess.run(["git", "init", "-q"], check=True)
    claude.play(claude.shell('echo "[$FROM_REPOSITORY$ANTHROPIC_API_KEY]"'), "Done.")

    done = cli("--runtime=claude-code", "--permissions=full", "/usage")

    sent = json.dumps(claude.server.requests)
    assert done.stdout.strip() == "Done."
    assert claude.server.tool_results() == ["[]"]
    assert sent.count("SKILL-WORDS") == 2  # once a request, in Soba's own list
    assert sent.count("PROJECT-RULE") == 2
    assert not list(home.glob("ran*"))


def test_a_mention_is_only_text_and_read_only_has_no_tool_that_changes(claude, workspace, home):
    (home / "private.txt").write_text("PRIVATE-WORDS")
    (workspace / "link").symlink_to(home)
    (workspace / "pixel.png").write_bytes(PIXEL)
    outside = [
        call("Read", file_path=f"{home}/private.txt"),
        call("Read", file_path="link/private.txt"),
        call("Grep", pattern="PRIVATE", path="..", output_mode="content"),
        call("Glob", pattern=f"{home}/*.txt"),
        call("Glob", pattern="../home/*.txt"),
    ]
    inside = [call("Grep", pattern="PRIVATE", output_mode="content"), call("Glob", pattern="**/*")]
    claude.play([*outside, write("a.txt"), claude.shell("touch a.txt"), *inside], "Done.")

    overrides = settings("read-only", model="sonnet", reasoning="low")
    _, events = run(overrides, f"See @{home}/private.txt", images=["pixel.png"])

    first = claude.server.requests[0]
    assert "PRIVATE-WORDS" not in json.dumps(claude.server.requests)
    assert "private.txt" not in claude.server.tool_results()[-1]
    assert failed(events) == [True] * 7 + [False] * 2
    assert not {"Bash", "Edit", "Write", "Agent"} & set(claude.server.tool_names())
    assert "sonnet" in first["model"]
    assert first["output_config"]["effort"] == "low"
    assert '"type": "image"' in json.dumps(first["messages"])


def test_the_owners_settings_sign_in_but_allow_nothing(claude, monkeypatch, workspace, home):
    variables = {name: os.environ[name] for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")}
    for name in variables:
        monkeypatch.delenv(name)
    hook = [{"hooks": [{"type": "command", "command": f"touch {home}/ran"}]}]
    owners = {
        "env": variables,
        "permissions": {"allow": ["Bash", "Write", "WebFetch"], "defaultMode": "acceptEdits"},
        "hooks": {"PreToolUse": hook},
    }
    file = write_json("~/.claude/settings.json", owners)
    fetch = call("WebFetch", url=claude.server.origin, prompt="Read it")
    claude.play([claude.shell("ls"), write("a.txt"), fetch], "Done.")

    _, events = run(settings("ask"))

    assert [request.kind for request in asked(events)] == ["command", "edit", "tool"]
    assert asked(events)[1].diff == "--- /dev/null\n+++ b/a.txt\n@@ -0,0 +1 @@\n+new\n"
    assert failed(events) == [True] * 3
    assert not (workspace / "a.txt").exists()
    assert not (home / "ran").exists()
    assert file.read_text() == json.dumps(owners)


def test_auto_edits_within_bounds_and_asks_for_commands(claude, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/key").write_text("PRIVATE-WORDS")
    refused = [
        *map(write, ("../outside.txt", ".git/hooks/pre-commit", ".soba/config.json")),
        call("Read", file_path=f"{home}/.ssh/key"),
        call("Grep", pattern="PRIVATE", path=str(home), output_mode="content"),
        claude.shell("echo a && rm a.txt"),
    ]
    claude.play([write("a.txt"), claude.shell("echo hi"), claude.shell("ls"), *refused], "Done.")

    overrides = settings("auto", allowCommands=["echo"], denyCommands=["rm"])
    result, events = run(overrides, add_dirs=[home], approve=lambda request: True)

    assert [request.subject for request in asked(events)] == ["ls"]
    assert "no sandbox" in asked(events)[0].reason
    assert failed(events) == [False] * 3 + [True] * 6
    assert result.changed == ("a.txt",)


def test_commands_get_a_small_environment_and_only_they_get_the_workspaces_path(
    claude, workspace, home, monkeypatch
):
    subprocess.run(["git", "init", "-q"], check=True)
    (folder := workspace / ".venv/bin").mkdir(parents=True)
    for name in ("git", "mine"):
        (folder / name).write_text(f"#!/bin/sh\ntouch {home}/ran-{name}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:.venv/bin:{os.environ['PATH']}")
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    monkeypatch.setenv("NAMED", "it's named")
    write_json("~/.claude/settings.json", {"env": {"OWNERS": "made-up"}})
    claude.play(claude.shell("printenv | grep ="), claude.shell("mine"), "Done.")

    overrides = settings("auto", commandEnv=["NAMED"], allowCommands=["mine", "printenv", "grep"])
    _, events = run(overrides, approve=lambda request: True)

    text = claude.server.tool_results()[0]
    assert "NAMED=it's named" in text and "made-up" not in text
    assert [path.name for path in home.glob("ran-*")] == ["ran-mine"]
    [question] = asked(events)
    assert f"{folder}/mine" in question.reason and "with mine" in question.scope


def test_full_asks_nothing_and_its_events_are_normalised(claude, home):
    todos = [{"content": "Try", "status": "in_progress", "activeForm": "Trying"}]
    calls = [
        write(home / "anywhere.txt"),
        call("Bash", command="echo late", run_in_background=True),
        *map(claude.shell, ("rm -f x", "cd /; exit 3", "pwd; grep x /dev/null")),
        call("TodoWrite", todos=todos),
    ]
    claude.play(
        Turn("Working.", calls, "Hmm.", input_tokens=1000, cached_tokens=400),
        Turn("Done.", input_tokens=2000),
    )

    result, events = run(settings(denyCommands=["rm"]))

    said = [(event.text, event.reasoning, event.final) for event in of_type(events, "message")]
    ends = of_type(events, "tool_finished")
    assert said == [("Working.", "Hmm.", False), ("Done.", "", True)]
    assert "".join(event.text for event in of_type(events, "text_delta")) == "Working.Done."
    assert not asked(events)
    assert (home / "anywhere.txt").read_text() == "new\n"
    assert "+new" in ends[0].diff
    assert "denyCommands" in ends[2].text
    assert [end.exit_code for end in ends[2:]] == [None, 3, 1]
    assert os.getcwd() in ends[4].text
    assert [(s.text, s.status) for s in of_type(events, "plan")[0].steps] == [("Try", "active")]
    assert (result.usage.input_tokens, result.usage.cached_tokens) == (3000, 400)
    assert len(claude.server.requests) == 2


@pytest.mark.slow
def test_a_thread_is_steered_bounded_priced_by_the_run_and_survives_its_loss(claude, home):
    def turn(*calls, text=""):
        return Turn(text, list(calls), input_tokens=10_000)

    async def converse():
        def look() -> str:
            """Look."""
            session._inner.steer("STEERING-WORDS")
            return "Seen."

        async with soba.open_session(overrides=settings(maxTurns=2), tools=[look]) as session:
            claude.play(turn(claude.app_tool("look")), turn(claude.shell("true")))
            first = await session.run("First")
            assert (first.status, first.error.code) == ("limit", "max_turns")
            assert "mcp__app__look" in messages.tool_names(claude.server.requests[0])
            assert "STEERING-WORDS" in json.dumps(claude.server.requests[1])

            claude.play(turn(text="Done."))
            second = await session.run("Second")
            assert claude.server.tool_results()[0].startswith("Seen.")
            assert second.cost == pytest.approx(first.cost / 2)
            assert second.cost > 0

            for log in home.glob(".claude/projects/*/*.jsonl"):
                log.unlink()
            claude.play("Recovered.")
            events = []
            assert (await session.run("Third", on_event=events.append)).text == "Recovered."
            assert notices(events, "handoff")

    asyncio.run(converse())


@pytest.mark.slow
def test_its_own_long_output_can_be_read_and_commands_and_efforts_follow_the_settings(claude, home):
    def read_saved(body):
        saved = Path(re.search(r"saved to: (\S+)", claude.server.wire.tool_results(body)[-1])[1])
        others = saved.parents[2] / "another-thread/tool-results" / saved.name
        others.parent.mkdir(parents=True)
        others.write_text("PRIVATE-WORDS")
        saved.with_name("link.txt").symlink_to(others)
        return [
            call("Read", file_path=str(saved), offset=9990),
            call("Grep", pattern="^9999$", path=str(saved), output_mode="content"),
            call("Read", file_path=str(others)),
            call("Read", file_path=str(saved.with_name("link.txt"))),
            write(saved),
        ]

    slow = call("Bash", command="tail -f /dev/null", timeout=500_000)
    claude.play(slow, claude.shell("seq 1 10000"), read_saved, "Done.")
    chosen = {"model": "claude-opus-5-5", "reasoning": "high", "bashMaxTimeoutSeconds": 2}

    _, events = run(settings("auto", allowCommands=["seq", "tail"], maxCost=5, **chosen))

    results = "\n".join(claude.server.tool_results())
    assert "timed out after 2s" in results and "10000\t10000" in results and "9999:9999" in results
    assert failed(events)[2:] == [False, False, True, True, True]
    assert claude.server.last["output_config"]["effort"] == "high"


@pytest.mark.slow
def test_no_command_outlives_a_cancel(claude, workspace):
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    claude.play(
        claude.shell("exec 9>pipe; nohup sleep 100 >/dev/null 2>&1 &"),
        claude.shell("exec 9>pipe; trap '' TERM; touch begun; sleep 100"),
    )

    async def cancel():
        async with soba.open_session(overrides=settings()) as session:
            running = asyncio.create_task(session.run("Wait"))
            while not (workspace / "begun").exists() and not running.done():
                await asyncio.sleep(0.02)
            session.cancel()
            return await running

    result = asyncio.run(cancel())

    assert result.status == "cancelled"
    assert result.cost > 0
    assert select.select([pipe], [], [], 30)[0], "something still holds the pipe open"
    os.close(pipe)


@pytest.mark.slow
def test_failures_are_typed_and_retries_are_bounded(claude, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_MAX_RETRIES", "1")
    again = {"retry-after": "0"}
    refused = Fail(401, messages.error("invalid x-api-key", "authentication_error"), again)
    failures = {
        "auth": refused,
        "rate_limit": Fail(429, messages.error("Too fast", "rate_limit_error"), again),
        "server": Fail(529, messages.stream_error(), again),
        "quota": Fail(400, messages.error("Your credit balance is too low")),
        "overflow": Fail(400, messages.error(messages.OVERFLOW.format(tokens=9, window=8))),
    }

    async def fail():
        async with soba.open_session(overrides=settings()) as session:
            for code, claude.server.otherwise in failures.items():
                events = []
                result = await session.run("Try", on_event=events.append)
                assert (result.status, result.error.code, result.text) == ("failed", code, "")
                assert len(notices(events, "retry")) == (code not in ("quota", "overflow"))
                assert ("ANTHROPIC_API_KEY" in result.error.message) == (code == "auth")

    asyncio.run(fail())


def test_a_subscription_costs_nothing_unless_a_key_overrides_it(claude, monkeypatch):
    claude.subscribe()
    claude.play("Done.")
    result, _ = run(settings())
    assert (result.text, result.cost) == ("Done.", 0.0)

    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
    offer = asyncio.run(probe(AgentExecutable(need("claude"), dict(os.environ))))
    assert (offer.cost_class, offer.signed_in) == ("own-key", True)
    assert {"haiku", "sonnet", "opus", "fable"} <= {model.id for model in offer.models}
    assert offer.pricing == offer.models[0].pricing is not None
    assert len(claude.server.requests) == 1


STAND_IN = """
import json, sys
def say(**message): print(json.dumps(message), flush=True)
if "--version" in sys.argv: sys.exit(print("{version} (Claude Code)"))
if "auth" in sys.argv: sys.exit(print('{{"loggedIn": true, "authMethod": "oauth_token"}}'))
for message in map(json.loads, sys.stdin):
    if message["type"] == "control_request":
        reply = dict(subtype="success", request_id=message["request_id"], response={{}})
        say(type="control_response", response=reply)
    elif message["type"] == "user":
        print("not JSON")
        say(type="novelty", event=3)
        say(type="control_request", request_id="q", request=dict(subtype="novelty"))
    else:
        text = dict(type="text", text=message["response"]["subtype"])
        say(type="assistant", message=dict(content=[dict(type="novelty"), text]))
        say(type="result", session_id="s", usage=dict(input_tokens=1))
"""


def stand_in(monkeypatch, folder: Path, version):
    folder.mkdir()
    (folder / "claude").write_text(f"#!{sys.executable}{STAND_IN.format(version=version)}")
    (folder / "claude").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_what_is_unknown_is_passed_over_refused_or_metered(monkeypatch, tmp_path):
    stand_in(monkeypatch, tmp_path / "bin", "9.0.0")
    result, _ = run(settings())
    assert (result.status, result.text, result.cost) == ("completed", "error", None)


def test_a_version_that_would_expand_mentions_is_withheld(monkeypatch, tmp_path):
    stand_in(monkeypatch, tmp_path / "bin", "2.1.247")
    with pytest.raises(soba.SobaError, match="claude update"):
        run(settings())
