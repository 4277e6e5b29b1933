"""`POST /v1/responses` through OpenAI's own client, to a model on each wire."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support import responses
from support.chat import whole
from support.hub import Hub
from support.script import PIXEL, Call, Fail, Raw, Turn, call
from support.server import ModelServer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

TRANSLATED = ("chat", "messages", "ollama")
MODELS = [
    (f"{where}-{wire}", wire) for wire in (*TRANSLATED, "responses") for where in ("own", "hosted")
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}", "detail": "auto"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
ORDER = re.compile(
    r"created in_progress (output_item.added ("
    r"reasoning_summary_part.added (reasoning_summary_text.delta )+"
    r"reasoning_summary_text.done reasoning_summary_part.done "
    r"|content_part.added (output_text.delta )+output_text.done content_part.done "
    r"|(?P<call>function_call_arguments|custom_tool_call_input).delta (?P=call).done "
    r")?output_item.done )+(completed|incomplete)"
)


class Place(pydantic.BaseModel):
    city: str


def client_of(endpoint):
    return openai.OpenAI(
        base_url=f"{endpoint.hub.url}/v1",
        api_key=endpoint.app.key,
        default_headers={"Soba-Accept": "local, hosted"},
        http_client=endpoint.app.http,
        max_retries=0,
    )


def events_of(answer):
    assert answer.status_code == 200, answer.text
    frames = [frame.split("\n") for frame in answer.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def ask(endpoint, model, input="Hi", headers=(), **fields):
    """Return the response, having held it or its whole stream to OpenAI's types."""
    body = {"model": model, "input": input, **fields}
    answer = endpoint.post("/v1/responses", body, **dict(headers))
    if not fields.get("stream"):
        assert answer.status_code == 200, answer.text
        Response.model_validate(answer.json())
        return answer.json()
    events = events_of(answer)
    for event in events:
        EVENT.validate_python(event)
    if not model.endswith("responses"):
        assert ORDER.fullmatch(" ".join(e["type"].removeprefix("response.") for e in events))
    # As Codex does, take the items from the events that end them.
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["id"] for item in done] == [i["id"] for i in events[-1]["response"]["output"]]
    return events[-1]["response"] | {"output": done}


