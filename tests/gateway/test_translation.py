"""A gateway request's fields on each wire, whichever format it came in."""

import base64
import json

import pytest
from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.images import parse_image
from soba.core.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from soba.core.models import ReasoningBudget, ReasoningEffort, ReasoningToggle
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.request import JsonOutput, ToolChoice
from soba.gateway.translation import RefusedReply, UntranslatableRequest
from support import chat, messages, ollama_chat, responses, strict
from support.endpoint import PRICE, WIRES
from support.script import PIXEL, Fail, Raw, Turn, call
from support.server import ModelServer
from support.translated import HELLO, TOOLS, translated_model

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FIND = ToolChoice(("find",), required=True)
LEVELS = {"control": "effort", "supportedEfforts": ["low", "high"], "supportsToggle": True}
IMAGE = parse_image(base64.b64decode(PIXEL))


@pytest.fixture(params=WIRES)
def server(request):
    with ModelServer(WIRES[request.param]) as running:
        running.otherwise = "Served."
        yield running


def only(*wires):
    return pytest.mark.parametrize("server", wires, indirect=True)


def refusal(server, text):
    return Fail(400, server.wire.error(text))


def test_a_forced_call_uses_the_wires_own_fields(server):
    server.play(call("find"))
    with translated_model(server) as model:
        choice = replace(FIND, parallel=False)
        reply = model.ask(tools=TOOLS, tool_choice=choice, strict_tools=frozenset({"find"}))
    assert [one.name for one in reply.message.calls] == ["find"]
    server.wire.check_types(sent := server.last)
    assert (sent.get("tool_choice"), sent.get("parallel_tool_calls"), server.tool_names()) == {
        chat: ("required", False, ["find"]),
        responses: ({"type": "function", "name": "find"}, False, ["add", "find"]),
        messages: (
            {"type": "tool", "name": "find", "disable_parallel_tool_use": True},
            None,
            ["add", "find"],
        ),
        ollama_chat: (None, None, ["find"]),
    }[server.wire]
    assert json.dumps(sent).count('"strict": true') == (0 if server.wire is ollama_chat else 1)


def test_failed_tries_are_hidden_and_billed(server):
    as_text = Turn('{"name": "find", "arguments": {}}', reasoning="Hm.", input_tokens=100)
    wrong = Turn("Adding.", [call("add")], input_tokens=200)
    server.play(as_text, wrong, Turn("Finding.", [call("add"), call("find")], input_tokens=300))
    with translated_model(server, pricing=PRICE) as model:
        *deltas, reply = model.parts(tools=TOOLS, tool_choice=FIND, stream=True)
        assert [delta.text for delta in deltas] == ["Finding."]
        assert [one.name for one in reply.message.calls] == ["find"]
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (600, 30)
        assert model.used.dollars(model.runtime) == pytest.approx(630e-6)
        first, *later = map(server.wire.history, server.requests)
        assert [one[:-1] for one in later] == [first, first] and later[0] != later[1]
        assert server.tool_names() == ["find"]

        server.otherwise = as_text
        with pytest.raises(ModelError, match="no permitted tool in 3 tries") as failure:
            model.ask(tools=TOOLS, tool_choice=ToolChoice(required=True))
        assert failure.value.code == "no_tool_call" and len(server.requests) == 6
        assert model.used.dollars(model.runtime) == pytest.approx(330e-6)


@only("chat", "responses", "messages")
def test_a_provider_that_refuses_to_force_is_offered_only_the_permitted_tools(server):
    server.play(refusal(server, "tool_choice is not supported"), "No.", call("find"))
    with translated_model(server) as model:
        assert model.ask(tools=TOOLS, tool_choice=FIND).message.calls[0].name == "find"
    for body in server.requests[1:]:
        assert "tool_choice" not in body and server.wire.tool_names(body) == ["find"]


@only("messages")
def test_claude_is_not_forced_while_it_thinks_and_keeps_its_tools_for_none(server):
    server.play("No.", Turn(calls=[call("find")], reasoning="Hm."))
    with translated_model(server, reasoning=LEVELS) as model:
        fields = {"tools": TOOLS, "reasoning": ReasoningEffort("low")}
        reply = model.ask(tool_choice=FIND, **fields).message
        assert "tool_choice" not in server.last and server.last["thinking"]["type"] == "adaptive"
        history = [HELLO, reply, ToolMessage(reply.calls[0].id, "find", "Found.")]
        assert model.ask(history, tool_choice=ToolChoice(()), **fields).message.text == "Served."
    assert server.last["tool_choice"] == {"type": "none"} and len(server.tool_names()) == 2
    assert not server.rejections


