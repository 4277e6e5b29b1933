"""The same scenarios on all four wires, with every request checked against the vendor's types."""

import asyncio
import base64
import json
import re
from itertools import pairwise, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import soba as api
from support import chat, messages, ollama_chat, responses, strict
from support.command import cli, configure, defining, notices, of_type
from support.script import PIXEL, Fail, Raw, Turn, call
from support.server import ModelServer, encode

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
    assert_each_request_extends_the_last(server)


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
    result = events[-1].result
    assert result.error.code == "refused"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (6000, 1000)
    assert result.cost == pytest.approx(0.022)
    assert [event.estimated for event in events if event.type == "usage"] == [True, False]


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


def stream_of(server, turn, *swaps):
    """The turn's stream as text with JSON's escapes, after replacing each (old, new) in it."""
    pieces = [piece for part in server.wire.stream(turn) for piece in part]
    text = "".join(f"data: {json.dumps(p)}\n\n" if isinstance(p, dict) else p for p in pieces)
    for old, new in swaps:
        assert old in text
        text = text.replace(old, new)
    return text


def raw(server, *pieces):
    return Raw(list(pieces), server.wire.STREAM_TYPE)


def assert_each_request_extends_the_last(server):
    for earlier, later in pairwise(map(server.wire.history, server.requests)):
        assert later[: len(earlier)] == earlier


def test_keep_alives_are_skipped(play, server):
    noise = "data: : keepalive\n\ndata: ping\n\ndata: {}\n\ndata: null\n\nevent: ping\ndata: 1\n\n"
    noise = ": keepalive\n" if server.wire is ollama_chat else noise
    content, end = server.wire.stream(Turn("A good answer.", input_tokens=1))
    events = play(raw(server, *(one for piece in content + end for one in (noise, piece))))
    assert (events[-1].result.text, len(server.requests)) == ("A good answer.", 1)


def test_a_leading_think_block_is_reasoning_and_goes_back_as_it_came(play, server):
    written = "\n<think>\nIs a < b?\n</think>\n\nLooking for <think>."
    events = play(Turn(written, [call("search")]), "<think></think>Done.")
    first = of_type(events, "message")[0]
    assert (first.reasoning, first.text) == ("Is a < b?", "Looking for <think>.")
    assert texts(events, "reasoning_delta") == "Is a < b?"
    assert texts(events, "text_delta") == "Looking for <think>.Done."
    echoed = first.text if server.wire is messages else written  # which takes only signed thinking
    assert json.dumps(echoed) in json.dumps(server.last)
    assert json.dumps(server.last).count("Is a < b?") == (server.wire is not messages)


def test_a_character_split_across_deltas_is_joined(play, server):
    turn = Turn("123456()", reasoning="123456()", input_tokens=1)  # a delta holds seven characters
    events = play(raw(server, stream_of(server, turn, ("(", r"\ud83d"), (")", r"\ude00"))))
    message = of_type(events, "message")[0]
    assert message.text == message.reasoning == texts(events, "text_delta") == "123456😀"


def test_half_a_character_in_a_whole_reply_is_replaced(play, server):
    reply = json.dumps(server.wire.whole(Turn("a\ud83db", input_tokens=1)))
    assert play(Raw([reply], "application/json"))[-1].result.text == "a\ufffdb"


@pytest.mark.parametrize("streamed", [True, False])
def test_an_unknown_ending_is_retried_and_its_calls_never_run(play, server, workspace, streamed):
    turn = Turn("Half an ans", [call("write", path="x", content="x")], input_tokens=1)
    text = stream_of(server, turn) if streamed else json.dumps(server.wire.whole(turn))
    text = re.sub(r'(_reason"|"status"): "(?!in_progress)\w+"', r'\1: "network_error"', text)
    events = play(raw(server, text) if streamed else Raw([text], "application/json"), "Whole.")
    assert events[-1].result.text == "Whole." and "network_error" in notices(events, "retry")[0]
    assert not (workspace / "x").exists()


@pytest.mark.parametrize("server", [chat, responses, messages], indirect=True, ids=name)
@pytest.mark.parametrize(
    "framed",
    [
        "event: error\ndata: Insufficient balance\n\n",
        'event: error\ndata: {"message": "Insufficient balance"}',
        'error: {"code": 400, "message": "Insufficient balance"}\n\n',
        '[{\n  "error": {"message": "Insufficient balance"}\n}]\n',
    ],
    ids=["text", "unterminated", "field", "bare"],
)
def test_an_error_in_a_stream_is_classified_however_it_is_framed(play, server, framed):
    content, _ = server.wire.stream(Turn("Half", input_tokens=1))
    error = play(raw(server, *content, framed))[-1].result.error
    assert error.code == "quota" and "Insufficient balance" in error.message


@pytest.mark.parametrize("server", [chat, responses, messages], indirect=True, ids=name)
def test_the_cost_of_the_users_own_upstream_key_counts(play, server):
    paid = '"cost": 0.125, "is_byok": true, "cost_details": {"upstream_inference_cost": 2}, '
    text = stream_of(server, Turn("Hi.", input_tokens=1), ('"usage": {', '"usage": {' + paid))
    assert play(raw(server, text))[-1].result.cost == 2.125


@pytest.mark.slow
@settings(max_examples=20)
@given(
    thought=st.text("a< /\n😀", min_size=1).map(str.strip).filter(bool),
    answer=st.lists(st.sampled_from(["<think>", "</think>", "é", "😀", "\n"])).map("".join),
    padding=st.integers(0, 7),
    cuts=st.lists(st.integers(1, 3000), max_size=12),
)
def test_a_reply_is_the_same_wherever_its_deltas_and_bytes_are_cut(
    play, server, thought, answer, padding, cuts
):
    written = f"{' ' * padding}<think>{thought}</think>\nSo {answer}."
    halves = written.replace("😀", "\ud83d\ude00")
    text = stream_of(server, Turn(halves, input_tokens=1)).replace("\\u00e9", "é")
    data = encode(text.replace("\n", "\r\n"))
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    events = play(raw(server, *(data[start:end] for start, end in pairwise(edges))))
    assert texts(events, "reasoning_delta") == thought
    assert texts(events, "text_delta") == events[-1].result.text == f"So {answer}."


def test_an_apps_schemas_are_repaired_and_still_enforced(soba, server):
    def tag(names: list, pair: tuple[int, str]):
        """Tag."""

    either = [{"properties": {key: {"type": "array"}}, "required": [key]} for key in "ab"]
    tools = [tag, api.Tool("pick", "", {"oneOf": either}, lambda **given: given)]
    calls = call("pick", a=[1]), call("pick")
    good, bad = soba.use(*calls, tools=tools, overrides=defining(server.provider()))
    assert good == '{"a":[1]}' and "not valid under any" in bad


def test_strict_role_order_holds_after_a_limit_an_image_and_a_failure(soba, server, workspace):
    server.rules.append(strict.alternating_roles)
    (workspace / "dot.png").write_bytes(base64.b64decode(PIXEL))
    given = defining(server.provider(vision=True, compatibility=["strict_role_order"]))
    limited = given | {"maxTurns": 1}
    first = soba.run(Turn("", [call("search")], "A thought"), overrides=limited)
    options = {"overrides": given, "session": first.session_id}
    failed = soba.run(Fail(401, server.wire.error("Bad key")), **options)
    last = soba.run(call("read", path="dot.png"), "Done.", **options)
    assert (first.status, failed.status, last.text) == ("limit", "failed", "Done.")
    assert not server.rejections and PIXEL in json.dumps(server.last)
    assert_each_request_extends_the_last(server)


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
