"""Sub-agents on the real Claude Code and Codex, as parents and as children."""

import asyncio
import json
import os

import pytest

import soba as api
from support import claude_code, codex, opencode, soba_acp
from support.command import cli, configure, defining
from support.script import bash, call
from support.subagents import child_events, define, task

pytestmark = pytest.mark.slow
FULL = {"permissions": "full"}


@pytest.fixture(params=[claude_code, codex], ids=["claude-code", "codex"])
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness


def test_an_agents_child_is_a_new_session_of_that_agent(agent, workspace):
    delegate = agent.app_tool("task", prompt="The child's task")
    agent.play(delegate, agent.shell("touch made"), "The child's answer.", "Done.")
    result = api.run("The parent's task", overrides={"runtime": agent.runtime, **FULL})
    assert (result.text, result.changed) == ("Done.", ("made",))
    assert "The parent's task" not in json.dumps(agent.server.requests[1])
    assert "The child's answer." in json.dumps(agent.server.last)
    assert cli("undo").returncode == 0 and os.listdir(workspace) == []


def test_an_agent_edits_for_a_model_under_one_undo_that_spares_the_user(agent, server, workspace):
    def meanwhile(body):
        (workspace / "the-users").write_text("typed during the run")
        return bash("touch last")

    configure(**defining(server.provider(), **FULL))
    define("strong", runtime=agent.runtime)
    agent.play(agent.shell("touch second"), "The child's.")
    server.play(bash("touch first"), task(agent="strong"), meanwhile, "Done.")
    result = api.run("Go")
    assert result.changed == ("first", "second", "last")
    assert [(one.runtime, one.agent, one.status) for one in result.runtimes] == [
        (agent.runtime, "strong", "completed"),
        ("lab", "", "completed"),
    ]
    assert cli("undo").returncode == 0 and os.listdir(workspace) == ["the-users"]


def test_a_read_only_agent_cannot_write_even_for_a_parent_in_full_mode(agent, server, workspace):
    configure(**defining(server.provider(), **FULL))
    define("reviewer", "Be STRICT.", runtime=agent.runtime, readOnly="true")
    agent.play(agent.shell("touch made"), "I cannot.")
    server.play(task(agent="reviewer"), "Done.")
    assert api.run("Go").changed == () and os.listdir(workspace) == []
    assert server.tool_results() == ["I cannot."] and "Be STRICT." in json.dumps(agent.server.last)


def test_codex_reviews_what_claude_code_wrote(monkeypatch, workspace):
    with claude_code.Harness(monkeypatch) as writer, codex.Harness(monkeypatch) as reviewer:
        define("reviewer", runtime="codex", readOnly="true")
        review = writer.app_tool("task", prompt="Review a.py", agent="reviewer")
        writer.play(
            call("Write", file_path=str(workspace / "a.py"), content="BUG"), review, "Done."
        )
        reviewer.play(reviewer.shell("cat a.py"), "It has a bug.")
        events = []
        result = api.run("Go", overrides={"runtime": "claude-code"}, on_event=events.append)
    assert "BUG" in child_events(events, "tool_finished")[0].text
    assert "It has a bug." in writer.server.tool_results()[-1] and result.changed == ("a.py",)
    assert [one.runtime for one in result.runtimes] == ["codex", "claude-code"]


def test_cancelling_an_agent_ends_its_child_before_the_run(agent, server):
    configure(**defining(server.provider()))
    define("local", runtime="lab")
    agent.play(agent.app_tool("task", prompt="Go", agent="local"))
    server.play(bash("sleep 600"))
    events = []

    async def main():
        async with api.open_session(overrides={"runtime": agent.runtime}) as session:

            def watch(event):
                events.append(event)
                if child_events([event], "tool_started"):
                    session.cancel()

            await session.run("Go", on_event=watch)

    asyncio.run(main())
    ends = [*child_events(events, "run_finished"), events[-1]]
    assert [end.result.status for end in ends] == ["cancelled"] * 2


@pytest.mark.parametrize("module", [soba_acp, opencode], ids=["soba-acp", "opencode"])
def test_an_acp_agent_takes_over_from_a_local_model_and_has_a_child(
    module, monkeypatch, server, workspace
):
    with module.Harness(monkeypatch) as agent:
        settings = {"registry": {"customProviders": [server.provider("free")]}, **FULL}
        define("local", runtime="free")
        server.play(bash("touch first"), "MISLEADING", bash("touch second"), "The child's.")
        agent.play(agent.app_tool("task", prompt="Go", agent="local"), agent.shell("touch third"))
        agent.play("Done.")
        result = api.run(
            "Go",
            overrides=settings | {"checkAttempts": 1},
            accept=["local", "own-key"],
            runtimes=["free", agent.runtime],
            handoff=True,
            check="test -f third",
        )
    assert (result.verified, result.changed) == (True, ("first", "second", "third"))
    assert [one.runtime for one in result.runtimes] == ["free", "free", agent.runtime]
    assert "MISLEADING" not in str(agent.server.requests)
    assert cli("undo").returncode == 0 and os.listdir(workspace) == []


def test_an_acp_agent_is_a_read_only_child(monkeypatch, server, workspace):
    with opencode.Harness(monkeypatch) as agent:
        define("reviewer", runtime=agent.runtime, readOnly="true")
        agent.play(agent.shell("touch made"), "I cannot.")
        server.play(task(agent="reviewer"), "Done.")
        assert api.run("Go", overrides=defining(server.provider("free"), **FULL)).text == "Done."
    assert os.listdir(workspace) == [] and "did not finish" not in server.tool_results()[0]
