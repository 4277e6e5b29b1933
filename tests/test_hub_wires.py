"""An app's completions on providers that do not speak Chat Completions, or not only that."""

import pytest

from support import messages, ollama_chat, responses
from support.chat import whole
from support.hub import Hub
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


def test_translation(tmp_path, monkeypatch):
    with (
        ModelServer(messages) as claude,
        ModelServer(responses) as openai,
        ModelServer(ollama_chat) as llama,
        Hub(tmp_path / "hub") as hub,
    ):
        claude.otherwise = openai.otherwise = llama.otherwise = "Served."
        openai.routes["/v1/models"] = {"data": [{"id": "gpt-6-astra"}, {"id": "gpt-4.1"}]}
        openai.routes["/v1/chat/completions"] = whole(Turn("By chat.", input_tokens=1))
        monkeypatch.setenv("OPENAI_BASE_URL", openai.url)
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

        assert "By chat." in ask(app, "openai", response_format=SCHEMA, max_tokens=50).text
        assert openai.received[-1].body["max_completion_tokens"] == 50
        assert "Served." in ask(app, "openai").text
        openai.play(Fail(404, "404 page not found"))
        assert all("By chat." in ask(app, "openai").text for _ in range(2))

        content, end = messages.stream(Turn("No", input_tokens=10**6))
        end[0]["delta"]["stop_reason"] = "refusal"
        claude.play(Raw(content + end))
        assert ask(app, "claude").json()["error"]["code"] == "refused"
        assert hub.manage("app", "list")[0]["spent"] == pytest.approx(1, abs=0.01)
