"""The `task` tool: a child's context, its limits, its events, and how many run at once."""

import asyncio
import json
import os
import signal
import subprocess
import threading
import time

import pytest

import soba as api
from support import claude_code, codex
from support.command import cli, configure, defining, events_of, notices, of_type
from support.hub import until
from support.script import Fail, Turn, bash, call
from support.server import ModelServer
from support.subagents import child_events, define, is_child, prompt_of, task

SLOW = pytest.mark.slow


def write(path, content="x"):
    return call("write", path=path, content=content)


def test_a_child_has_its_own_context_and_shares_the_receipt_the_cost_and_undo(
    soba, server, workspace
):
    overrides = defining(server.provider(pricing={"input": 1000, "output": 0}))
    events = soba.events(
        Turn(calls=[task()], input_tokens=1),
        Turn("The child's thought.", [write("child.txt")], input_tokens=20),
        Turn(calls=[bash("test -f child.txt")], input_tokens=0),
        Turn("The child's answer.", input_tokens=300),
        Turn("The parent's answer.", input_tokens=4000),
        overrides=overrides,
    )
    result, first = events[-1].result, server.requests[1]
    assert [message["content"] for message in first["messages"][1:]] == ["The child's task"]
    assert "task" not in server.wire.tool_names(first) and "thought" not in json.dumps(server.last)
    assert server.tool_results() == [
        "The child's answer.\n\n[Soba's receipt for the sub-agent:\n"
        "Changed: child.txt\nChecked: test -f child.txt (exit 0)]"
    ]
    assert (result.usage.input_tokens, result.cost) == (4321, pytest.approx(4.321))
    assert (result.changed, len(result.checks), result.runtimes) == (("child.txt",), 1, ())
    assert cli("undo").returncode == 0 and os.listdir(workspace) == []


def test_a_reader_that_ignores_child_events_sees_one_run_with_one_answer(soba, server):
    server.play(task(), Turn("Writing.", [write("a")]), "The child's.", "The parent's.")
    lines = events_of(soba("--json", "Go"))
    known = [line for line in lines if line["type"] != "child_event"]
    assert [line["seq"] for line in lines] == list(range(1, len(lines) + 1))
    assert {(line["run_id"], line.get("parent_run_id")) for line in lines} == {
        (lines[0]["run_id"], None)
    }
    kinds = [line["type"] for line in known]
    assert (kinds.count("run_started"), kinds.count("run_finished"), kinds.count("usage")) == (
        1,
        1,
        4,
    )
    assert (
        "".join(line["text"] for line in known if line["type"] == "text_delta") == "The parent's."
    )
    (started,) = (line for line in known if line["type"] == "tool_started")
    wrapped = [line for line in lines if line["type"] == "child_event"]
    assert {(line["call_id"], line["agent"]) for line in wrapped} == {
        (started["call_id"], "general")
    }
    inner = [line["event"] for line in wrapped]
    assert [event["seq"] for event in inner] == list(range(1, len(inner) + 1))
    assert {event["parent_run_id"] for event in inner} == {lines[0]["run_id"]}
    assert (inner[0]["type"], inner[-1]["result"]["text"]) == ("run_started", "The child's.")
    record = cli("runs", "show").stdout
    assert "general: tool_started name=write path=a" in record and "The child's" not in record


@SLOW
def test_ten_explorers_run_at_once_and_add_only_their_answers(soba, server, workspace):
    everyone = threading.Barrier(10, timeout=30)

    def reply(body):
        if not is_child(body):
            return "Done."
        number = prompt_of(body)
        if body["messages"][-1]["role"] == "tool":
            assert all(f"BULK-{number}" in result for result in server.wire.tool_results(body))
            return f"Answer {number}."
        everyone.wait()
        return Turn("MUSING", [call("read", path=number), bash(f"cat {number}")])

    for number in range(10):
        (workspace / str(number)).write_text(f"BULK-{number}\n" * 300)
    server.otherwise = reply
    result = soba.run([task(str(number), "explore") for number in range(10)])
    assert result.text == "Done." and len(server.requests) == 22
    assert server.tool_results() == [f"Answer {number}." for number in range(10)]
    assert len(server.last["messages"]) == len(server.requests[0]["messages"]) + 11
    assert "BULK" not in json.dumps(server.last) and "MUSING" not in json.dumps(server.last)