def test_only_the_first_of_parallel_calls_is_returned_and_its_reasoning_goes_back(server):
    server.play(Turn("Both.", [call("find", n=1), call("add", n=2)], reasoning="Think twice."))
    with translated_model(server) as model:
        fields = {"tools": TOOLS, "tool_choice": ToolChoice(parallel=False)}
        reply = model.ask(**fields).message
        (first,) = reply.calls
        assert (first.name, json.loads(first.arguments)) == ("find", {"n": 1})
        model.ask([HELLO, reply, ToolMessage(first.id, "", "Found.")], **fields)
    server.wire.check_types(server.last)
    assert "Think twice." in json.dumps(server.last) and not server.rejections


def test_json_output_and_sampling(server):
    with translated_model(server) as model:
        model.ask(output=JsonOutput(SCHEMA, "n", True), sampling={"top_p": 0.5, "logprobs": False})
        named = {"name": "n", "schema": SCHEMA, "strict": True}
        field, value = {
            chat: ("response_format", {"type": "json_schema", "json_schema": named}),
            responses: ("text", {"format": {"type": "json_schema", **named}}),
            messages: ("output_config", {"format": {"type": "json_schema", "schema": SCHEMA}}),
            ollama_chat: ("format", SCHEMA),
        }[server.wire]
        assert server.last[field] == value
        assert server.last.get("options", server.last)["top_p"] == 0.5

        lacking = {responses: ["stop", "top_k", "seed"], messages: ["seed"]}.get(server.wire, [])
        for name, value in {"stop": ["END"], "top_k": 5, "seed": 7, "logprobs": True}.items():
            if name in (*lacking, "logprobs"):
                with pytest.raises(UntranslatableRequest, match=f"`{name}`"):
                    model.ask(sampling={name: value})
                continue
            model.ask(sampling={name: value})
            sent = server.last.get("options", server.last)
            assert sent.get(name, sent.get("stop_sequences")) == value


@only("ollama")
def test_a_json_format_does_not_keep_a_local_model_from_calling_a_tool(server):
    server.play(call("find"), "In words.", '{"a": "b"}')
    with translated_model(server) as model:
        fields = {"tools": TOOLS, "output": JsonOutput(SCHEMA), "stream": True}
        assert model.ask(**fields).message.calls[0].name == "find"
        *deltas, reply = model.parts(**fields)
    assert "".join(delta.text for delta in deltas) == reply.message.text == '{"a": "b"}'
    assert [body.get("format") for body in server.requests] == [None, None, SCHEMA]
    assert reply.usage.output_tokens == 20


@pytest.mark.parametrize(
    ("server", "control", "wanted", "sent"),
    [
        ("ollama", {"control": "none"}, ReasoningEffort("high"), None),
        ("ollama", {"control": "none"}, ReasoningToggle(True), None),
        ("ollama", {"control": "toggle"}, ReasoningEffort("low"), "low"),
        ("ollama", {"control": "toggle"}, ReasoningEffort("max"), None),
        ("ollama", {"control": "toggle"}, ReasoningEffort("none"), False),
        ("ollama", {"control": "toggle"}, ReasoningBudget(2000), True),
        ("chat", None, ReasoningEffort("high"), "high"),
        ("responses", None, ReasoningToggle(False), {"effort": "none", "summary": "auto"}),
        ("responses", LEVELS, ReasoningEffort("medium"), None),
        ("responses", LEVELS, ReasoningBudget(2000), None),
        ("messages", LEVELS, ReasoningBudget(2000), {"type": "adaptive", "display": "summarized"}),
        ("messages", {"control": "budget"}, ReasoningEffort("high"), None),
        ("messages", None, ReasoningBudget(31_999), {"type": "enabled", "budget_tokens": 6976}),
    ],
    indirect=["server"],
)
def test_reasoning_meets_the_models_control(server, control, wanted, sent):
    with translated_model(server, maxOutput=8000, reasoning=control) as model:
        model.ask(reasoning=wanted, max_output=32_000)
    (body,) = server.requests
    field = {chat: "reasoning_effort", responses: "reasoning", messages: "thinking"}
    assert body.get(field.get(server.wire, "think")) == sent
    assert server.wire.output_limit(body) == 8000


def test_what_an_app_sends_by_default_is_corrected_when_refused(server):
    server.play(
        refusal(server, '"scripted" does not support thinking'),
        refusal(server, "max_tokens is too large: 64000. This model supports at most 16384."),
        refusal(server, "Unsupported parameter: 'temperature'"),
    )
    with translated_model(server) as model:
        reply = model.ask(reasoning=ReasoningEffort("high"), max_output=64_000, temperature=1)
        assert reply.message.text == "Served." and server.wire.output_limit(server.last) == 16_384
        assert not any(word in json.dumps(server.last) for word in ("high", "temperature"))
        server.play(refusal(server, "Unsupported parameter: 'temperature'"))
        with pytest.raises(ModelError, match="temperature"):
            model.ask(temperature=0.2)


