"""The hub's own providers: when they are offered, and an app's completions on each wire."""

import asyncio

import openai
import pytest

from soba.config.loader import load
from soba.runtimes.detection import detect
from support import messages, ollama_chat, responses
from support.chat import whole
from support.hub import Hub, until
from support.script import Fail, Raw, Turn
from support.server import ModelServer

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAW"
    "jR9awAAAABJRU5ErkJggg=="
)
PRICE = {"input": 1, "output": 1}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}


def ask(app, model, content="Hi", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": content}], **fields}
    return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": "hosted"})


@pytest.mark.slow
def test_translation(tmp_path, monkeypatch):
    with (
        ModelServer(messages) as claude,
        ModelServer(responses) as gpt,
        ModelServer(ollama_chat) as llama,
        Hub(tmp_path / "hub") as hub,
    ):
        claude.otherwise = gpt.otherwise = llama.otherwise = "Served."
        gpt.routes["/v1/models"] = {"data": [{"id": "gpt-6-astra"}, {"id": "gpt-4.1"}]}
        gpt.routes["/v1/chat/completions"] = whole(Turn("By chat.", input_tokens=1))
        monkeypatch.setenv("OPENAI_BASE_URL", gpt.url)
        monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
        levels = {"control": "effort", "supportedEfforts": ["low"]}
        own = [claude.provider("claude", pricing=PRICE, reasoning=levels), llama.provider("llama")]
        hub.configure(registry={"customProviders": own})
        app = hub.start().app("Shop", "--monthly-budget", 5)

        picture = [{"type": "image_url", "image_url": {"url": PIXEL}}]
        fields = {"temperature": 0.5, "stop": "END", "response_format": SCHEMA}
        assert "Served." in ask(app, "claude", picture, reasoning_effort="low", **fields).text
        messages.check_types(claude.last)
        assert claude.last["stop_sequences"] == ["END"]
        assert claude.last["output_config"].keys() == {"effort", "format"}
        ask(app, "claude", reasoning_effort="high", temperature=0.5)
        assert "thinking" not in claude.last and claude.last["temperature"] == 0.5

        ask(app, "llama", seed=0)
        assert llama.last["options"]["seed"] == 0

        assert "By chat." in ask(app, "openai", logprobs=True, max_tokens=50).text
        assert gpt.received[-1].body["max_completion_tokens"] == 50
        assert "Served." in ask(app, "openai", response_format=SCHEMA).text
        gpt.play(Fail(404, "404 page not found"))
        assert all("By chat." in ask(app, "openai").text for _ in range(2))

        content, end = messages.stream(Turn("No", input_tokens=10**6))
        end[0]["delta"]["stop_reason"] = "refusal"
        claude.play(Raw(content + end))
        (choice,) = ask(app, "claude").json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("No", "content_filter")
        assert hub.manage("app", "list")[0]["spent"] == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_hosted_provider_that_fails_at_the_start_is_logged_and_offered_once_well(
    tmp_path, server
):
    listing, server.routes["/v1/models"] = server.routes["/v1/models"], Fail(401)
    server.otherwise = "Served."
    with Hub(tmp_path / "hub") as hub:
        hub.configure(registry={"customProviders": [server.provider("house")]})
        hub.start()
        assert "house is not offered. Its key was refused." in (hub.home / "log").read_text()
        server.routes["/v1/models"] = listing
        app = hub.app("Shop", "--monthly-budget", 5, "--rate-limit", 10_000)
        until(lambda: "Served." in ask(app, "house").text)


def test_an_offer_outlasts_a_busy_provider_but_not_a_refused_key(server):
    config = load(overrides={"baseUrl": server.url})

    def offers(*earlier):
        return asyncio.run(detect(config, ["custom"], earlier)).offers

    (offer,) = offers()
    for status, kept in ((503, (offer,)), (401, ())):
        server.routes["/v1/models"] = Fail(status)
        assert offers(offer) == kept


@pytest.mark.slow
def test_only_the_first_chunk_has_the_role_on_every_wire(endpoint):
    client = openai.OpenAI(
        base_url=f"{endpoint.hub.url}/v1",
        api_key=endpoint.app.key,
        default_headers={"Soba-Accept": "local, hosted"},
        http_client=endpoint.app.http,
    )
    for wire in ("responses", "messages", "ollama"):
        endpoint.servers[wire].otherwise = "An answer in several pieces."
        for model in (f"own-{wire}", f"hosted-{wire}"):
            history = [{"role": "user", "content": "Hi"}]
            with client.chat.completions.stream(model=model, messages=history) as stream:
                message = stream.get_final_completion().choices[0].message
            assert (message.role, message.content) == ("assistant", "An answer in several pieces.")
