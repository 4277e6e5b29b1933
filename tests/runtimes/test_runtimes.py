"""One suite of scenarios for the real Claude Code, Codex and opencode, `soba acp` and the loop."""

import asyncio
import base64
import json
import os
import subprocess
import time

import pexpect
import pytest

import soba
from support import claude_code, codex, opencode, own_loop, soba_acp
from support.command import cli, of_type, terminal
from support.screen import F2, Screen

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)


@pytest.fixture(
    params=[
        pytest.param(claude_code, id="claude-code"),
        pytest.param(codex, id="codex"),
        pytest.param(own_loop, id="own-loop"),
        pytest.param(opencode, id="opencode", marks=pytest.mark.slow),
        pytest.param(soba_acp, id="soba-acp", marks=pytest.mark.slow),
    ]
)
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness


@pytest.fixture
def both(monkeypatch, workspace):
    (workspace / "calc.py").write_text("old line\n")
    with claude_code.Harness(monkeypatch) as first, codex.Harness(monkeypatch) as second:
        first.play(first.edit("calc.py", "old line", "new line"), first.plan_limit())
        second.play("Finished by Codex.")
        yield first, second


def run(agent, prompt="Do the task", mode="auto", **options):
    events = []
    overrides = {"runtime": agent.runtime, "permissions": mode}
    soba.run(prompt, overrides=overrides, on_event=events.append, **options)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    started, finished = (
        [e.call_id for e in of_type(events, f"tool_{end}")] for end in ("started", "finished")
    )
    assert sorted(started) == sorted(finished)
    return events, events[-1].result


def test_an_edit_a_command_the_receipt_the_record_and_undo(agent, workspace):
    (workspace / "calc.py").write_text("old line\n")
    agent.play(
        agent.edit("calc.py", "old line", "new line"), agent.shell("cat calc.py; exit 3"), "Done."
    )
    events, result = run(agent, approve=lambda request: True)
    assert (result.status, result.text, result.runtime) == ("completed", "Done.", agent.runtime)
    assert "".join(event.text for event in of_type(events, "text_delta")) == "Done."
    assert any("+new line" in event.diff for event in of_type(events, "tool_finished"))
    assert "new line" in of_type(events, "tool_finished")[-1].text
    assert result.changed == ("calc.py",) and result.usage.input_tokens > 0
    (check,) = result.checks
    assert "cat calc.py" in check.command and check.exit_code == 3
    assert json.loads(cli("runs", "list", "--json").stdout)[0]["runtime"] == agent.runtime
    assert cli("undo").returncode == 0 and (workspace / "calc.py").read_text() == "old line\n"


def test_one_approval_allowed_and_one_denied(agent, workspace):
    agent.play(agent.shell("touch yes"), agent.shell("touch no"), "Done.")
    events, result = run(agent, mode="ask", approve=lambda request: "yes" in request.subject)
    assert [event.allowed for event in of_type(events, "approval_resolved")] == [True, False]
    assert (result.changed, os.listdir(workspace)) == (("yes",), ["yes"])


@pytest.mark.slow
def test_an_app_tool_and_a_resume(agent):
    def lookup(order: int):
        """Find an order."""
        return f"Order {order} is in Oslo."

    agent.play(agent.app_tool("lookup", order=7), "First answer.", "Second answer.")
    _, first = run(agent, "First task", tools=[lookup])
    assert "Order 7 is in Oslo." in json.dumps(agent.server.last)
    _, second = run(agent, "Second task", tools=[lookup], session=first.session_id)
    assert (second.text, second.session_id) == ("Second answer.", first.session_id)
    sent = json.dumps(agent.server.last)
    assert sent.count("First task") == 1 and "First answer." in sent and "[Soba:" not in sent


def test_a_cancel_leaves_no_orphan_and_the_session_continues(agent, workspace):
    mark = f"sleep 9{os.getpid()}"

    async def main():
        overrides = {"runtime": agent.runtime, "permissions": "full"}
        async with soba.open_session(overrides=overrides) as session:
            running = asyncio.create_task(session.run("Wait"))
            while not (workspace / "begun").exists() and not running.done():
                await asyncio.sleep(0.02)
            session.cancel()
            return (await running).status, (await session.run("Again")).text

    agent.play(agent.shell(f"touch begun; {mark}"), "Went on.")
    assert asyncio.run(main()) == ("cancelled", "Went on.")
    while subprocess.run(["pgrep", "-f", mark], capture_output=True).returncode == 0:
        time.sleep(0.05)  # an orphan would last until the test's timeout


