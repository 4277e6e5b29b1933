"""Every runtime's calls pass through the same stages."""

import asyncio
import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

import soba as api
from soba.config.loader import load
from soba.core.actions import McpCallAction
from soba.core.protocols import ToolResult, ToolSpec
from soba.engine.tool_pipeline import ToolHooks
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.session.local import open_local
from soba.session.options import SessionOptions
from soba.snapshots.tracker import ChangeTracker
from support import claude_code, codex, own_loop
from support.command import cli, of_type
from support.script import bash, call


@pytest.fixture(params=[claude_code, codex, own_loop], ids=["claude-code", "codex", "own-loop"])
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness


def run_with_hooks(overrides, hooks):
    events = []

    async def main():
        async with open_local(load(overrides=overrides), SessionOptions(hooks=hooks)) as session:
            await session.run("Do the task", events.append)

    asyncio.run(main())
    return events


def test_hooks_see_and_block_the_calls_of_every_runtime(agent, workspace):
    (workspace / "kept.txt").write_text("old line\n")
    commands = []

    async def before(name, arguments):
        if "touch" not in str(arguments.get("command")):
            if name.lower() != "read":
                raise api.ToolError("No edits today.")
            return
        commands.append(arguments["command"])
        if "blocked" in arguments["command"]:
            raise api.ToolError("Not that file.")

    async def after(name, arguments, result):
        return replace(result, text=f"{result.text} [seen]")

    edit = agent.edit("kept.txt", "old line", "new line")
    agent.play(agent.shell("touch allowed"), agent.shell("touch blocked"), edit, "Done.")
    overrides = {"runtime": agent.runtime, "permissions": "full"}
    events = run_with_hooks(overrides, ToolHooks([before], [after]))

    assert commands == ["touch allowed", "touch blocked"]
    assert sorted(os.listdir(workspace)) == ["allowed", "kept.txt"]
    assert (workspace / "kept.txt").read_text() == "old line\n"
    assert events[-1].result.changed == ("allowed",)
    allowed, blocked, *_, edited = of_type(events, "tool_finished")
    assert allowed.text.endswith("[seen]") and not allowed.is_error
    assert blocked.is_error and edited.is_error and "[seen]" not in blocked.text + edited.text
    sent = json.dumps(agent.server.last)
    assert "Not that file." in sent and "No edits today." in sent


def test_a_hook_that_crashes_blocks_a_call_but_never_loses_a_result(soba, server, workspace):
    async def before(name, arguments):
        assert "second" not in arguments["command"]

    async def after(name, arguments, result):
        raise KeyError("oops")

    server.play(bash("touch first; echo made"), bash("touch second"), "Done.")
    run_with_hooks(soba.options()["overrides"], ToolHooks([before], [after]))
    first, second = server.tool_results()
    assert first.startswith("made") and "A hook failed: KeyError" in first
    assert second.startswith("Denied") and "AssertionError" in second
    assert os.listdir(workspace) == ["first"]


@pytest.mark.slow
def test_a_command_that_exits_with_an_error_is_an_error(agent):
    commands = ["exit 3", "echo a | grep b", "true"]
    agent.play(*map(agent.shell, commands), "Done.")
    events = []
    overrides = {"runtime": agent.runtime, "permissions": "full"}
    api.run("Do the task", overrides=overrides, on_event=events.append)
    ends = [(event.exit_code, event.is_error) for event in of_type(events, "tool_finished")]
    assert ends == [(3, True), (1, True), (0, False)]


def test_an_apps_tool_may_have_the_name_of_a_built_in(agent):
    names = ["search", "web_search", "recall", "exec_command", "update_plan", "Bash"]
    schema = {"type": "object", "properties": {"sku": {"type": "string"}}}
    tools = [
        api.Tool(name, "Look in the shop.", schema, lambda sku, name=name: f"{name} found {sku}")
        for name in names
    ]
    # Codex keeps its own tools' names, so the model sees the app's under others.
    renamed = (
        {"web_search", "exec_command", "update_plan", "Bash"} if agent.runtime == "codex" else ()
    )
    offered = [f"app__{name}" if name in renamed else name for name in names]
    agent.play([agent.app_tool(name, sku="tea") for name in offered], "Done.")
    events = []
    api.run("Find it", overrides={"runtime": agent.runtime}, tools=tools, on_event=events.append)
    results = {event.name: event.text for event in of_type(events, "tool_finished")}
    assert results == {name: f"{name} found tea" for name in names}
    sent = agent.server.tool_names()
    assert len(sent) == len(set(sent))


