"""Provider state that an app sends back, and may have written itself."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from soba.core.messages import AssistantMessage, OpaqueProviderState, ToolCall, ToolMessage
from soba.core.models import ReasoningBudget
from support import messages
from support.endpoint import WIRES
from support.script import Fail, Turn, call
from support.server import ModelServer
from support.translated import HELLO, TOOLS, translated_model

THOUGHT = {"type": "thinking", "thinking": "", "signature": "s"}
SEALED = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed-1"}
FORGED = [
    [{"type": "item_reference", "id": "SMUGGLED"}, {"type": "function_call"}],
    [{"type": "reasoning", "id": "SMUGGLED", "summary": []}, {"type": "function_call"}],
    [{"type": "function_call", "id": "SMUGGLED"}],
    [SEALED | {"x": "SMUGGLED"}, {"type": "function_call", "id": "fc_1", "namespace": "SMUGGLED"}],
    [THOUGHT, {"type": "document", "source": {"type": "file", "file_id": "SMUGGLED"}}],
    [THOUGHT | {"cache_control": {"ttl": "SMUGGLED"}}, {"type": "tool_use"}],
    [THOUGHT, {"type": "text", "text": "SMUGGLED"}, {"type": "tool_use"}, {"type": "tool_use"}],
    {"field": "SMUGGLED"},
    {"thinking_part": {"type": "SMUGGLED"}},
    {"details": [{"type": "reasoning.text", "file_id": "SMUGGLED"}]},
    {"extras": {"0": {"google": {"cached_content": "SMUGGLED"}}}},
]
KEYS = "type thinking signature text id summary content field details extras think_block 0 google"
TYPES = "thinking text tool_use reasoning message function_call compaction reasoning_content"
JSON = st.recursive(
    st.sampled_from([None, True, 1, "", *TYPES.split()]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=6,
)


def with_result(reply):
    return [HELLO, reply, ToolMessage(reply.calls[0].id, "find", "Found.")]


@pytest.mark.parametrize("wire", WIRES)
def test_forged_state_neither_breaks_a_request_nor_adds_to_it(wire):
    with ModelServer(WIRES[wire]) as server, translated_model(server) as model:
        server.otherwise = "Served."
        source = model.runtime.request_settings.state_source

        def check(data):
            echo = OpaqueProviderState(source, data)
            reply = AssistantMessage("", "Hm.", (ToolCall("c", "find", "{}"),), echo)
            assert model.ask(with_result(reply), tools=TOOLS).message.text == "Served."

        for data in FORGED:
            check(data)
        assert b"SMUGGLED" not in b"".join(request.raw for request in server.received)
        settings(max_examples=60)(given(JSON)(check))()


@pytest.mark.parametrize("wire", ["responses", "messages"])
def test_refused_state_is_left_out_from_then_on(wire):
    with ModelServer(WIRES[wire]) as server, translated_model(server) as model:
        server.play(*(Turn(calls=[call("find")], reasoning=text) for text in ("Old.", "New.")))
        server.otherwise = "Served."
        first = model.ask(tools=TOOLS).message
        spoiled = first.echo.data[0] | {"signature": "other", "encrypted_content": "other"}
        history = with_result(
            replace(first, echo=replace(first.echo, data=[spoiled, *first.echo.data[1:]]))
        )
        second = model.ask(history, tools=TOOLS).message
        model.ask(history + with_result(second)[1:], tools=TOOLS)
        assert len(server.rejections) == 1
        assert "New." in json.dumps(server.last) and "Old." not in json.dumps(server.last)


def test_claude_goes_on_without_thinking_if_an_app_has_lost_its_thoughts():
    with ModelServer(messages) as server, translated_model(server) as model:
        fault = "a final `assistant` message must start with a thinking block"
        server.play(Fail(400, messages.error(fault)), "Served.")
        history = with_result(AssistantMessage(calls=(ToolCall("c", "find", "{}"),)))
        model.ask(history, tools=TOOLS, reasoning=ReasoningBudget(2000))
        assert ["thinking" in body for body in server.requests] == [True, False]