@SLOW
@pytest.mark.parametrize(
    ("agent", "calls", "settings", "most"),
    [("explore", 14, {}, 10), ("general", 3, {}, 1), ("explore", 3, {"maxCost": 9}, 1)],
)
def test_only_so_many_run_at_once(soba, server, agent, calls, settings, most):
    server.otherwise = lambda body: time.sleep(0.5 if is_child(body) else 0) or "Done."
    provider = server.provider(pricing={"input": 1, "output": 1}) | {"costClass": "own-key"}
    events = soba.events(
        [task(agent=agent) for _ in range(calls)], overrides=defining(provider, **settings)
    )
    running = peak = 0
    for event in of_type(events, "child_event"):
        running += {"run_started": 1, "run_finished": -1}.get(event.event.type, 0)
        peak = max(peak, running)
    assert (peak, len(child_events(events, "run_finished"))) == (most, calls)


@SLOW
@pytest.mark.parametrize("mode", ["auto", "full"])
def test_an_explorer_changes_nothing_and_its_parent_still_can(soba, server, workspace, mode):
    def deploy() -> str:
        """Deploy."""
        raise AssertionError

    def answer(body):
        seen.extend([server.wire.tool_names(body), server.wire.tool_results(body)])
        return "Nothing works."

    seen = []
    attempts = [bash("touch a"), bash("touch b", escalate="Please"), write("c"), call("deploy")]
    script = task(agent="Explore"), [*attempts, bash("sleep 9", background=True)], answer
    result = soba.run(
        *script, bash("touch d"), "Done.", overrides={"permissions": mode}, tools=[deploy]
    )
    names, results = seen
    assert names == ["read", "search", "bash", "web_fetch"]
    assert "Read-only file system" in results[0] and "read-only sub-agent" in results[1]
    assert "no background commands" in results[4]
    assert os.listdir(workspace) == ["d"] and result.changed == ("d",)


@SLOW
@pytest.mark.parametrize("flags", [["--plan"], ["--permissions", "read-only"]])
def test_a_child_has_no_more_permissions_than_its_parent(soba, server, workspace, flags):
    server.play(task(agent="general"), [bash("touch a"), write("b")], "Refused.", "Done.")
    assert soba(*flags, "Go").returncode == 0 and os.listdir(workspace) == []
    assert "write" not in server.wire.tool_names(server.requests[1])


def test_its_questions_have_its_name_and_the_users_words_reach_the_parent(soba, server):
    def approve(request):
        asked.append(request)
        return api.Decision(False, user_message="Leave that file alone.")

    asked = []
    script = task(), write("a"), "Refused.", task(agent="explore"), bash("ls"), "No.", "Done."
    events = soba.events(*script, overrides={"permissions": "ask"}, approve=approve)
    assert [(request.agent, request.reason) for request in asked] == [
        ("general", "Sub-agent general: Edits ask first in ask mode."),
        ("explore", "Sub-agent explore: Commands ask first in ask mode."),
    ]
    calls = [event.call_id for event in of_type(events, "tool_started")]
    assert [event.call_id for event in of_type(events, "approval_requested")] == calls
    assert "The user said: Leave that file alone." in server.tool_results()[0]


def test_a_child_stops_at_its_parents_cost_limit(soba, server):
    provider = server.provider(pricing={"input": 1000, "output": 0})
    events = soba.events(
        Turn(calls=[task(), task()], input_tokens=600),
        Turn(calls=[bash("true")], input_tokens=600),
        overrides=defining(provider, maxCost=1),
    )
    ends = [*child_events(events, "run_finished"), events[-1]]
    assert [end.result.error.code for end in ends] == ["max_cost"] * 3
    assert len(server.requests) == 2


