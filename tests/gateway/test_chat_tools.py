"""Tools and structured output in Chat Completions, with OpenAI's own client, on every wire."""

import contextlib
import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from soba.gateway.chat import check_request
from soba.gateway.chat.parsing import parse_request
from soba.gateway.inbound_request import InvalidRequest
from support import chat
from support.endpoint import PRICE, WIRES
from support.hub import Hub
from support.script import PIXEL, Fail, Raw, Turn, call
from support.server import ModelServer

HELLO = [{"role": "user", "content": "Hi"}]


class City(pydantic.BaseModel):
    name: str


TOOLS = [openai.pydantic_function_tool(City, name=name) for name in ("add", "find")]
FIND = {"type": "function", "function": {"name": "find"}}


def completions(endpoint):
    headers = {"Soba-Accept": "local, hosted"}
    return openai.OpenAI(
        base_url=f"{endpoint.hub.url}/v1",
        api_key=endpoint.app.key,
        default_headers=headers,
        http_client=endpoint.app.http,
    ).chat.completions


def streamed(client, **fields):
    with client.stream(stream_options={"include_usage": True}, **fields) as stream:
        return stream.get_final_completion()


def called(completion):
    calls = completion.choices[0].message.tool_calls or ()
    return [(one.function.name, json.loads(one.function.arguments)["name"]) for one in calls]


def check_two_turns(client, server, model):
    server.play(Turn("Looking.", [call("find", name="Oslo")], "It needs a search."), "In Norway.")
    message = streamed(client, model=model, messages=HELLO, tools=TOOLS).choices[0].message
    (made,) = message.tool_calls
    assert made.function.parsed_arguments == City(name="Oslo")
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    result = {"role": "tool", "tool_call_id": made.id, "content": [picture]}
    answer = streamed(client, model=model, messages=[*HELLO, message, result], tools=TOOLS)
    assert answer.choices[0].message.content == "In Norway."
    assert PIXEL in json.dumps(server.last) and "It needs a search." in json.dumps(server.last)
    if server.wire is chat:
        assert server.last["messages"][-1]["role"] == "user"

    server.play('{"name": "Oslo"}')
    parsed = client.parse(model=model, messages=HELLO, response_format=City)
    assert parsed.id and parsed.object == "chat.completion"
    assert parsed.choices[0].message.parsed == City(name="Oslo")


def check_choices(ask, server):
    three = [call("add", name="a"), call("find", name="b"), call("find", name="c")]
    server.play(Turn("Wrong.", input_tokens=100), Turn("Right.", three, input_tokens=200))
    answer = ask(tool_choice=FIND)
    assert called(answer) == [("find", "b"), ("find", "c")] and server.tool_names() == ["find"]
    assert (answer.choices[0].message.content, answer.usage.total_tokens) == ("Right.", 320)

    server.play(three, three, Turn("Words.", three))
    assert called(ask(tool_choice="required", parallel_tool_calls=False)) == [("add", "a")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FIND]}}
    assert called(ask(tool_choice=allowed, parallel_tool_calls=False)) == [("find", "b")]
    answer = ask(tool_choice="none")
    assert (called(answer), answer.choices[0].finish_reason) == ([], "stop")

    server.play(*["Never shown."] * 3)
    with pytest.raises(openai.UnprocessableEntityError) as failure:
        ask(tool_choice="required")
    assert failure.value.code == "no_tool_call" and "Never shown" not in failure.value.response.text


@pytest.mark.slow
def test_the_openai_client_on_every_wire(endpoint):
    client = completions(endpoint)
    for wire, server in endpoint.servers.items():
        for model in (f"own-{wire}", f"hosted-{wire}"):
            fields = {"model": model, "messages": HELLO, "tools": TOOLS}
            check_two_turns(client, server, model)
            check_choices(lambda f=fields, **more: client.create(**f, **more), server)
            check_choices(lambda f=fields, **more: streamed(client, **f, **more), server)
        assert not server.script and not server.rejections


