"""The ways in which servers bend Chat Completions, and the rules for asking again."""

import json
import socket
import time
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat import delta, error
from support.command import cli, notices, of_type
from support.script import Call, Fail, Raw, Turn, call

pytestmark = pytest.mark.usefixtures("brisk")


def piece(arguments=None, name=None, **fields):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{**fields, "function": function}])


A, B = '{"text": "a"}', '{"text": "b"}'
ODDITIES = {
    "no index": [piece(A[:5], "say", id="1"), piece(A[5:]), piece(B, "say", id="2")],
    "one index for all": [piece(A, "say", id="1", index=0), piece(B, "say", id="2", index=0)],
    "an empty id on continuations": [
        piece(A[:5], "say", id="1", index=0),
        piece(A[5:], id="", index=0),
        piece(B, "say", id="2", index=1),
    ],
    "an empty name on continuations": [
        piece(A[:5], "say", id="1", index=0),
        piece(A[5:], "", index=0),
        piece(B, "say", id="2", index=1),
    ],
    "id and name repeated": [
        piece(A[:5], "say", id="1", index=0),
        piece(A[5:], "say", id="1", index=0),
        piece(B, "say", id="2", index=1),
    ],
    "empty arguments after whole ones": [
        piece(A, "say", id="1", index=0),
        piece("", index=0),
        piece(B, "say", id="2", index=1),
    ],
    "no ids": [piece(A, "say", index=0), piece(B, "say", index=1)],
    "neither ids nor indexes": [piece(A, "say"), piece(B, "say")],
    "one id for all": [piece(A, "say", id="1", index=0), piece(B, "say", id="1", index=1)],
    "interleaved": [
        piece(A[:5], "say", id="1", index=0),
        piece(B[:5], "say", id="2", index=1),
        piece(A[5:], index=0),
        piece(B[5:], index=1),
    ],
    "arguments as objects": [
        piece({"text": "a"}, "say", id="1", index=0),
        piece({"text": "b"}, "say", id="2", index=1),
    ],
}


def say(text: str = "nothing"):
    """Say it."""
    return text


@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
@pytest.mark.parametrize("oddity", ODDITIES)
def test_streamed_calls(soba, oddity, finish):
    assert soba.use(Raw([*ODDITIES[oddity], delta(finish)]), tools=[say]) == ["a", "b"]


def test_empty_arguments_are_an_empty_object(soba):
    assert soba.use(Raw([piece("", "say", index=0), delta("stop")]), tools=[say]) == ["nothing"]


def test_an_id_that_a_server_gives_in_every_turn_is_made_unique(soba):
    turns = [Call("say", A, id="call_0"), Call("say", B, id="call_0")]
    assert soba.use(*turns, tools=[say]) == ["a", "b"]


def test_reasoning_in_both_fields_is_taken_once(soba):
    reply = Raw([delta(reasoning="Hm.", reasoning_content="Hm."), delta("stop", content="Yes.")])
    assert of_type(soba.events(reply), "message")[0].reasoning == "Hm."


