"""What a Messages request is checked for, and what it becomes for a model on another wire."""

import asyncio
import base64
import contextlib
import copy

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from soba.core.budget import IMAGE_TOKENS
from soba.core.events import TextDelta
from soba.core.messages import AssistantMessage, ToolCall, UserMessage
from soba.core.models import DefaultReasoning, ReasoningBudget, ReasoningEffort, ReasoningToggle
from soba.core.protocols import ModelReply
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.messages import StreamEncoder, check_request, error_body
from soba.gateway.messages.checking import count_tokens
from soba.gateway.messages.parsing import parse_request
from soba.gateway.messages.stop_sequences import StopSequenceFilter
from soba.gateway.pdf_pages import count_pages
from soba.gateway.request import ToolChoice
from support import pdf
from support.script import PIXEL

MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def text(words):
    return {"type": "text", "text": words}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def document(pages):
    data = base64.b64encode(pdf.pdf(*[pdf.text("A")] * pages)).decode()
    return {"type": "document", "source": {"type": "base64", "data": data}}


def body(*blocks, **fields):
    messages = [{"role": "user", "content": list(blocks) or "Hi"}]
    return copy.deepcopy({"max_tokens": 100, "messages": messages, **fields})


def parsed(request):
    return parse_request(check_request(request).body)


NOTE = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy milk."}}
FOUND = {"type": "search_result", "source": "wiki", "title": "Milk", "content": [text("White.")]}
RESULT = [text("No such file."), IMAGE | MARKER, {"type": "tool_reference", "tool_name": "found"}]
EVERYTHING = body(
    system=[text("x-anthropic-billing-header: cch=1a;"), text("One.") | MARKER],
    messages=[
        {"role": "system", "content": "Two."},
        {"role": "user", "content": [NOTE, FOUND, IMAGE]},
        {"role": "system", "content": "For one turn.", "clear_at": "next_user_message"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hmm.", "signature": "Claude's"},
                {"type": "redacted_thinking", "data": "Claude's"},
                {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": RESULT, "is_error": True},
                text("Go on."),
            ],
        },
        {
            "role": "system",
            "content": [text("Hurry."), change("addition", "added"), change("removal", "read")],
            "output_config": {"effort": "low"},
        },
    ],
    tools=[
        tool("read"),
        *(tool(name, defer_loading=True, strict=True) for name in ("found", "added", "hidden")),
        SEARCH,
    ],
    tool_choice={"type": "tool", "name": "found", "disable_parallel_tool_use": True},
    thinking={"type": "enabled", "budget_tokens": 2000},
    output_config={"effort": "high", "format": {"type": "json_schema", "schema": {"a": 1}}},
    context_management={"edits": [{"type": "clear_thinking_20251015"}]},
    metadata={"user_id": "ann"},
    anthropic_beta=["effort-2025-11-24"],
    temperature=0,
    top_p=0.5,
    top_k=3,
    stop_sequences=["END"],
)


def test_a_request_with_everything():
    inbound = check_request(copy.deepcopy(EVERYTHING))
    assert (inbound.user, inbound.image_count, inbound.forces_tool_call) == ("ann", 2, True)
    assert "1h" not in str(inbound.body)
    on_the_worker = check_request(copy.deepcopy(inbound.body))
    assert (on_the_worker.body, on_the_worker.input_tokens) == (inbound.body, inbound.input_tokens)

    request = parse_request(inbound.body)
    assert request.system == "One.\n\nTwo."
    first, reply, result, last = request.messages
    assert first.text == (
        "<document>\n<title>Note</title>\nBuy milk.\n</document>\n\n"
        "<search_result>\n<title>Milk</title>\n<source>wiki</source>\nWhite.\n</search_result>"
    )
    assert reply == AssistantMessage("", "Hmm.", (ToolCall("a", "read", '{"path":"x"}'),))
    assert result.text == "[The call failed.]\nNo such file.\n\nThe tool found can now be called."
    assert [image.base64 for image in (*first.images, *result.images)] == [PIXEL, PIXEL]
    assert last == UserMessage("Go on.\n\n<system>\nHurry.\n</system>")
    assert [one.name for one in request.tools] == ["found", "added"]
    assert request.strict_tools == {"found", "added"}
    assert request.tool_choice == ToolChoice(("found",), required=True, parallel=False)
    assert (request.reasoning, request.output.schema) == (ReasoningEffort("low"), {"a": 1})
    assert (request.temperature, request.max_output) == (0, 100)
    assert request.sampling == {"top_p": 0.5, "top_k": 3, "stop": ["END"]}


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({}, DefaultReasoning()),
        ({"thinking": {"type": "adaptive"}}, ReasoningToggle(True)),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, ReasoningBudget(1024)),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            ReasoningEffort("none"),
        ),
    ],
)
def test_reasoning(fields, reasoning):
    assert parsed(body(**fields)).reasoning == reasoning


def test_tools_are_not_deferred_to_a_search_that_is_left_out():
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert check_request(body(tools=[search, tool("a", defer_loading=True)])).body["tools"] == [
        tool("a")
    ]


STORED_IMAGE = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
ADDED_SEARCH = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH}}