def outputs_for(items, output="Sunny"):
    calls = (item for item in items if item["type"].endswith("_call"))
    return [
        {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": output} for c in calls
    ]


def test_a_tool_call_with_reasoning_on_every_wire(endpoint):
    for model, wire in MODELS:
        server = endpoint.servers[wire]
        for stream in (False, True):
            calls = [call("weather", city="Oslo"), call("weather", city="Rome")]
            first = Turn("Let me look.", calls, "It takes a tool.", input_tokens=30)
            server.play(first, "Sunny in both.")
            history = [{"role": "user", "content": "Weather?"}]
            fields = {"tools": [WEATHER], "instructions": "Be brief.", "stream": stream}
            response = ask(endpoint, model, history, **fields)
            thought, message, *_, oslo, rome = response["output"]
            assert thought["summary"][0]["text"] == "It takes a tool."
            assert message["content"][0]["text"] == "Let me look."
            assert [json.loads(c["arguments"])["city"] for c in (oslo, rome)] == ["Oslo", "Rome"]
            assert (response["model"], response["usage"]["total_tokens"]) == (
                f"{model}/scripted",
                40,
            )

            history += response["output"] + outputs_for(response["output"])
            (answer,) = ask(endpoint, model, history, **fields)["output"]
            assert answer["content"][0]["text"] == "Sunny in both."
            assert server.tool_results() == ["Sunny", "Sunny"]
            sent = json.dumps(server.last)
            assert "Be brief." in sent and "It takes a tool." in sent and "soba1" not in sent
            assert wire != "messages" or '"signature"' in sent
        assert not server.rejections
    assert endpoint.spent() > 0


def test_the_clients_helpers_and_failures(endpoint):
    client = client_of(endpoint)
    for model, wire in MODELS:
        server = endpoint.servers[wire]
        server.play(Turn('{"city": "Oslo"}', reasoning="North."), '{"city": "Rome"}')
        with client.responses.stream(model=model, input="Where?", text_format=Place) as stream:
            text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
            assert stream.get_final_response().output_parsed == Place.model_validate_json(text)
        parsed = client.responses.parse(model=model, input="Where?", text_format=Place)
        assert parsed.output_parsed == Place(city="Rome") and '"city"' in json.dumps(server.last)

        for stream in (False, True):
            server.play(Turn("Half of", ending="length"))
            cut = ask(endpoint, model, max_output_tokens=20, stream=stream)
            assert cut["status"] == "incomplete"
            assert cut["incomplete_details"] == {"reason": "max_output_tokens"}
            assert server.wire.output_limit(server.last) == 20

        server.play(*[Turn("Half of", ending="error")] * 2)
        *_, failed = events_of(
            endpoint.post("/v1/responses", {"model": model, "input": "Hi", "stream": True})
        )
        assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
        with (
            pytest.raises(openai.APIError) as raised,
            client.responses.stream(model=model, input="Hi") as stream,
        ):
            stream.until_done()
        assert raised.value.message == failed["response"]["error"]["message"]

        overflow = server.wire.OVERFLOW.format(window=10, tokens=20)
        server.play(*[Fail(400, server.wire.error(overflow))] * 2)
        for stream in (False, True):
            with pytest.raises(openai.APIError) as raised:
                list(client.responses.create(model=model, input="Hi", stream=stream))
            assert raised.value.code == "context_length_exceeded"

    # The hub itself refuses what no model has room for.
    body = {"model": "own-chat", "input": "a " * 300_000, "stream": True}
    created, *_, failed = events_of(endpoint.post("/v1/responses", body))
    assert failed["response"]["id"] == created["response"]["id"]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert endpoint.post("/v1/responses", body | {"stream": False}).status_code == 400


def test_every_kind_of_tool_and_input_is_translated(endpoint):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "PATCH"'}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]},
        {"type": "tool_search", "execution": "client", "parameters": CITY},
        {"type": "web_search"},
    ]
    for wire in TRANSLATED:
        server, model = endpoint.servers[wire], f"own-{wire}"
        calls = [
            call("patch", input="PATCH\n"),
            call("sky__weather"),
            call("tool_search", city="A"),
        ]
        server.play(calls, "Done.")
        history = [
            {"role": "developer", "content": "First rule."},
            {"role": "user", "content": [{"type": "input_text", "text": "Look."}, IMAGE]},
        ]
        patch, weather, search = ask(endpoint, model, history, tools=tools, stream=True)["output"]
        assert server.tool_names() == ["patch", "sky__weather", "tool_search"]
        assert "start: " in json.dumps(server.last["tools"])
        assert (patch["type"], patch["input"]) == ("custom_tool_call", "PATCH\n")
        assert (weather["namespace"], weather["name"]) == ("sky", "weather")
        assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "A"})

        found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [WEATHER]}
        history += [patch, weather, search, {"role": "system", "content": "Later rule."}]
        history += [*outputs_for([patch]), *outputs_for([weather], [IMAGE]), found]
        ask(endpoint, model, history, tools=tools)
        sent = json.dumps(server.last)
        assert server.tool_names()[-1] == "weather" and sent.count(PIXEL) == 2
        assert sent.count("First rule.") == 1
        assert sent.index("You can now call: weather.") < sent.index("Later rule.")

        only = {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "custom", "name": "patch"}],
        }
        for choice in (only, only | {"mode": "required"}, only["tools"][0], "required"):
            server.play([call("patch", input="A"), call("patch", input="B")])
            fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
            assert [item["input"] for item in ask(endpoint, model, **fields)["output"]] == ["A"]
            is_named = "patch" in json.dumps(server.last.get("tool_choice"))
            assert (is_named or server.tool_names() == ["patch"]) == (choice != "required")

        server.play(Turn(calls=[Call("patch", '{"input": "PA"}')], ending="length"))
        assert ask(endpoint, model, tools=tools)["output"] == []
        assert not server.rejections


