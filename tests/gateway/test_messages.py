"""`/v1/messages`, through Anthropic's own client, to a model on each wire."""

import itertools
import json

import anthropic
import httpx2
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support import chat, messages
from support.clouds import Cloud
from support.endpoint import PRICE, WIRES, Endpoint
from support.hub import Hub
from support.script import PIXEL, Call, Fail, Raw, Turn, call
from support.server import ModelServer

pytestmark = pytest.mark.slow

RUNTIMES = [(f"{place}-{wire}", wire) for place in ("own", "hosted") for wire in WIRES]
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def user(*blocks):
    content = [{"type": "text", "text": one} if isinstance(one, str) else one for one in blocks]
    return {"role": "user", "content": content}


def body(model, **fields):
    return {"model": model, "max_tokens": 2000, "messages": [user("Hi")], **fields}


def client(endpoint):
    return anthropic.Anthropic(
        base_url=endpoint.hub.url,
        api_key=endpoint.app.key,
        max_retries=0,
        default_headers={"Soba-Accept": "local, hosted"},
        http_client=httpx2.Client(trust_env=False),
    )


def events(response):
    """A stream's events, each checked against its name."""
    found = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def failure(response):
    error = response.json()
    assert error["type"] == "error"
    if response.status_code not in (409, 413):  # the package's union lacks their types
        ErrorResponse.model_validate(error)
    return response.status_code, error["error"]["type"]


def test_a_tool_loop_with_thinking_on_every_wire(endpoint):
    claude = client(endpoint)

    def streamed(**fields):
        with claude.messages.stream(**fields) as stream:
            return stream.get_final_message()

    for (runtime, wire), ask in itertools.product(RUNTIMES, (claude.messages.create, streamed)):
        server = endpoint.servers[wire]
        first = Turn("Looking.", [call("weather", city="Oslo")], "Needs a tool.", 100, 7, 40)
        server.play(first, "Cold.")
        fields = body(runtime, tools=[WEATHER], system="Be brief.", thinking={"type": "adaptive"})
        reply = ask(**fields)
        Message.model_validate(reply.to_dict())
        thinking, text, *_, use = reply.content
        assert (thinking.thinking, text.text) == ("Needs a tool.", "Looking.")
        assert (use.name, use.input, reply.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
        assert reply.model == f"{runtime}/scripted"
        cached = reply.usage.cache_read_input_tokens
        assert (reply.usage.input_tokens + cached, reply.usage.output_tokens) == (100, 7)
        assert cached == 40 or wire == "ollama"

        result = {"type": "tool_result", "tool_use_id": use.id, "content": "-3"}
        fields["messages"] += [{"role": "assistant", "content": reply.content}, user(result)]
        reply = ask(**fields)
        assert ([block.text for block in reply.content], reply.stop_reason) == (
            ["Cold."],
            "end_turn",
        )
        assert server.tool_results() == ["-3"] and server.tool_names() == ["weather"]
        sent = json.dumps(server.last)
        assert "Needs a tool." in sent and "Be brief." in sent and "soba1:" not in sent
        assert not server.rejections
    assert endpoint.spent() > 0


def test_the_events_and_the_endings(endpoint):
    class City(pydantic.BaseModel):
        name: str

    claude = client(endpoint)
    for wire, server in endpoint.servers.items():
        model = f"own-{wire}"
        server.play(Turn("Looking it up.", [call("weather"), call("weather", a=1)], "Hmm."))
        fields = body(model, stream=True, tools=[WEATHER], thinking={"type": "adaptive"})
        sent = events(endpoint.post("/v1/messages", fields))
        for event in sent:
            EVENT.validate_python(event)
        steps = [key for key, _ in itertools.groupby((e["type"], e.get("index")) for e in sent)]
        assert steps[0][0] == "message_start"
        assert [name for name, _ in steps[-2:]] == ["message_delta", "message_stop"]
        assert [index for _, index in steps[1:-2]] == sorted(index for _, index in steps[1:-2])

        server.play('{"name": "Oslo"}', Turn("Once upon", ending="length"))
        assert claude.messages.parse(**body(model), output_format=City).parsed_output.name == "Oslo"
        assert '"required": ["name"]' in json.dumps(server.last)
        assert claude.messages.create(**body(model)).stop_reason == "max_tokens"

        server.play(Turn("Half an ans", ending="cut"))
        with (
            pytest.raises(anthropic.APIStatusError, match="api_error"),
            claude.messages.stream(**body(model)) as stream,
        ):
            stream.until_done()

        server.window = 100
        response = endpoint.post("/v1/messages", body(model))
        assert failure(response) == (400, "invalid_request_error")
        assert response.json()["error"]["message"].startswith("prompt is too long: ")
        server.window = None

    endpoint.servers["responses"].otherwise = "<block>no</block> and so on"
    fields = body("own-responses", stop_sequences=["so on", "</block>"])
    with claude.messages.stream(**fields) as stream:
        for reply in (stream.get_final_message(), claude.messages.create(**fields)):
            assert [block.text for block in reply.content] == ["<block>no"]
            assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "</block>")

    server = endpoint.servers["chat"]
    server.play(Fail(413, chat.error("Too large")))
    assert endpoint.post("/v1/messages", body("own-chat")).status_code == 400

    # Thinking that the app has not asked for, or not asked to see, still goes back to the model.
    for thinking in ({}, {"thinking": {"type": "adaptive", "display": "omitted"}}):
        server.play(Turn("", [Call("weather", "{oops")], "Unseen."), Turn("Done.", [], "Easy."))
        fields = body("own-chat", tools=[WEATHER], **thinking)
        reply = claude.messages.create(**fields)
        assert "Unseen." not in reply.to_json()
        assert reply.content[-1].input == {"INVALID_JSON": "{oops"}
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "No."}
        fields["messages"] += [{"role": "assistant", "content": reply.content}, user(result)]
        kinds = [block.type for block in claude.messages.create(**fields).content]
        assert kinds == (["thinking", "text"] if thinking else ["text"])
        assert "Unseen." in json.dumps(server.last)
        # Claude would reject that signature.
        endpoint.servers["messages"].play("Done.")
        claude.messages.create(**fields | {"model": "own-messages"})
        blocks = endpoint.servers["messages"].last["messages"][1]["content"]
        assert [block["type"] for block in blocks] == ["tool_use"]

    filtered = {"choices": [{"delta": {"content": "Well"}, "finish_reason": "content_filter"}]}
    server.play(Raw([filtered]))
    with claude.messages.stream(**body("own-chat")) as stream:
        assert stream.get_final_message().stop_reason == "refusal"

    whole = messages.whole(Turn("All at once.", [call("weather", a=1)], "Hmm.", 5))
    endpoint.servers["messages"].play(Fail(200, whole))
    with claude.messages.stream(**body("own-messages")) as stream:
        assert [one.to_dict() for one in stream.get_final_message().content] == whole["content"]