@settings(max_examples=25)
@given(text=st.text(min_size=1).filter(str.strip), cuts=st.lists(st.integers(1, 300), max_size=8))
def test_a_stream_may_be_split_at_any_byte(soba, text, cuts):
    events = [delta(content=text), delta("stop")]
    body = ": keep-alive\r\n\r\n" + "".join(
        f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events
    )
    data = body.encode()
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    parts = [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    assert soba.run(Raw(parts), save=False).text == text


def test_a_server_that_does_not_stream_is_understood(soba):
    answer = {"choices": [{"message": {"content": "Whole."}, "finish_reason": "stop"}]}
    assert soba.run(Raw(["\n\n", json.dumps(answer)], "application/json")).text == "Whole."


def test_done_with_no_finish_reason_is_not_an_ending(soba):
    assert soba.run(Raw([delta(content="Half"), "data: [DONE]\n\n"]), "Whole.").text == "Whole."


RETRIED = {
    "408": Fail(408),
    "409": Fail(409),
    "500": Fail(500, "<html>Bad gateway</html>"),
    "529": Fail(529),
    "the server says to": Fail(400, headers={"x-should-retry": "true"}),
    "a date to wait for": Fail(503, headers={"retry-after": formatdate(0, usegmt=True)}),
    "Qwen's throttle": Fail(429, error("See /error-code#token-limit", "insufficient_quota")),
    "OpenRouter's 402": Fail(402, error("Wait"), {"retry-after": "0"}),
    "Kimi overloaded": Fail(429, {"error": {"type": "engine_overloaded_error"}}),
    "Gemini's throttle": Fail(429, [{"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}]),
    "Bedrock's throttle": Fail(400, error("Too many tokens, prompt is too long for now")),
    "an error under 200": Fail(200, {"error": {"code": 502, "message": "Upstream"}}),
    "broken JSON": Raw(["data: {not json\n\n"]),
    "Gemini's bad call": Raw([delta("function_call_filter: MALFORMED_FUNCTION_CALL")]),
    "vLLM's abort": Raw([delta("abort", content="Half")]),
}
FINAL = {
    "400": (Fail(400, error("Bad")), "rejected"),
    "403": (Fail(403), "auth"),
    "404": (Fail(404, error("No such model")), "not_found"),
    "the server says not to": (Fail(500, headers={"x-should-retry": "false"}), "server"),
    "too long a wait": (Fail(429, headers={"retry-after": "600"}), "rate_limit"),
    "DeepSeek's balance": (Fail(402, error("Insufficient Balance")), "quota"),
    "Kimi's quota": (Fail(429, {"error": {"type": "exceeded_current_quota_error"}}), "quota"),
    "Qwen's arrears": (Fail(400, error("Access denied", "Arrearage")), "quota"),
    "Gemini's day": (Fail(429, [{"error": {"message": "RequestsPerDayPerProject"}}]), "quota"),
    "a spent quota under 200": (Raw([{"error": {"code": 402, "message": "Pay"}}]), "quota"),
    "a redirect": (Fail(307, headers={"location": "http://127.0.0.1:9/v1"}), "rejected"),
    "a web page": (Fail(200, "<!doctype html><title>Hi</title>"), "not_found"),
    "a content filter": (Raw([delta("content_filter")]), "refused"),
    "Gemini's filter": (Raw([delta("content_filter: RECITATION", content="Half")]), "refused"),
    "Gemini's own word": (Raw([delta("SAFETY", content="Half")]), "refused"),
    "Anthropic's cap": (
        Fail(400, error("You have reached your specified API usage limits")),
        "quota",
    ),
    "more than a minute allows": (Fail(429, error("Request too large for m on TPM")), "rate_limit"),
    "a model not allowed": (Fail(403, error("No access", "model_not_found")), "not_found"),
}


@pytest.mark.parametrize("failure", RETRIED)
def test_retried(soba, failure):
    events = soba.events(RETRIED[failure], "Done.")
    assert (events[-1].result.text, len(notices(events, "retry"))) == ("Done.", 1)


@pytest.mark.parametrize("failure", FINAL)
def test_final(soba, server, failure):
    step, code = FINAL[failure]
    assert (soba.run(step, "Never sent.").error.code, len(server.requests)) == (code, 1)


def test_each_kind_of_failure_has_its_own_retries(soba):
    assert soba.run(*[Fail(429)] * 5, *[Fail(503)] * 4, "Done.").text == "Done."


def test_a_gateways_error_keeps_its_cause(soba):
    said = {"message": "Provider returned error", "metadata": {"raw": "oneOf is not supported"}}
    assert "oneOf is not supported" in soba.run(Fail(400, {"error": said})).error.message


def test_a_stream_that_stays_open_after_done_is_left(soba):
    assert soba.run(Raw([delta("stop", content="Hi."), "data: [DONE]\n\n", None])).text == "Hi."


@pytest.mark.parametrize(("cached", "thought"), [(0, 93), (93, 0)])
def test_tokens_that_are_only_in_the_total_are_thinking_unless_they_are_cached(
    soba, cached, thought
):
    counts = {
        "prompt_tokens": 9,
        "completion_tokens": 3,
        "total_tokens": 105,
        "cached_tokens": cached,
    }
    usage = soba.run(Raw([delta("stop", content="Hi.") | {"usage": counts}])).usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (3 + thought, thought)


def test_the_wait_that_a_server_asks_for_is_kept(soba):
    events = soba.events(Fail(429, headers={"retry-after": "0.3"}), "Done.")
    assert "in 0.3 s" in notices(events, "retry")[0]


@pytest.mark.parametrize(
    "phrase",
    [
        "Your input exceeds the context window",
        "This model's maximum context length is 8192 tokens",
        "exceeds the maximum allowed input length",
        "Your request exceeded model token limit",
        "Range of input length should be [1, 30720]",
        "The input token count (9) exceeds the maximum number of tokens",
        "request exceeds the available context size",
        "tokens to keep is greater than the context length",
    ],
)
def test_overflow_is_recognised_even_inside_a_stream(soba, phrase):
    refusal = Raw([{"error": {"message": phrase}}])  # one that names a window is tried once more
    assert soba.run(refusal, refusal).error.code == "overflow"


@pytest.mark.parametrize(
    ("complaint", "overrides", "gone"),
    [
        ("Unsupported value: 'temperature'", {"temperature": 0.2}, "temperature"),
        ("Use 'max_completion_tokens' instead", {}, "max_tokens"),
        ("Extra inputs are not permitted: stream_options", {}, "stream_options"),
    ],
)
def test_a_refused_option_is_dropped_once_and_for_all(soba, server, complaint, overrides, gone):
    events = soba.events(Fail(400, error(complaint)), call("search"), "Done.", overrides=overrides)
    assert events[-1].result.status == "completed"
    assert [gone in body for body in server.requests] == [True, False, False]
    assert len(of_type(events, "notice")) == 1


def test_limits(soba, server):
    soba.run("Hi.")
    soba.run("Hi.", overrides={"contextWindow": 8192})
    soba.run("Hi.", overrides={"maxOutputTokens": 100, "temperature": 0})
    soba.run("Hi.", overrides={"maxCompletionTokens": 5000})
    assert [body.get("max_tokens") for body in server.requests] == [8192, 2048, 100, None]
    assert [body.get("temperature") for body in server.requests] == [None, None, 0, None]
    assert server.last["max_completion_tokens"] == 5000


def test_a_dead_endpoint_gives_one_clear_message():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        done = cli("--base-url", url, "-m", "any", "task")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith(f"soba: {url} cannot be reached: Connection ref")


def test_a_401_names_where_the_key_came_from(soba, server):
    server.play(Fail(401, error("Incorrect API key provided")))
    done = soba("task", env={"SOBA_API_KEY": "sk-wrong-key"})
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert "Incorrect API key provided" in done.stderr and "SOBA_API_KEY" in done.stderr
    assert server.completions[0].headers["authorization"] == "Bearer sk-wrong-key"


def test_a_remote_endpoint_needs_a_key():
    done = cli("--base-url", "https://llm.example.com/v1", "-m", "any", "task")
    assert done.returncode == 2 and "SOBA_API_KEY" in done.stderr


def test_a_remote_endpoint_goes_through_the_proxy(soba, server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.origin)
    remote = {"baseUrl": "http://llm.example.com/v1", "apiKey": "key", "contextWindow": 9000}
    assert soba.run(Turn("Proxied."), overrides=remote).text == "Proxied."
    assert server.completions[0].path == "http://llm.example.com/v1/chat/completions"


def test_keep_alives_alone_do_not_hold_a_run_for_ever(soba):
    def pings():
        yield delta(content="Half")
        while True:
            time.sleep(0.05)
            yield ": ping\n\n"

    events = soba.events(Raw(pings()), "Whole.", overrides={"idleTimeoutSeconds": 0.5})
    assert events[-1].result.text == "Whole." and notices(events, "retry")