def test_a_limit_on_turns_that_was_set_covers_the_children_too(soba, server):
    server.otherwise = lambda body: (
        call("read", path=str(len(body["messages"])))
        if is_child(body)
        else [task(agent="explore") for _ in range(6)]
    )
    assert soba.run(max_turns=4).error.code == "max_turns" and len(server.requests) == 4
    assert soba.run(overrides={"maxTurns": 9}).error.code == "max_turns"
    assert len(server.requests) == 4 + 9


def test_hooks_see_the_call_as_claude_codes_and_then_the_childs_calls(soba, server, workspace):
    def guard(given):
        seen.append((given["tool_name"], given["tool_input"].get("subagent_type")))
        return {"decision": "block", "reason": "No."} if given["tool_name"] == "Write" else None

    seen = []
    soba.run(task(), write("a"), "Blocked.", "Done.", hooks={"PreToolUse": guard})
    assert seen == [("Agent", "general"), ("Write", None)] and os.listdir(workspace) == []


def test_neither_replaces_a_file_that_only_the_other_has_read(soba, server, workspace):
    (workspace / "a").write_text("the user's")
    soba.run(task(agent="explore"), call("read", path="a"), "Read.", write("a"), "Done.")
    soba.run(call("read", path="a"), task(), write("a"), "Refused.", "Done.")
    assert (workspace / "a").read_text() == "the user's"


def test_a_childs_failure_and_a_bad_call_are_errors_for_the_parent_alone(soba, server):
    others = call("task", description="Look", prompt="Go", subagent_type="general-purpose")
    failure = Fail(400, server.wire.error("Bad request."))
    events = soba.events(others, failure, [task(agent="nobody"), task(" ")], "Done.")
    failed, unknown, empty = server.tool_results()
    assert "The sub-agent did not finish." in failed and "Bad request." in failed
    assert unknown == "There is no agent `nobody`. Use: explore, general."
    assert empty.startswith("`prompt` is empty") and events[-1].result.status == "completed"


def in_session(soba, meanwhile):
    events = []

    async def main():
        async with api.open_session(**soba.options()) as session:
            running = asyncio.create_task(session.run("Go", on_event=events.append))
            await meanwhile(session, events)
            await running

    asyncio.run(main())
    return events


def test_cancelling_a_parent_ends_its_children_first(soba, server):
    server.play(
        [task(agent="explore"), task(agent="explore")], *[Turn("Partly", ending="hang")] * 2
    )

    async def cancel(session, events):
        while len(child_events(events, "text_delta")) < 2:
            await asyncio.sleep(0.01)
        session.cancel()

    events = in_session(soba, cancel)
    ends = [*child_events(events, "run_finished"), events[-1]]
    assert [end.result.status for end in ends] == ["cancelled"] * 3
    assert all(event.text.startswith("Interrupted") for event in of_type(events, "tool_finished"))


@SLOW
def test_a_message_from_the_user_reaches_an_editing_child_at_once(soba, server, workspace):
    sent = threading.Event()
    server.play(task(), lambda body: sent.wait(30) and write("unwanted"), "Stopped.", "Done.")

    async def steer(session, events):
        while len(server.requests) < 2:
            await asyncio.sleep(0.01)
        assert session.steer("Never mind.") and session.steer("Write nothing.")
        session._inner.withdraw_message(0)
        sent.set()

    events = in_session(soba, steer)
    assert "Never mind." not in str(server.requests)
    assert os.listdir(workspace) == [] and notices(events, "steered") == ["Write nothing."]
    assert [body["messages"][-1]["content"] for body in server.requests[2:]] == [
        "Write nothing."
    ] * 2


