import asyncio
from itertools import pairwise

import pytest

import soba as api
from support.chat import delta
from support.command import defining, notices, of_type
from support.script import Call, Raw, Turn, bash, call


def test_a_read_edit_and_test_cycle_extends_each_request_exactly(soba, server, workspace):
    (workspace / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    check = "python -c 'import calc; assert calc.add(2, 3) == 5'"
    server.play(
        call("read", path="calc.py"),
        bash(check),
        call("edit", path="calc.py", old="a - b", new="a + b # sum"),
        bash(check),
        "Fixed.",
    )
    done = soba("Fix add")
    assert (done.returncode, done.stdout) == (0, "Fixed.\n"), done.stderr
    assert "AssertionError" in server.tool_results()[1]
    assert "Changed: calc.py" in done.stderr and "(exit 0)" in done.stderr
    for earlier, later in pairwise(server.completions):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}"))


def test_the_prompt_and_the_schemas_are_small(soba, server):
    soba.run("Hello.", prompt="hi")
    assert server.tool_names() == [
        "read",
        "write",
        "edit",
        "search",
        "bash",
        "jobs",
        "plan",
        "web_fetch",
        "task",
    ]
    assert len(server.completions[0].raw) < 1.25 * 5473  # pi's first request, in the benchmark


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "write", "arguments": {"path": "x", "content": ""}}\n</tool_call>',
        '{"name": "bash", "arguments": {"command": "touch x"}}',
        "```bash\ntouch x\n```",
    ],
)
def test_text_is_never_a_call(soba, workspace, text):
    assert soba.run(text).text == text
    assert list(workspace.iterdir()) == []


def test_bad_calls_go_back_to_the_model(soba):
    unknown, broken, not_object, invalid = soba.use(
        [call("rm"), Call("read", '{"path": '), Call("read", "[1]"), call("read", name="a")]
    )
    assert "no tool `rm`" in unknown and "read, write" in unknown
    assert "not a JSON object" in broken and "not a JSON object" in not_object
    assert "Invalid arguments" in invalid and "name" in invalid


def test_read_only_calls_run_together_and_the_rest_in_order(soba):
    log, both = [], asyncio.Barrier(2)

    async def look(name):
        await asyncio.wait_for(both.wait(), 10)
        log.append("look")
        return name

    async def act(name: str):
        log.append(f"start {name}")
        await asyncio.sleep(0.01)
        log.append(f"end {name}")
        return name

    tools = [api.Tool("look", "", {}, look, read_only=True), act]
    calls = [
        call(tool, name=n) for tool, n in zip(["act", "look", "look", "act"], "abcd", strict=True)
    ]
    assert soba.use(calls, tools=tools) == ["a", "b", "c", "d"]
    assert log == ["start a", "end a", "look", "look", "start d", "end d"]


def test_a_result_takes_a_bounded_share_of_the_window(soba):
    def flood():
        return "head" + "x" * 1_000_000 + "tail"

    (alone,) = soba.use(call("flood"), tools=[flood], overrides={"contextWindow": 16_000})
    assert len(alone) <= 12_000 and alone.startswith("head") and alone.endswith("tail")
    many = soba.use(
        [call("flood") for _ in range(10)], tools=[flood], overrides={"contextWindow": 16_000}
    )
    assert sum(map(len, many)) <= 18_000


def test_the_turn_limit(soba, server):
    server.otherwise = lambda body: call("search", glob=str(len(body["messages"])))
    result = soba.run(overrides={"maxTurns": 3})
    assert (result.status, result.error.code, len(server.requests)) == ("limit", "max_turns", 3)


def test_an_answer_in_the_last_turn_completes(soba):
    assert soba.run(call("search"), "Done.", overrides={"maxTurns": 2}).status == "completed"


def test_the_time_limit_interrupts_a_command(soba):
    result = soba.run(bash("sleep 100"), overrides={"maxRunMinutes": 0.01})
    assert (result.status, result.error.code) == ("limit", "max_run_minutes")


def test_the_cost_limit(soba, server):
    server.otherwise = lambda body: Turn(
        calls=[call("search")], input_tokens=10**5, output_tokens=0
    )
    priced = server.provider(pricing={"input": 1, "output": 1})
    result = soba.run(overrides=defining(priced, maxCost=0.25))
    assert (result.status, result.error.code) == ("limit", "max_cost")
    assert (len(server.requests), result.cost) == (3, pytest.approx(0.3))


def test_a_cost_limit_needs_a_price_and_usage(soba, server):
    with pytest.raises(api.ConfigError, match="price of scripted is unknown"):
        soba.run(overrides={"apiKey": "metered", "maxCost": 1})
    silent = Raw([delta("stop", tool_calls=[{"id": "1", "function": {"name": "search"}}])])
    priced = server.provider(pricing={"input": 1, "output": 1})
    result = soba.run(silent, overrides=defining(priced, maxCost=1))
    assert (result.error.code, result.cost) == ("max_cost", None)


def test_a_stalled_model_is_told_once_and_then_stopped(soba, server):
    server.otherwise = lambda body: call("search", glob="same")
    events = soba.events(overrides={"maxStalledIterations": 2})
    assert events[-1].result.status == "stalled"
    assert len(notices(events, "stall")) == 1
    told = ["repeating" in body["messages"][-1]["content"] for body in server.requests]
    assert told == [False, False, False, True]


def test_alternating_calls_stall_too(soba, server):
    server.otherwise = lambda body: call("search", glob=str(len(server.requests) % 2))
    assert soba.run().status == "stalled"


def test_the_same_call_with_new_results_is_progress(soba):
    counter = iter(range(100))

    def poll():
        return next(counter)

    assert soba.use(*(call("poll") for _ in range(8)), tools=[poll]) == list("01234567")


def test_an_empty_reply_is_asked_for_again_once(soba):
    assert soba.run("", "Here.").text == "Here."
    assert soba.run(" ", "").error.code == "empty_reply"


def test_an_answer_cut_by_the_output_limit_is_not_completed(soba):
    result = soba.run(Turn("The start of", ending="length"))
    assert (result.status, result.error.code, result.text) == (
        "limit",
        "output_limit",
        "The start of",
    )


def test_the_receipt_comes_from_what_ran_and_not_from_the_answer(soba):
    result = soba.run(
        bash("true"),
        call("write", path="a.txt", content="a"),
        call("edit", path="missing.txt", old="a", new="b"),
        bash("exit 7"),
        "I changed b.txt, and all tests pass.",
    )
    assert result.changed == ("a.txt",)
    assert [(check.command, check.exit_code) for check in result.checks] == [("exit 7", 7)]


def test_events_are_numbered_and_end_with_one_result(soba):
    events = soba.events(Turn("Hm.", [call("plan", steps=["One"])], "Think"), "Done.")
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert len({event.run_id for event in events}) == 1
    assert [event.type for event in events] == [
        *("run_started", "reasoning_delta", "text_delta", "message", "usage"),
        *("tool_started", "plan", "tool_finished", "text_delta", "message", "usage"),
        "run_finished",
    ]
    assert [event.final for event in of_type(events, "message")] == [False, True]