@pytest.mark.slow
@pytest.mark.parametrize("wire", ["chat", "ollama"])
def test_all_tries_are_billed_within_the_budget(tmp_path, wire):
    with ModelServer(WIRES[wire]) as server, Hub(tmp_path / "hub") as hub:
        hub.configure(registry={"customProviders": [server.provider(pricing=PRICE)]})
        app = hub.start().app("Shop", "--monthly-budget", 0.03)
        server.otherwise = lambda body: Turn("No.", output_tokens=server.wire.output_limit(body))
        body = {"messages": HELLO, "tools": TOOLS, "tool_choice": FIND, "max_tokens": 20_000}
        answer = app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": "hosted"})
        assert answer.status_code == 422 and len(server.requests) == 3
        assert 0.029 < hub.manage("app", "list")[0]["spent"] <= 0.03


@pytest.mark.slow
def test_chat_servers_that_bend_the_format(endpoint):
    client, server = completions(endpoint), endpoint.servers["chat"]
    fields = {"model": "own-chat", "messages": HELLO}
    faults = ("Unknown parameter: stream_options", "This model does not support this tool_choice")
    server.play(*(Fail(400, chat.error(fault)) for fault in faults), call("find", name="a"))
    assert called(streamed(client, tools=TOOLS, tool_choice=FIND, **fields)) == [("find", "a")]
    assert not server.last.keys() & {"stream_options", "tool_choice"}

    # Every chunk has the role, and every call has the same index.
    functions = ({"name": "find", "arguments": json.dumps({"name": name})} for name in "ab")
    calls = [FIND | {"index": 0, "id": f"c{n}", "function": f} for n, f in enumerate(functions)]
    chunks = [
        *(chat.delta(role="assistant", tool_calls=[one]) for one in calls),
        chat.delta("stop"),
    ]
    server.play(Raw(chunks))
    answer = streamed(client, tools=TOOLS, parallel_tool_calls=False, **fields)
    assert (called(answer), answer.choices[0].message.role) == ([("find", "a")], "assistant")

    endpoint.servers["messages"].play(Turn("Signed.", reasoning="Hm."))
    signed = client.create(model="own-messages", messages=HELLO).choices[0].message
    server.play("Served.")
    body = fields | {"messages": [*HELLO, signed.to_dict(), *HELLO]}
    answer = endpoint.post("/v1/chat/completions", body | {"tools": [*TOOLS, {"type": "search"}]})
    assert answer.headers["Soba-Ignored-Tools"] == "search"
    assert server.tool_names() == ["add", "find"]
    assert signed.reasoning_details and "reasoning_details" not in server.last["messages"][1]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tool_choice": "required"}, "permits no tool"),
        ({"tools": TOOLS[:1], "tool_choice": FIND}, "'find', which is not in `tools`"),
        ({"tools": TOOLS, "tool_choice": {"type": "search"}}, "must be `auto`"),
        ({"tools": [{"type": "search"}]}, "the provider runs"),
        ({"messages": [{"content": [{"type": "file", "file": {"file_id": "f"}}]}]}, "file_data"),
    ],
)
def test_a_request_that_no_model_could_serve(fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        check_request({"messages": HELLO} | fields)


WORDS = (
    "type function name allowed_tools mode tools image_url url text data json_schema schema auto"
)
JSON = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "soba1:", "data:,", *WORDS.split()]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=3)
    ),
    max_leaves=6,
)


def some_of(names):
    return st.dictionaries(st.sampled_from(names.split()), JSON, max_size=2)


@settings(max_examples=300)
@given(
    some_of("tools tool_choice response_format stop seed logit_bias parallel_tool_calls"),
    st.sampled_from(["system", "user", "assistant", "tool"]),
    some_of("content tool_calls tool_call_id reasoning reasoning_details refusal"),
)
def test_any_body_is_parsed_or_refused(fields, role, message):
    body = {"messages": [{"role": role, **message}], **fields}
    with contextlib.suppress(InvalidRequest):
        assert check_request(body).forces_tool_call == parse_request(body).tool_choice.required
