"""The same scenarios on all four wires, with every request checked against the vendor's types."""

import asyncio
import json
from itertools import pairwise, permutations

import pytest

import soba as api
from soba.engine.usage_estimator import UsageEstimator
from support import chat, messages, ollama_chat, responses
from support.command import cli, configure, defining, notices, of_type
from support.script import Fail, Raw, Turn, call
from support.server import ModelServer

WIRES = [chat, responses, messages, ollama_chat]


def name(wire):
    return wire.ADAPTER


@pytest.fixture(params=WIRES, ids=name)
def server(request, brisk):
    with ModelServer(request.param) as running:
        running.routes |= ollama_chat.routes(scripted=["completion", "tools", "thinking"])
        yield running
    for body in running.requests:
        running.wire.check_types(body)


@pytest.fixture
def play(soba, server):
    def events(*script, **settings):
        provider = server.provider(pricing={"input": 2, "output": 10, "cacheRead": 0.5})
        return soba.events(*script, overrides=defining(provider, **settings))

    return events


def texts(events, kind):
    return "".join(event.text for event in of_type(events, kind))


def test_text(play):
    events = play(Turn("Привет, 世界! One\u2028line.", input_tokens=1000, output_tokens=100))
    result = events[-1].result
    assert (result.status, result.text) == ("completed", "Привет, 世界! One\u2028line.")
    assert texts(events, "text_delta") == result.text
    assert len(of_type(events, "text_delta")) > 1
    assert (result.usage.input_tokens, result.usage.output_tokens) == (1000, 100)
    assert result.cost == pytest.approx(0.003)


def test_cached_tokens_are_counted_once_and_priced_apart(play, server):
    result = play(Turn("Hi.", input_tokens=1000, cached_tokens=800, output_tokens=0))[-1].result
    cached = 0 if server.wire is ollama_chat else 800  # which reports none
    assert (result.usage.input_tokens, result.usage.cached_tokens) == (1000, cached)
    assert result.cost == pytest.approx(((1000 - cached) * 2 + cached * 0.5) / 1e6)


def test_parallel_calls(play, server, workspace):
    (workspace / "a").write_text("first")
    (workspace / "b").write_text("second")
    turn = Turn("Looking.", calls=[call("read", path="a"), call("read", path="b")])
    assert play(turn, "Done.")[-1].result.status == "completed"
    assert server.tool_results() == ["first", "second"]


def test_reasoning_is_shown_and_sent_back_and_each_request_extends_the_last(play, server):
    steps = [Turn(reasoning=f"Thought {n} at length", calls=[call("search", glob=n)]) for n in "ab"]
    events = play(*steps, "Done.")
    assert events[-1].result.status == "completed", server.rejections
    assert texts(events, "reasoning_delta") == "Thought a at lengthThought b at length"
    assert "Thought a at length" in json.dumps(server.last)
    for earlier, later in pairwise(map(server.wire.history, server.requests)):
        assert later[: len(earlier)] == earlier


def test_not_streamed(server, workspace):
    (workspace / "a").write_text("first")
    configure(**defining(server.provider()))
    server.play(Turn("Looking.", [call("read", path="a")], "A thought"), "Done.")
    done = cli("--no-stream", "task")
    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr
    assert server.last["stream"] is False
    assert server.tool_results() == ["first"]
    assert "A thought" in json.dumps(server.last)


def test_overflow(play, server):
    server.window = 500
    result = play("Never sent.")[-1].result
    assert (result.status, result.error.code) == ("failed", "overflow")
    assert len(server.requests) == 1


@pytest.mark.parametrize("ending", ["error", "cut", "hang"])
def test_a_reply_that_breaks_off_is_retried_and_its_calls_never_run(play, ending, workspace):
    broken = Turn("Half an ans", [call("write", path="x", content="x")], ending=ending)
    events = play(broken, "Whole.", idleTimeoutSeconds=1)
    assert (events[-1].result.status, events[-1].result.text) == ("completed", "Whole.")
    assert len(notices(events, "retry")) == 1
    assert not (workspace / "x").exists()