def test_what_is_passed_through(endpoint):
    server = endpoint.servers["messages"]
    server.otherwise = "Served."
    marker = {"cache_control": {"type": "ephemeral"}}
    long_marker = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.79a;"}
    same = {"top_k": 5, "stop_sequences": ["END"], "output_config": {"effort": "low"}}
    fields = same | {
        "system": [billing, {"type": "text", "text": "Be brief."} | long_marker],
        "messages": [user(IMAGE | long_marker, "What is it?")],
        "tools": [WEATHER | long_marker, SEARCH],
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "max_tokens": 4000,
        "service_tier": "auto",
        "metadata": {"user_id": "default"},
    }
    betas = {"anthropic-beta": "context-1m-2025-08-07, effort-2025-11-24,fast-mode-2026-02-01"}
    for runtime in ("own-messages", "hosted-messages"):
        response = endpoint.post("/v1/messages?beta=true", body(runtime, **fields), **betas)
        assert response.headers["Soba-Ignored-Tools"] == "web_search_20250305"
        assert server.completions[-1].headers["anthropic-beta"] == "effort-2025-11-24"
        assert server.last == same | {
            "model": "scripted",
            "stream": False,
            "system": [{"type": "text", "text": "Be brief."} | marker],
            "messages": [user(IMAGE | marker, "What is it?")],
            "tools": [WEATHER | marker],
            "thinking": {"type": "enabled", "budget_tokens": 2976},
            "max_tokens": 4000,
        }
    endpoint.post("/v1/messages", body("own-messages"))
    assert "anthropic-beta" not in server.completions[-1].headers


