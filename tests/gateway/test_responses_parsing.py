"""Whatever JSON is sent as a Responses request or event, the result is usable or a clear 400."""

import base64
import contextlib
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.responses import StreamEncoder, check_request
from soba.gateway.responses.forwarded_body import forwarded_body
from soba.gateway.responses.parsing import parse_request
from soba.gateway.responses.tools import FunctionTable, function_name
from soba.models.request_settings import ProviderDialect, RequestSettings
from support.script import PIXEL


def reference_to(*items):
    held = base64.urlsafe_b64encode(json.dumps(items).encode()).decode()
    return {"type": "item_reference", "id": f"item_soba1_{held}"}


SETTINGS = RequestSettings(
    provider="lab",
    model="scripted",
    wire="openai-responses",
    dialect=ProviderDialect(),
    context_window=1000,
    max_output=100,
)
TOOL = {"type": "function", "name": "f", "description": "F.", "parameters": {}, "strict": True}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [TOOL]}
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"}
BODY = {
    "model": "auto",
    "instructions": "Rule.",
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
    "max_output_tokens": 5,
    "tools": [TOOL, NAMESPACE, {"type": "custom", "name": "c", "format": {}}, {"type": "mcp"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
    "input": [
        {"type": "additional_tools", "tools": [TOOL]},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, IMAGE]},
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "soba1:"},
        reference_to({"role": "assistant", "content": "Hello."}),
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "tool_search_call", "call_id": "b", "arguments": {}},
        {"type": "function_call_output", "call_id": "a", "output": [IMAGE]},
        {"type": "tool_search_output", "call_id": "b", "tools": [NAMESPACE]},
    ],
}
WORDS = st.sampled_from(
    ["type", "id", "role", "tools", "name", "namespace", "message", "reasoning", "shell", "system"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | WORDS,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(WORDS, values, max_size=3),
    max_leaves=5,
)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def translated(body):
    checked = check_request(body).body
    return parse_request(checked, FunctionTable(checked))


@settings(max_examples=400, derandomize=True)
@given(st.data())
def test_a_damaged_request_is_served_or_refused(data):
    body = json.loads(json.dumps(BODY))
    parent, key = data.draw(st.sampled_from(list(places(body))))
    parent[key] = data.draw(JSON | st.lists(JSON, max_size=2).map(lambda v: reference_to(*v)))
    before = copy.deepcopy(body)
    with contextlib.suppress(InvalidRequest):
        request = check_request(body)
        assert check_request(request.body).body == request.body  # as a worker checks it again
        sent = json.dumps(forwarded_body(request.body, SETTINGS)["input"])
        assert '"encrypted_content": "soba1' not in sent
        assert translated(body).messages
    assert body == before


def test_the_undamaged_request_is_served():
    request = translated(BODY)
    assert [tool.name for tool in request.tools] == ["f", "n__f", "c"]
    assert request.strict_tools == {"f", "n__f"}
    assert [call.name for call in request.messages[1].calls] == ["n__f", "tool_search"]
    assert request.messages[1].text == "Hello." and check_request(BODY).image_count == 2


STORED_IMAGE = [{"type": "input_image", "file_id": "file_1"}]
HOSTED_SHELL = {"type": "shell", "environment": {"type": "container_auto"}}


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "whole conversation"),
        ({"conversation": {"id": "conv_1"}}, "whole conversation"),
        ({"background": True}, "set `stream`"),
        ({"prompt": {"id": "pmpt_1"}, "input": None}, "in `instructions`"),
        ({"reasoning": {"mode": "pro"}}, "Use `reasoning.effort`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "Send the item itself"),
        ({"input": [{"id": "msg_1"}]}, "Send the item itself"),
        ({"input": [{"id": "item_soba1_?"}]}, "Send the item itself"),
        ({"input": [reference_to({"type": "item_reference", "id": "a"})]}, "Send the item itself"),
        ({"input": [reference_to({"a": [0] * 250_000})]}, "JSON values"),
        ({"input": [{"role": "user", "content": STORED_IMAGE}]}, "`data:` URL"),
        ({"input": [reference_to({"role": "user", "content": STORED_IMAGE})]}, "`data:` URL"),
        ({"input": [{"type": "function_call_output", "output": STORED_IMAGE}]}, "`data:` URL"),
        ({"input": [{"type": "mcp_approval_response"}]}, "your own tools"),
        ({"tools": [{"type": "web_search"}]}, "`web_search` is not served"),
        ({"tools": [HOSTED_SHELL]}, "`shell` is not served"),
        ({"tools": [TOOL, {"type": "mcp"}], "tool_choice": {"type": "mcp"}}, "`mcp` is not served"),
    ],
)
def test_what_needs_a_provider_to_store_or_run_something_is_refused(fields, advice):
    with pytest.raises(InvalidRequest, match=advice):
        check_request({"input": "Hi"} | fields)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "send the call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "Send `input_text`"),
        ({"input": [{"type": "compaction"}]}, "cannot read a `compaction`"),
        ({"tools": [{"type": "apply_patch"}]}, "as a `function`"),
        ({"tools": [TOOL | {"name": "n__f"}, NAMESPACE]}, "Rename one"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "g"}}, "not in `tools`"),
        ({"tool_choice": "required"}, "permits no tool"),
        ({"top_logprobs": 2}, "no logprobs"),
    ],
)
def test_what_cannot_be_translated_is_refused(fields, advice):
    with pytest.raises(InvalidRequest, match=advice):
        translated({"input": "Hi"} | fields)


def test_plain_reasoning_is_passed_on_without_an_id_that_could_name_a_stored_item():
    text = [{"type": "reasoning_text", "text": "Hmm."}]
    reply = [{"type": "reasoning", "id": "rs_stored", "content": text}]
    reply.append({"role": "assistant", "id": "msg_stored", "content": "Hello."})
    sent = forwarded_body(check_request({"input": reply}).body, SETTINGS)["input"]
    assert sent[0]["content"] == text and "stored" not in json.dumps(sent)


def test_long_names_in_namespaces_stay_distinct_and_short():
    names = {function_name("x" * 60, namespace) for namespace in ("first", "second")}
    assert [len(name) for name in names] == [64, 64]


@settings(derandomize=True)
@given(
    JSON
    | st.fixed_dictionaries({"type": st.text() | st.just("response.created"), "response": JSON})
)
def test_any_document_from_a_machine_leaves_the_stream_well_formed(document):
    encoder = StreamEncoder(check_request({"input": "Hi"}))
    stream = encoder.encode(json.dumps(document).encode()) + encoder.encode_error("A\nB", "c", 502)
    for number, frame in enumerate(stream.strip().split(b"\n\n")):
        _, data = frame.split(b"\n")
        event = json.loads(data.removeprefix(b"data: "))
        assert event["sequence_number"] == number
    assert event["response"]["error"] == {"code": "c", "message": "A\nB"}