def test_it_is_offered_only_where_it_changes_no_programs_meaning(soba, server):
    def offered(**options):
        soba.run("Done.", **options)
        return [
            t["function"]["description"]
            for t in server.last.get("tools", [])
            if t["function"]["name"] == "task"
        ]

    def task(number: int) -> str:
        """The app's own."""

    small = {"contextWindow": 16_000}
    assert "Use it sparingly" in offered()[0] and offered(tools=[task]) == ["The app's own."]
    assert offered(builtin_tools=["read"]) == offered(builtin_tools=["task"]) == []
    assert (
        offered(overrides=small) == [] != offered(overrides=small, builtin_tools=["read", "task"])
    )
    define("reviewer")
    assert "- reviewer: Helps." in offered(overrides=small)[0]


def test_the_users_definition_chooses_a_runtime_and_the_receipt_lists_it(server):
    with ModelServer() as free:
        paid = server.provider("paid", pricing={"input": 1000, "output": 0}) | {
            "costClass": "own-key"
        }
        configure(**defining(paid, free.provider("free")))
        os.makedirs(os.path.expanduser("~/.soba/agents"))
        with open(os.path.expanduser("~/.soba/agents/explore.md"), "w") as file:
            file.write("---\nmodel: free/scripted\n---\n")
        server.play(Turn(calls=[task(agent="explore"), task(agent="explore")], input_tokens=100))
        server.play(Turn("Done.", input_tokens=100))
        free.otherwise = "Found."
        done = cli("Go")
    assert server.tool_results() == ["Found."] * 2 and "write" not in free.tool_names()
    assert "Sub-agent explore on free/scripted (local): completed ×2, $0.00\n" in done.stderr
    assert "Runtime paid/scripted (own-key): completed, $0.2000\n" in done.stderr


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"accept": ["local"]}, "is own-key, which is not in `accept`: local."),
        ({"accept": ["local", "own-key"], "runtimes": ["lab"]}, "not among `runtimes`: lab."),
    ],
)
def test_a_child_never_leaves_what_its_parent_accepts(server, keywords, reason):
    with ModelServer() as paid:
        configure(**defining(server.provider(), paid.provider("paid") | {"costClass": "own-key"}))
        define("costly", runtime="paid")
        server.play(task(agent="costly"), "Done.")
        assert api.run("Go", **keywords).status == "completed"
    assert reason in server.tool_results()[0] and paid.received == []


def processes_with(mark):
    found = subprocess.run(["pgrep", "-f", mark], capture_output=True, text=True)
    return found.stdout.split()


def descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [one for child in children.split() for one in [int(child), *descendants(child)]]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@SLOW
@pytest.mark.parametrize(
    "agents", [["explore"] * 3, ["general"], ["explore", "claude", "codex"], ["editor"]]
)
def test_killing_soba_leaves_no_process_and_a_session_that_resumes(
    soba, server, agents, monkeypatch
):
    with claude_code.Harness(monkeypatch) as claude, codex.Harness(monkeypatch) as reviewer:
        mark = f"sleep 600.{os.getpid()}"
        define("claude", runtime="claude-code", readOnly="true")
        define("codex", runtime="codex", readOnly="true")
        define("editor", runtime="claude-code")
        claude.play(claude.shell(mark) if "editor" in agents else Turn("Partly", ending="hang"))
        reviewer.play(reviewer.shell(mark))
        server.play([task(agent=agent) for agent in agents])
        server.otherwise = lambda body: bash(mark)
        with subprocess.Popen(
            ["soba", *soba.flags, "--permissions", "full", "Go"],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            sleepers = len(agents) - agents.count("claude")
            until(lambda: len(processes_with(f"^{mark}")) == sleepers)
            until(lambda: "claude" not in agents or claude.server.requests)
            family = descendants(process.pid)
            process.send_signal(signal.SIGKILL)
        until(lambda: not any(map(is_running, family)) and not processes_with(mark))

    server.otherwise = "Resumed."
    assert soba("-c", "Go on").stdout == "Resumed.\n"
    assert [text.split(":")[0] for text in server.tool_results()] == ["Interrupted"] * len(agents)