def test_only_what_is_safe_is_passed_through(endpoint):
    server = endpoint.servers["responses"]
    server.otherwise = "Served."
    costly = {"service_tier": "priority", "prompt_cache_retention": "24h", "store": True}
    mcp = {"type": "mcp", "server_label": "a"}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [mcp, WEATHER]},
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", "id": "rs_stored", "summary": []},
        {"type": "reasoning", "id": "rs_soba", "summary": [], "encrypted_content": "soba1:"},
        {"type": "function_call", "id": "fc_after_9_a", "call_id": "a", "name": "weather"},
        {"type": "function_call_output", "call_id": "a", "output": "Sunny"},
    ]
    for model in ("own-responses", "hosted-responses"):
        body = {"model": model, "input": history, "tools": [{"type": "web_search"}], **costly}
        answer = endpoint.post("/v1/responses", body | {"max_output_tokens": 50})
        assert answer.headers["Soba-Ignored-Tools"] == "web_search, mcp", answer.text
        assert server.last == {
            "model": "scripted",
            "stream": False,
            "store": False,
            "max_output_tokens": 50,
            "include": ["reasoning.encrypted_content"],
            "input": [
                history[0] | {"tools": [WEATHER]},
                history[1] | {"type": "message"},
                {"type": "function_call", "call_id": "a", "name": "weather"},
                history[-1],
            ],
        }

    # Reasoning that another provider has encrypted is left out once this one has refused it.
    history[2]["encrypted_content"] = "foreign"
    assert ask(endpoint, "own-responses", history)["status"] == "completed"
    assert server.rejections == ["bad encrypted content"]

    # A provider may ignore `stream`, either way.
    turn = Turn("Whole.", [call("weather")], "Hmm.", input_tokens=1)
    content, end = responses.stream(turn)
    server.play(Raw([json.dumps(responses.whole(turn))], "application/json"), Raw(content + end))
    for stream in (True, False):
        output = ask(endpoint, "hosted-responses", stream=stream)["output"]
        assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]

    refused = endpoint.post("/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"})
    assert refused.status_code == 400 and "whole conversation" in refused.json()["error"]["message"]


def test_references_are_resolved_for_a_client_that_sends_them(endpoint):
    vercel = {"User-Agent": "ai/6.0.0 ai-sdk/provider-utils/4.0.0"}
    for model, wire in MODELS:
        server = endpoint.servers[wire]
        for stream in (False, True):
            server.play(Turn("Let me look.", [call("weather")], "It takes a tool."), "Sunny.")
            history = [{"role": "user", "content": "Weather?"}]
            fields = {"tools": [WEATHER], "stream": stream, "headers": vercel}
            output = ask(endpoint, model, history, **fields)["output"]
            for item in output:
                if item["type"] == "function_call":
                    history.append({key: value for key, value in item.items() if key != "id"})
                else:
                    history.append({"type": "item_reference", "id": item["id"]})
            ask(endpoint, model, history + outputs_for(output), **fields)
            sent = json.dumps(server.last)
            assert sent.count("Let me look.") == sent.count("It takes a tool.") == 1
            assert "soba1" not in sent and not server.rejections


def test_a_gateway_with_no_responses_route_gets_chat_completions(tmp_path, monkeypatch):
    with ModelServer(responses) as gateway, Hub(tmp_path / "hub") as hub:
        gateway.routes["/v1/models"] = {"data": [{"id": "gpt-4.1"}]}
        gateway.routes["/v1/chat/completions"] = whole(Turn("By chat.", input_tokens=1))
        gateway.otherwise = Fail(404, "404 page not found")
        monkeypatch.setenv("OPENAI_BASE_URL", gateway.url)
        monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
        app = hub.start().app("Shop", "--monthly-budget", 5)
        for _ in range(2):
            body = {"model": "openai/gpt-4.1", "input": "Hi"}
            answer = app.http.post("/v1/responses", json=body, headers={"Soba-Accept": "hosted"})
            assert "By chat." in answer.text
        assert len(gateway.completions) == 1