def test_keys_users_errors_and_counting(endpoint):
    server, key = endpoint.servers["chat"], endpoint.app.key
    http = httpx2.Client(base_url=endpoint.hub.url, trust_env=False)
    version = {"anthropic-version": "2023-06-01"}

    counted = client(endpoint).messages.count_tokens(model="x", messages=[user("word " * 800)])
    assert 1000 <= counted.input_tokens <= 1030
    assert endpoint.spent() == 0 and not any(one.completions for one in endpoint.servers.values())

    server.otherwise = "Served."
    for headers in (
        {"x-api-key": key},
        {"x-api-key": key, "Authorization": "Bearer sk-ant-other"},
        {"x-api-key": "sk-ant-other", "Authorization": f"Bearer {key}"},
    ):
        assert http.post("/v1/messages", json=body("own-chat"), headers=headers).status_code == 200
        assert http.get("/v1/models", headers=headers).status_code == 200
    assert http.get("/v1/runs", headers={"x-api-key": key}).status_code == 401

    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert failure(http.post(path, json={})) == (401, "authentication_error")
        assert failure(http.get(path)) == (405, "invalid_request_error")
        assert failure(endpoint.post(path, {})) == (400, "invalid_request_error")
        assert failure(endpoint.post(path, {"a": [0] * 2_000_000})) == (413, "request_too_large")
    assert failure(http.get("/v1/models", headers=version)) == (401, "authentication_error")
    assert failure(http.get("/v1/skills", headers=version)) == (404, "not_found_error")
    assert failure(http.post("/v1/messages/batches")) == (404, "not_found_error")
    assert "type" not in http.get("/v1/models").json()
    server.play(Fail(429, chat.error("Slow down"), {"Retry-After": "7"}), Fail(500, "Oops"))
    limited = endpoint.post("/v1/messages", body("own-chat"))
    assert (*failure(limited), limited.headers["Retry-After"]) == (429, "rate_limit_error", "7")
    assert failure(endpoint.post("/v1/messages", body("own-chat"))) == (500, "api_error")

    def ask(user_id, **headers):
        fields = body("own-chat", metadata={"user_id": user_id})
        return endpoint.post("/v1/messages", fields, **headers)

    stranger = ask("bob")
    assert failure(stranger) == (409, "conflict_error")
    assert stranger.headers["X-Should-Retry"] == "false" and "Soba-User" in stranger.text
    assert failure(ask("x" * 300))[0] == 400 and "Soba-User" in ask("x" * 300).text
    assert ask("x" * 300, **{"Soba-User": "default"}).status_code == 200
    assert ask("default", **{"Soba-User": "bob"}).status_code == 409
    assert ask('{"device_id":"%s"}' % ("a" * 300)).status_code == 200

    prefilled = [user("Count."), {"role": "assistant", "content": "1, 2,"}]
    refused = endpoint.post("/v1/messages", body("own-chat", messages=prefilled))
    assert failure(refused)[0] == 400 and "prefill" in refused.text


def test_bedrock_vertex_and_a_providers_own_betas(tmp_path):
    with Cloud(messages) as cloud, ModelServer(messages) as server, Hub(tmp_path / "hub") as hub:
        server.otherwise = "Done."
        hub.variables["LAB_KEY"] = "dummy-key"
        lab = server.provider(pricing=PRICE) | {"apiKeyEnv": "LAB_KEY"}
        project = f"{cloud.origin}/v1/projects/shop/locations/global"
        providers = [
            lab | {"headers": {"Anthropic-Beta": "context-1m-2025-08-07"}},
            lab | {"id": "aws", "cloud": "bedrock", "baseUrl": cloud.origin},
            lab | {"id": "google", "cloud": "vertex", "baseUrl": project},
        ]
        hub.configure(registry={"customProviders": providers})
        claude = client(Endpoint(hub, hub.start().app("Shop", "--monthly-budget", 5), None, {}))
        betas = ["claude-code-20250219", "advanced-tool-use-2025-11-20", "effort-2025-11-24"]
        for runtime in ("lab", "aws", "google"):
            fields = body(runtime, betas=betas, cache_control={"type": "ephemeral"})
            assert claude.beta.messages.create(**fields).content[0].text == "Done."
            with claude.beta.messages.stream(**fields) as stream:
                assert stream.get_final_text() == "Done."
        sent = server.completions[-1].headers["anthropic-beta"]
        assert sent.split(",") == ["context-1m-2025-08-07", *betas]
        known = ["tool-search-tool-2025-10-19", "effort-2025-11-24"]
        assert cloud.requests[0].body["anthropic_beta"] == known
        assert cloud.header("anthropic-beta") == [None, None, *[",".join(known)] * 2]
        assert cloud.requests[0].body["messages"][0]["content"][0]["cache_control"]