@pytest.mark.parametrize(
    "decision",
    [
        api.Decision(False, user_message="Use make."),
        api.Decision(False, reason="The user said: Use make."),
    ],
    ids=["field", "prefix"],
)
def test_the_users_words_in_a_denial_reach_the_model_and_the_log(soba, server, home, decision):
    options = {"overrides": {"permissions": "ask"}, "approve": lambda request: decision}
    events = soba.events(bash("gcc a.c"), "Done.", **options)
    assert of_type(events, "approval_resolved")[0].reason == "The user said: Use make."
    assert server.tool_results() == ["Denied, so nothing was done. The user said: Use make."]
    (log,) = (home / ".soba/sessions").iterdir()
    assert '"effect":{"said":"Use make."}' in log.read_text()


def run_locally(overrides, prepare, **options):
    """`prepare` gets the open session before its run."""

    async def main():
        async with open_local(load(overrides=overrides), SessionOptions(**options)) as session:
            prepare(session)
            return await session.run("Do the task")

    return asyncio.run(main())


def test_an_approved_command_is_undone_though_the_mode_changed_at_its_prompt(
    soba, server, workspace
):
    (workspace / "a.txt").write_text("mine")
    sessions = []

    async def approve(request):
        sessions[0].permissions = "read-only"
        return api.Decision(True)

    server.play(bash("echo changed > a.txt", escalate="It must."), "Done.")
    result = run_locally(soba.options()["overrides"], sessions.append, approve=approve)
    assert result.changed == ("a.txt",)
    assert cli("undo").returncode == 0 and (workspace / "a.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("before", "after", "step"),
    [
        ("full", "auto", lambda home: bash(f"touch {home}/made")),
        ("auto", "ask", lambda home: call("write", path="made", content="x")),
    ],
    ids=["command", "edit"],
)
def test_a_mode_chosen_during_the_snapshot_applies_to_that_call(
    soba, server, workspace, home, monkeypatch, before, after, step
):
    take_snapshot = ChangeTracker.before_step

    def change_mode_meanwhile(session):
        async def before_step(tracker, *step):
            await take_snapshot(tracker, *step)
            session.permissions = after

        monkeypatch.setattr(ChangeTracker, "before_step", before_step)

    server.play(step(home), "Done.")
    result = run_locally(soba.options({"permissions": before})["overrides"], change_mode_meanwhile)
    assert result.status == "completed"
    assert not (home / "made").exists() and not (workspace / "made").exists()


def test_a_cancel_at_a_prompt_runs_nothing_and_keeps_the_users_words(soba, server, home):
    sessions = []

    async def approve(request):
        sessions[0].cancel()
        return api.Decision(False, user_message="Never that.")

    server.play(bash("touch made"))
    overrides = soba.options({"permissions": "ask"})["overrides"]
    assert run_locally(overrides, sessions.append, approve=approve).status == "cancelled"
    result = sessions[0].messages[-1]
    assert result.text.startswith("Not run") and result.effect.user_message == "Never that."


class Touch:
    """A tool of Soba's that changes a file and reports no effect, as an MCP tool does."""

    read_only = False
    spec = ToolSpec("touch", "Make a file.", {"type": "object", "properties": {}})

    async def run(self, arguments, context):
        await context.authorize(McpCallAction("touch", "{}"))
        Path("made").touch()
        return ToolResult("Made.")


def test_a_change_stays_in_the_receipt_if_an_agent_never_reports_the_call(monkeypatch):
    call_tool = AgentBridge.call_soba_tool

    def cancel_after_the_call(session):
        async def call_and_cancel(*arguments):
            result = await call_tool(*arguments)
            session.cancel()
            return result

        monkeypatch.setattr(AgentBridge, "call_soba_tool", call_and_cancel)

    with codex.Harness(monkeypatch) as agent:
        agent.play(agent.app_tool("touch"), "Done.")
        result = run_locally({"runtime": "codex"}, cancel_after_the_call, tools=[Touch()])
    assert (result.status, result.changed) == ("cancelled", ("made",))