def test_a_plans_limit(agent):
    agent.play(agent.plan_limit())
    error = run(agent)[1].error
    assert error.code == ("plan_limit" if agent.runtime in ("claude-code", "codex") else "quota")


def test_signed_out(agent):
    agent.sign_out()
    with pytest.raises(soba.ConfigError, match=r"login|sign in"):
        run(agent)
    with pytest.raises(soba.NoRuntime, match=r"login|sign in"):
        soba.run("task", runtimes=[agent.runtime], accept=["subscription", "own-key", "local"])
    assert not agent.server.requests


@pytest.mark.slow
def test_a_task_begun_on_claude_code_is_finished_on_codex(both, tmp_path):
    events, picture = [], tmp_path / "picture.png"
    picture.write_bytes(PIXEL)
    result = soba.run(
        "Rename the line, and keep the API.",
        runtimes=["claude-code", "codex"],
        accept=["subscription", "own-key"],
        handoff=True,
        images=[picture],
        on_event=events.append,
    )
    assert (result.status, result.runtime, result.changed) == ("completed", "codex", ("calc.py",))
    assert [event.runtime for event in of_type(events, "routed")] == ["claude-code", "codex"]
    first_request = json.dumps(both[1].server.requests[0])
    assert "<user>\\nRename the line, and keep the API." in first_request
    assert base64.b64encode(PIXEL).decode()[:20] in first_request
    assert "## Files changed\\ncalc.py" in first_request


def test_a_task_that_an_agent_never_got_goes_with_the_next(monkeypatch, home):
    with codex.Harness(monkeypatch) as agent:
        agent.play("One.", "Two.")

        async def main():
            async with soba.open_session(overrides={"runtime": "codex"}) as session:
                await session.run("First")
                sound = (settings := home / ".codex/config.toml").read_text()
                settings.write_text("broken = [")
                assert (await session.run("The real task")).status == "failed"
                settings.write_text(sound)
                await session.run("Go on")

        asyncio.run(main())
    assert "The real task" in json.dumps(agent.server.last)


@pytest.mark.slow
def test_a_hand_off_never_leaves_the_accepted_classes(both):
    both[0].subscribe()
    result = soba.run("Rename", accept=["subscription"], handoff=True)
    assert (result.error.code, result.cost, both[1].server.requests) == ("plan_limit", 0, [])


@pytest.mark.slow
def test_the_command_offers_the_next_runtime_and_the_session_stays_there(both):
    session = terminal("--runtime", "claude-code", "Rename")
    session.expect(r"Go on with codex/auto \(own-key\)")
    session.sendline("y")
    session.expect("Finished by Codex.")
    session.expect(pexpect.EOF)
    both[1].play("Still Codex.")
    assert cli("-c", "More").stdout == "Still Codex.\n"


@pytest.mark.slow
def test_the_interface_moves_a_session_through_all_three(both, monkeypatch):
    with own_loop.Harness(monkeypatch) as own, Screen() as ui:
        own.play("From the loop.", "Back in the loop.")
        ui.idle().enter("First task").until("From the loop.").idle()
        ui.press(F2).until("claude-code/sonnet").press("claude sonnet").until("1/1").press("\r")
        ui.until(lambda: ui.status.startswith("claude-code/sonnet")).enter("Rename")
        ui.until("Go on with codex").answer("y").until("Finished by Codex.").idle()
        ui.enter("/runtime").until("Version").press("lab").until("1/1").press("\r")
        ui.until(lambda: ui.status.startswith("lab/")).enter("And now?").until("Back in the loop.")
    assert "First task" in json.dumps(both[0].server.requests[0])
    capsule, task = (message["content"] for message in own.server.last["messages"][1:])
    assert all(fact in capsule for fact in ("First task", "calc.py", "Finished by Codex."))
    assert task == "And now?"


@pytest.mark.slow
def test_the_set_up_dialogue_offers_an_agent_and_default_models_count(monkeypatch, home):
    with claude_code.Harness(monkeypatch) as agent:
        agent.play("Hello.", "Hello again.")
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", os.environ.get("ANTHROPIC_API_KEY", "dummy"))
        monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)  # or Soba's own loop would use it
        session = terminal("task")
        session.expect("1  Claude Code")
        session.sendline("1")
        session.expect("claude-code/auto")
        cli("config", "set", "defaultModels", '{"claude-code": "haiku"}')
        assert cli("task").stdout == "Hello again.\n"
    assert ["haiku" in body["model"] for body in agent.server.requests] == [False, True]
