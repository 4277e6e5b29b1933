"""Odd requests and odd endings in Chat Completions and Responses, from the body to the answer."""

import base64
import contextlib
import json

import pytest
from openai.types.responses import Response

from soba.core.budget import IMAGE_TOKENS
from soba.core.messages import OpaqueProviderState
from soba.gateway.api_format import load_format
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.provider_state import encode_state
from support import chat, responses
from support.endpoint import PRICE, WIRES
from support.script import Raw, Turn, call
from support.server import ModelServer
from support.translated import translated_model

HELLO = [{"role": "user", "content": "Hi"}]
FUNCTION = {"type": "function", "name": "find", "parameters": {"type": "object"}}
CHAT_TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


@contextlib.contextmanager
def serving(wire, **definition):
    with ModelServer(WIRES[wire]) as server, translated_model(server, **definition) as model:
        server.otherwise = "Served."
        yield server, model


def chat_message(model, **fields):
    (completion,) = model.documents("chat", **{"messages": HELLO} | fields)
    assert "error" not in completion
    return completion["choices"][0]["message"]


def filtered(text, calls=()):
    return Raw([*chat.stream(Turn(text, list(calls)))[0], chat.delta("content_filter")])


@pytest.mark.parametrize("stream", [False, True])
def test_a_filtered_response_is_incomplete(stream):
    with serving("chat") as (server, model):
        for choice, texts in (("auto", ["So far"]), ("required", [])):
            server.play(filtered("So far", [call("find")]))
            *_, last = model.documents(
                "responses", input="Hi", tools=[FUNCTION], tool_choice=choice, stream=stream
            )
            assert last.get("type") == ("response.incomplete" if stream else None)
            response = Response.model_validate(last["response"] if stream else last)
            assert response.status == "incomplete"
            assert response.incomplete_details.reason == "content_filter"
            assert [item.content[0].text for item in response.output] == texts
            assert all(item.status == "incomplete" for item in response.output)


def test_a_filtered_try_at_a_forced_call_ends_a_passed_through_chat():
    with serving("chat") as (server, model):
        server.play(filtered("So far"))
        *_, last = model.documents(
            "chat", messages=HELLO, tools=[CHAT_TOOL], tool_choice="required", stream=True
        )
    assert last["choices"][0]["finish_reason"] == "content_filter" and len(server.requests) == 1


def test_a_reply_that_has_begun_is_not_asked_for_again():
    error = {"type": "error", "code": 400, "message": "The encrypted content is not valid."}
    with serving("responses", pricing=PRICE) as (server, model):
        server.play(Raw([*responses.stream(Turn("So far"))[0], error]))
        *_, last = model.documents("responses", input="Hi", stream=True)
        assert "encrypted content" in last["error"]["message"] and len(server.requests) == 1

    usage = {"prompt_tokens": 100, "completion_tokens": 900}
    failure = {"error": {"code": 400, "message": "tool_choice was not met"}}
    with serving("chat", pricing=PRICE) as (server, model):
        server.play(Raw([{"choices": [], "usage": usage}, {"choices": [failure]}]))
        server.play(Raw([{"choices": [failure], "usage": usage}]))
        for _ in range(2):
            model.documents("chat", messages=HELLO, tools=[CHAT_TOOL], tool_choice="auto")
            assert model.used.dollars(model.runtime) == pytest.approx(1000e-6)


@pytest.mark.parametrize("wire", WIRES)
def test_values_in_quotes_mean_the_same_everywhere(wire):
    with serving(wire) as (server, model):
        message = chat_message(model, stream="false", tools="null", stream_options="null")
        assert message["content"] == "Served."
        *_, last = model.documents("chat", messages=HELLO, stream="true", stream_options="null")
        assert last["choices"][0]["finish_reason"] == "stop"
        server.play([call("find"), call("find")])
        message = chat_message(model, tools=[CHAT_TOOL], parallel_tool_calls="false")
        assert len(message["tool_calls"]) == 1


@pytest.mark.parametrize("wire", ["responses", "messages", "ollama"])
def test_a_translated_chat_ignores_empty_fields(wire):
    with serving(wire) as (server, model):
        chat_message(model)
        for stop in ("", [""], []):
            chat_message(model, stop=stop, logit_bias=[], response_format={}, seed="")
            assert server.last == server.requests[0]


def test_a_provider_judges_tools_with_one_name():
    with serving("ollama") as (server, model):
        assert chat_message(model, tools=[CHAT_TOOL] * 2)["content"] == "Served."
    assert server.tool_names() == ["find", "find"]


@pytest.mark.parametrize("wire", ["responses", "messages"])
def test_an_overestimated_input_does_not_lower_a_vendors_limit(wire):
    with serving(wire, contextWindow=20_000) as (server, model):
        long = {"messages": [{"role": "user", "content": "word " * 9000}], "max_tokens": 8000}
        long["metadata"] = {"estimated": "but not sent" * 50}
        chat_message(model, **long)
        server.window = 20_200
        chat_message(model, **long)
    first, refused, lowered = map(server.wire.output_limit, server.requests)
    assert first == refused == 8000 and 4500 < lowered < 5200


def test_the_responses_wire_is_asked_for_json_in_its_input():
    messages = [{"role": "system", "content": "Answer in JSON."}, *HELLO]
    with serving("responses") as (server, model):
        chat_message(model, messages=messages, response_format={"type": "json_object"})
    assert "JSON" in json.dumps(server.last["input"])


@pytest.mark.parametrize(
    "tools",
    [
        [{"type": "custom", "name": f"t{n}"} for n in range(100)],
        [
            {
                "type": "namespace",
                "name": "n" * 50,
                "description": "About them. " * 500,
                "tools": [{"type": "function", "name": f"t{n}"} for n in range(100)],
            }
        ],
    ],
)
def test_the_estimate_covers_what_translation_adds_to_tools(tools):
    with serving("chat") as (server, model):
        model.documents("responses", input="Hi", tools=tools)
    assert len(server.completions[0].raw) / 3 <= model.used.input_tokens


def test_a_pdf_is_reserved_for_by_its_pages():
    pdf = base64.b64encode(b"%PDF-1.4" + b"<</Type /Page>>" * 40).decode()
    file = {"file_data": f"data:application/pdf;base64,{pdf}"}
    for name, field, part in (
        ("chat", "messages", {"type": "file", "file": file}),
        ("responses", "input", {"type": "input_file", **file}),
    ):
        request = load_format(name).check_request({field: [{"role": "user", "content": [part]}]})
        assert request.input_tokens // IMAGE_TOKENS == 40


def test_the_values_in_all_returned_states_are_limited_together():
    state = encode_state(OpaqueProviderState("other", [[]] * 100_000))
    reply = {"role": "assistant", "content": "A.", "reasoning_details": [{"data": state}]}
    items = [{"type": "reasoning", "encrypted_content": state}, *HELLO]
    thought = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": state}]}
    with serving("ollama") as (_, model):
        for name, body in (
            ("chat", {"messages": [reply] * 3}),
            ("responses", {"input": items * 3}),
            ("messages", {"messages": [*HELLO, thought] * 3 + HELLO, "max_tokens": 100}),
        ):
            (answer,) = model.documents(name, **body)
            assert "JSON values" in answer["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "namespace", "name": "n" * 300, "tools": [FUNCTION]}]},
        {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION] * 3000}},
    ],
)
def test_what_is_worked_on_for_each_tool_is_limited(fields):
    with pytest.raises(InvalidRequest, match="at most"):
        load_format("responses").check_request({"input": "Hi"} | fields)
