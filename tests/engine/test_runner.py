"""A run's life cycle: the stamps on its events, and runs that start other runs."""

import asyncio
import json
import os
from datetime import UTC, datetime

import pytest

from soba.config.loader import load
from soba.core.protocols import ChildRunRequest, ToolResult, ToolSpec
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import claude_code, codex
from support.command import cli, defining, events_of, of_type
from support.script import Turn, bash, call


class Delegate:
    """A tool that hands its argument to a child run."""

    read_only = False
    spec = ToolSpec("delegate", "Hand a task over.", {"type": "object", "properties": {}})

    def __init__(self, tools=None):
        self.tools, self.events, self.results = tools, [], []

    async def run(self, arguments, context):
        task = ChildRunRequest(arguments["task"], self.tools, self.events.append)
        self.results.append(result := await context.run_child(task))
        return ToolResult(result.text or result.status)


def run(overrides, tool, meanwhile=None, **options):
    events = []

    async def main():
        given = SessionOptions(tools=[tool], **options)
        async with open_local(load(overrides=overrides), given) as session:
            running = asyncio.create_task(session.run("The parent's task", events.append))
            if meanwhile:
                await meanwhile(session)
            await running

    asyncio.run(main())
    return events, events[-1].result


def test_every_event_has_a_time_and_a_top_level_run_has_no_parent(soba, server):
    before = datetime.now(UTC).replace(microsecond=0)
    server.play(bash("echo hi"), "Done.")
    lines = events_of(soba("--json", "task"))
    times = [datetime.fromisoformat(line["time"]) for line in lines]
    assert before <= times[0] and times == sorted(times) and times[-1] <= datetime.now(UTC)
    assert not any("parent_run_id" in line for line in lines)
    assert {event.parent_run_id for event in soba.events("Done.")} == {None}


def test_a_child_has_its_own_context_and_shares_the_receipt_the_cost_and_undo(server, workspace):
    overrides = defining(server.provider(pricing={"input": 1000, "output": 0}))
    server.play(
        Turn(calls=[call("delegate", task="The child's task")], input_tokens=1),
        Turn(calls=[call("write", path="child.txt", content="x")], input_tokens=20),
        Turn("The child's answer.", input_tokens=300),
        Turn("The parent's answer.", input_tokens=4000),
    )
    tool = Delegate(tools=["write"])
    events, result = run(overrides, tool)

    (child,), (_, first, _, last) = tool.results, server.requests
    assert [message["content"] for message in first["messages"][1:]] == ["The child's task"]
    assert [spec["function"]["name"] for spec in first["tools"]] == ["write"]
    assert server.tool_results() == ["The child's answer."] and "child.txt" not in json.dumps(last)
    assert (child.usage.input_tokens, result.usage.input_tokens) == (320, 4321)
    assert result.cost == pytest.approx(4.321) and result.text == "The parent's answer."
    assert child.changed == result.changed == ("child.txt",)
    assert cli("undo").returncode == 0 and os.listdir(workspace) == []

    assert {(e.run_id, e.parent_run_id) for e in events} == {(events[0].run_id, None)}
    assert len(of_type(events, "run_finished")) == 1
    assert {event.parent_run_id for event in tool.events} == {events[0].run_id}
    assert [event.seq for event in tool.events] == list(range(1, len(tool.events) + 1))
    assert (tool.events[0].type, tool.events[-1].type) == ("run_started", "run_finished")


def test_a_child_stops_at_its_parents_cost_limit_and_asks_as_its_parent_would(server, workspace):
    provider = server.provider(pricing={"input": 1000, "output": 0})
    server.play(
        Turn(calls=[call("delegate", task="Go")], input_tokens=600),
        Turn(calls=[bash("touch asked")], input_tokens=600),
    )
    tool = Delegate()
    events, result = run(defining(provider, maxCost=1, permissions="ask"), tool)
    assert (tool.results[0].error.code, result.error.code) == ("max_cost", "max_cost")
    assert len(server.requests) == 2 and os.listdir(workspace) == []
    assert [e.request.subject for e in of_type(events, "approval_requested")] == ["touch asked"]


def test_cancelling_a_parent_ends_its_child_first(soba, server):
    server.play(call("delegate", task="Go"), Turn("Partly", ending="hang"))
    tool = Delegate()

    async def cancel(session):
        while not of_type(tool.events, "text_delta"):
            await asyncio.sleep(0.01)
        session.cancel()

    events, result = run(soba.options()["overrides"], tool, cancel)
    assert (tool.events[-1].result.status, result.status) == ("cancelled", "cancelled")
    assert tool.events[-1].time <= events[-1].time
    assert of_type(events, "tool_finished")[0].text.startswith("Interrupted")


def test_children_nest_only_so_deep(soba, server):
    server.otherwise = lambda body: (
        "Done." if body["messages"][-1]["role"] == "tool" else call("delegate", task="Again")
    )
    tool = Delegate()
    assert run(soba.options()["overrides"], tool)[1].status == "completed"
    assert len(tool.results) == 3
    assert of_type(tool.events, "tool_finished")[0].text == "Runs can be nested only 3 deep."


@pytest.mark.slow
@pytest.mark.parametrize("module", [claude_code, codex], ids=["claude-code", "codex"])
def test_an_agents_child_is_a_new_session_of_that_agent(module, monkeypatch):
    with module.Harness(monkeypatch) as agent:
        delegate = agent.app_tool("delegate", task="The child's task")
        agent.play(delegate, agent.shell("touch made"), "The child's answer.", "Done.")
        tool = Delegate(tools=[])
        _, result = run({"runtime": agent.runtime, "permissions": "full"}, tool)
    assert (result.text, result.changed) == ("Done.", ("made",))
    assert "The parent's task" not in json.dumps(agent.server.requests[1])
    assert "The child's answer." in json.dumps(agent.server.last)