@pytest.mark.parametrize(
    ("request_body", "words"),
    [
        (body(container="container_1"), "container"),
        (body(mcp_servers=[{}]), "mcp_servers"),
        (body(speed="fast"), "speed"),
        (body(inference_geo="us"), "inference_geo"),
        (body(context_management={"edits": [{"type": "compact_20260112"}]}), "compact_20260112"),
        (body(tools=[SEARCH]), "web_search_20250305"),
        (
            body(tools=[tool("a"), SEARCH], tool_choice={"type": "tool", "name": "web_search"}),
            "web_search_20250305",
        ),
        (body(ADDED_SEARCH), "tool_addition"),
        (body(STORED_IMAGE), "source"),
        (body({"type": "tool_result", "content": [STORED_IMAGE]}), "source"),
        (body({"type": "document", "source": {"type": "url", "url": "https://a.test"}}), "source"),
        (body({"type": "container_upload", "file_id": "file_1"}), "container_upload"),
        (body(max_tokens=None), "max_tokens"),
    ],
)
def test_what_no_model_is_sent(request_body, words):
    with pytest.raises(InvalidRequest, match=words):
        check_request(request_body)


@pytest.mark.parametrize(
    ("request_body", "words"),
    [
        (body(document(1)), "PDF"),
        (body(messages=[*body()["messages"], {"role": "assistant", "content": "1,"}]), "prefill"),
        (body(NOTE | {"citations": {"enabled": True}}), "citations"),
        (body({"type": "image", "source": {"type": "url", "url": "https://a.test"}}), "base64"),
        (body(tools=[{"type": "bash_20250124", "name": "bash"}]), "bash_20250124"),
        (body(tools=[tool("a")], tool_choice={"type": "tool", "name": "b"}), "tool_choice"),
    ],
)
def test_what_only_the_anthropic_wire_is_sent(request_body, words):
    checked = check_request(request_body).body
    with pytest.raises(InvalidRequest, match=words):
        parse_request(checked)


def test_a_pdf_counts_by_its_pages():
    assert check_request(body(document(30))).input_tokens // IMAGE_TOKENS == 30
    assert count_tokens(body(document(30))) // 3000 == 30
    packed = b"%PDF-1.5\n" + pdf.stream(b"<</Type/Page>><</Type /Pages>>" * 3, b"/Type/ObjStm")
    assert count_pages([base64.b64encode(packed).decode()] * 2) == 6
    assert count_pages(["AAAA"]) == count_pages(["\N{SNOWMAN}"]) == 100


def test_the_reading_of_a_requests_pdfs_has_one_limit():
    def pages(content, copies):
        return count_pages([base64.b64encode(content).decode()] * copies)

    large = pdf.stream(b"<</Type/Page>>".ljust(3 << 20), b"/Type/ObjStm")
    assert (pages(large, 2), pages(large, 4)) == (2, 202)
    many = b"/Type/Page " + pdf.stream(b"", b"/Type/ObjStm") * 900
    assert (pages(many, 2), pages(many, 3)) == (2, 102)
    assert pages(b"/Type/Page " + b"/ObjStm " * 1000, 1) == 100
    assert pages(b"/Type/Page " * 600, 2) == 1000


def test_a_cache_marker_keeps_no_lifetime():
    marked = check_request(body(text("Hi") | {"cache_control": {"ttl": "1h"}}))
    assert marked.body["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}


def test_a_model_is_told_of_a_pdf_in_a_result():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [document(1)]}
    assert "cannot be sent a PDF" in parsed(body(result)).messages[0].text


def test_an_overflow_keeps_anthropics_own_words():
    own = "prompt is too long: 210000 tokens > 200000 maximum"
    error = error_body(f"HTTP 400: {own}", "context_length_exceeded", 400)["error"]
    assert error["message"] == own


@pytest.mark.parametrize("sent", [b"[]", b"{}", b'{"type":"a\\ndata: 1"}', b'{"type":"a\\n"}'])
def test_a_malformed_document_from_a_machine_is_one_error_event(sent):
    event = StreamEncoder(check_request(body())).encode(sent)
    assert event.startswith(b"event: error\n") and event.count(b"\n") == 3


PIECES = st.lists(st.text("abc", min_size=1, max_size=4), max_size=6)


@given(PIECES, PIECES)
def test_a_stop_sequence_is_found_however_the_text_is_split(pieces, sequences):
    whole, stops = "".join(pieces), StopSequenceFilter(sequences)

    async def parts():
        for piece in pieces:
            yield TextDelta(text=piece)
        yield ModelReply(AssistantMessage(whole))

    async def read():
        return [part async for part in stops.apply(parts())]

    *deltas, reply = asyncio.run(read())
    prefixes = (whole[:end] for end in range(len(whole) + 1))
    written = next((one for one in prefixes if one.endswith(tuple(sequences))), whole)
    assert "".join(delta.text for delta in deltas) == reply.message.text
    assert reply.message.text + (stops.found or "") == written


def _places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from _places(value[key], (*path, key))


WORDS = st.sampled_from(["type", "text", "content", "source", "image", "tool_result", "soba1:", ""])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=25)
@given(JSON)
@example("null")  # lenient conversion reads it as None
def test_any_value_in_any_place_is_parsed_or_refused(value):
    for *parents, key in _places(EVERYTHING):
        holder = request = copy.deepcopy(EVERYTHING)
        for parent in parents:
            holder = holder[parent]
        holder[key] = copy.deepcopy(value)
        with contextlib.suppress(InvalidRequest):
            assert count_tokens(request) > 0
        with contextlib.suppress(InvalidRequest):
            assert parsed(request).messages