@only("chat")
def test_a_huge_limit_fits_a_small_window_whether_that_is_known_or_not(server):
    server.window = 8192
    for window, requests in ((8192, 1), (200_000, 3)):
        with translated_model(server, contextWindow=window) as model:
            assert model.ask(max_output=32_000).message.text == "Served."
        assert (server.last["max_tokens"], len(server.requests)) == (8092, requests)


@only("chat")
def test_an_endpoints_quirk_is_remembered_only_if_correcting_it_helps(server):
    fault = refusal(server, "Unknown parameter: stream_options")
    with translated_model(server) as model:
        server.play(fault, fault)
        with pytest.raises(ModelError, match="stream_options"):
            model.ask()
        server.play(fault)
        model.ask()
        model.ask()
        assert ["stream_options" in one for one in server.requests] == [1, 0, 1, 0, 0]
        server.play(refusal(server, "Use 'max_completion_tokens' instead."))
        model.ask(max_output=50)
        assert server.last["max_completion_tokens"] == 50


@only("responses")
def test_openai_is_asked_by_chat_completions_when_responses_cannot_serve(server, monkeypatch):
    server.routes["/v1/models"] = {"data": [{"id": "gpt-6-astra"}]}
    server.routes["/v1/chat/completions"] = chat.whole(Turn("By chat.", input_tokens=1))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
    with translated_model(server, "openai") as model:
        assert model.ask(sampling={"stop": ["END"]}).message.text == "By chat."
        assert model.ask(max_output=1).message.text == "Served."
        server.play(Fail(404, "404 page not found"))
        assert [model.ask().message.text for _ in range(2)] == ["By chat."] * 2
    assert len(server.requests) == 2


def test_a_model_that_cannot_see_refuses_an_image(server):
    picture = [UserMessage("What is it?", images=(IMAGE,))]
    with translated_model(server, vision=False) as model:
        with pytest.raises(UntranslatableRequest, match="images"):
            model.ask(picture)
        assert model.used.dollars(model.runtime) == 0
    assert not server.requests
    server.play(Fail(500, server.wire.error("image input is not supported")))
    with translated_model(server) as model, pytest.raises(UntranslatableRequest, match="images"):
        model.ask(picture)


@only("ollama")
def test_a_model_that_cannot_call_tools_refuses_them_unless_none_is_permitted(server, monkeypatch):
    server.routes = ollama_chat.routes(small=["completion"])
    monkeypatch.setenv("OLLAMA_HOST", server.origin)
    with translated_model(server, "ollama") as model:
        with pytest.raises(UntranslatableRequest, match="tools"):
            model.ask(tools=TOOLS)
        assert model.ask(tools=TOOLS, tool_choice=ToolChoice(())).message.text == "Served."


def test_an_untidy_history_loses_nothing(server):
    def calling(*ids):
        return AssistantMessage(calls=tuple(ToolCall(one, "find", "") for one in ids))

    history = [
        AssistantMessage("word-1"),
        ToolMessage("trimmed", "", "word-2"),
        AssistantMessage(""),
        UserMessage(""),
        AssistantMessage("word-3"),
        calling("a b/é"),
        calling("", "unanswered"),
        UserMessage("word-4"),
        ToolMessage("", "", "second"),
        ToolMessage("a b/é", "", "first"),
        calling("a b/é"),
        ToolMessage("a b/é", "", "again"),
        AssistantMessage(" "),
    ]
    with translated_model(server) as model:
        model.ask(history, tools=TOOLS)
    server.wire.check_types(server.last)
    assert server.tool_results() == ["first", "second", "[This call has no result.]", "again"]
    assert all(f"word-{n}" in json.dumps(server.last) for n in range(1, 5))


@only("chat", "responses", "messages")
def test_tools_that_a_provider_would_refuse(server):
    names = ["files.read", "files/read", "9", "mcp__" + "x" * 100]
    tools = [replace(TOOLS[0], name=name) for name in names]
    server.rules += [strict.alternating_roles]
    server.play(
        refusal(server, "tools.0.strict: Extra inputs are not permitted"),
        lambda body: [call(name) for name in server.wire.tool_names(body)],
    )
    with translated_model(server) as model:
        reply = model.ask([HELLO, HELLO], tools=tools, strict_tools=frozenset(names))
        assert [one.name for one in reply.message.calls] == names
        for name in server.tool_names():
            assert name.isidentifier() and len(name) <= 64
        with pytest.raises(InvalidRequest, match="not in `tools`"):
            model.ask(tools=tools, tool_choice=FIND)


@only("chat")
def test_a_filtered_reply_keeps_its_text_and_makes_no_call(server):
    content, _ = chat.stream(Turn("So far", [call("find")]))
    server.play(Raw([*content, chat.delta("content_filter")]))
    with translated_model(server) as model, pytest.raises(RefusedReply) as refused:
        model.ask(tools=TOOLS)
    assert refused.value.reply.message == AssistantMessage("So far")