@pytest.mark.parametrize(("ending", "code"), [("error", "server"), ("cut", "cut_off")])
def test_retries_are_bounded_and_half_an_answer_is_no_answer(play, server, ending, code):
    server.otherwise = Turn("Half an ans", ending=ending)
    result = play()[-1].result
    assert (result.status, result.error.code, result.text) == ("failed", code, "")
    assert len(server.requests) == 5


@pytest.mark.parametrize("server", [messages], indirect=True, ids=name)
def test_a_reply_that_fails_is_paid_for_once(play):
    content, end = messages.stream(Turn("No", input_tokens=5000, output_tokens=900))
    end[0]["delta"]["stop_reason"] = "refusal"
    events = play(Turn("word" * 100, input_tokens=1000, ending="cut"), Raw(content + end))
    result, estimated = events[-1].result, []
    assert result.error.code == "refused"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (6000, 1000)
    assert result.cost == pytest.approx(0.022)
    unreported = UsageEstimator(estimated.append)
    for event in events:
        unreported.observe(event)
    unreported.end(cut_short=False)
    assert not estimated


def test_a_call_in_a_reply_that_hit_the_output_limit_never_runs(play, server, workspace):
    events = play(Turn(calls=[call("write", path="x", content="x")], ending="length"), "Done.")
    assert events[-1].result.status == "completed"
    assert "output limit" in server.tool_results()[0]
    assert not (workspace / "x").exists()


def test_rate_limit(play, server):
    events = play(server.wire.THROTTLED, server.wire.THROTTLED, "Done.")
    assert events[-1].result.status == "completed"
    assert len(notices(events, "retry")) == 2


def test_spent_quota(play, server):
    result = play(server.wire.SPENT, "Never sent.")[-1].result
    assert (result.status, result.error.code, len(server.requests)) == ("failed", "quota", 1)


def test_bad_key(play, server):
    result = play(Fail(401, server.wire.error("Bad key"), {"x-should-retry": "true"}))[-1].result
    assert (result.status, result.error.code, len(server.requests)) == ("failed", "auth", 1)


def test_a_cancelled_session_continues(server):
    async def wait():
        """Wait."""
        session.cancel()
        await asyncio.sleep(60)

    async def main():
        nonlocal session
        async with api.open_session(overrides=defining(server.provider()), tools=[wait]) as session:
            return [(await session.run(prompt)).status for prompt in ("one", "two")]

    session = None
    server.play(Turn(reasoning="A thought", calls=[call("wait"), call("search")]), "Done.")
    assert asyncio.run(main()) == ["cancelled", "completed"], server.rejections


@pytest.mark.parametrize(("first", "second"), list(permutations(WIRES, 2)), ids=name)
def test_a_session_continues_over_another_wire_without_the_opaque_items(first, second):
    with ModelServer(first) as one, ModelServer(second) as other:
        odd = call("search", glob="*.py")
        odd.id = "functions.search:0" if first is chat else odd.id
        one.play(Turn("Looking.", [odd], "A private thought"), "First answer.")
        other.play("Second answer.")
        earlier = api.run("one", overrides=defining(one.provider("one")))
        options = {"overrides": defining(other.provider("other")), "session": earlier.session_id}
        assert api.run("two", **options).text == "Second answer.", other.rejections
        second.check_types(other.last)
        sent = json.dumps(other.last)
        assert "First answer." in sent and other.tool_results() == ["No files."]
        assert "private thought" not in sent and "sealed-" not in sent


def test_the_check_of_types_refuses_what_the_types_do_not_have():
    from support.script import Rejected

    good = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 5}
    messages.check_types(good)
    for bad in ({"max_token": 1}, {"max_tokens": "5"}, {"messages": [{"role": "user"}]}):
        with pytest.raises(Rejected):
            messages.check_types(good | bad)
