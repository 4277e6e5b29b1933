"""Which model answers, through a real hub and worker."""

import contextlib
import re
import subprocess
import types

import anthropic
import httpx2
import openai
import pytest

from support import ollama_chat
from support.endpoint import running_endpoint
from support.hub import Hub, Party, until
from support.programs import need
from support.script import Fail
from support.server import ModelServer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
PIXEL += "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PICTURE = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
OLLAMA_MODELS = {
    "qwen3": {"capabilities": ["completion", "tools"], "parameters": "num_ctx 2000"},
    "llava": {"capabilities": ["completion", "vision"], "parameters": "num_ctx 2000"},
    "hf.co/a/long": {"capabilities": ["completion", "tools"], "parameters": "num_ctx 8000"},
    "nomic": ["embedding"],
}


@contextlib.contextmanager
def running_site(folder, worker_release=None, hub_release=None, with_lab=False, **settings):
    """A machine with Ollama, and a hub with `house` and with `broken`, whose key is refused."""
    with (
        ModelServer(ollama_chat) as ollama,
        ModelServer() as house,
        ModelServer() as broken,
        Hub(folder / "hub") as hub,
        Party(folder / "machine") as machine,
    ):
        ollama.routes = ollama_chat.routes(**OLLAMA_MODELS)
        ollama.otherwise = house.otherwise = "Served."
        broken.routes["/v1/models"] = Fail(401)
        names = ("scripted", "qwen3:latest", "meta-llama/Llama-3", "ollama/only", "broken/x")
        models = [
            {"id": name, "contextWindow": 4000, "pricing": {"input": 1, "output": 1}}
            for name in names
        ]
        hosted = [house.provider("house") | {"models": models}, broken.provider("broken")]
        hub.configure(registry={"customProviders": hosted})
        own = {"id": "ollama", "baseUrl": ollama.url, "adapter": "ollama"}
        providers = [own, house.provider("lab", contextWindow=100_000)] if with_lab else [own]
        machine.configure(registry={"customProviders": providers}, **settings)
        hub.variables, machine.variables = hub_release or {}, worker_release or {}
        app = hub.start().app("Shop", "--monthly-budget", 5, "--rate-limit", 10_000)
        machine.command("soba-worker", "pair", hub.url, app.link("default")["code"])
        machine.launch("soba-worker")
        until(lambda: any(one["online"] and one["offers"] for one in app.machines("default")))

        def ask(model, content="Hi", accept="local", **fields):
            body = {"model": model, "messages": [{"role": "user", "content": content}], **fields}
            return app.http.post("/v1/chat/completions", json=body, headers={"Soba-Accept": accept})

        yield types.SimpleNamespace(
            app=app, hub=hub, machine=machine, ollama=ollama, house=house, ask=ask
        )


def served(response):
    assert response.status_code == 200, response.text
    return response.json()["model"]


def refusal(response, status, code):
    error = response.json().get("error", {})
    assert (response.status_code, error.get("code")) == (status, code), response.text
    return error["message"]


def test_names_and_needs(tmp_path):
    with running_site(tmp_path) as site:
        ask, both = site.ask, "local, hosted"
        for name in ("auto", "ollama", "ollama/", "ollama/qwen3:latest", "qwen3:latest", "qwen3"):
            assert served(ask(name, accept=both)) == "ollama/qwen3:latest"
        assert served(ask("ollama/qwen3")) == "ollama/qwen3"
        assert served(ask("hf.co/a/long")) == "ollama/hf.co/a/long:latest"
        assert served(ask("qwen3", accept="hosted, local")) == "house/qwen3:latest"
        assert served(ask("meta-llama/Llama-3", accept=both)) == "house/meta-llama/Llama-3"
        assert site.house.last["model"] == "meta-llama/Llama-3"
        refusal(ask("codex/gpt-5.5"), 400, "agent_runtime")
        message = refusal(ask("ollama/only", accept=both), 409, "no_runtime")
        assert "send `house/ollama/only`" in message
        assert "broken: The hub's provider is unavailable" in refusal(
            ask("broken/x", accept=both), 409, "no_runtime"
        )

        for name in ("auto", "ollama"):
            assert served(ask(name, PICTURE, both)) == "ollama/llava:latest"
            assert site.ollama.last["messages"][0]["images"] == [PIXEL]
        assert "has no vision" in refusal(ask("qwen3", PICTURE), 409, "no_runtime")
        assert "cannot call tools" in refusal(ask("llava", tools=TOOLS), 409, "no_runtime")
        refusal(ask("auto", PICTURE, tools=TOOLS), 409, "no_runtime")

        # 1,500 words may fit in 2,000 tokens, and 9,000 cannot fit in 8,000.
        assert served(ask("qwen3", "word " * 1500)) == "ollama/qwen3:latest"
        assert served(ask("auto", "word " * 1500, both)) == "ollama/hf.co/a/long:latest"
        assert site.ollama.last["options"]["num_ctx"] == 8000
        sent = len(site.ollama.requests), len(site.house.requests)
        message = refusal(ask("auto", "word " * 9000, both), 400, "context_length_exceeded")
        assert "9000 tokens > 8000 maximum" in message
        assert (len(site.ollama.requests), len(site.house.requests)) == sent

        response = ask("meta-llama/Llama-3")
        assert "`Soba-Accept: hosted`" in refusal(response, 409, "no_runtime")
        assert response.headers["X-Should-Retry"] == "false"
        message = refusal(ask("auto", user="zoe"), 409, "no_runtime")
        assert all(part in message for part in ("`zoe`", "Soba-User", "Soba-Accept: hosted"))

        site.machine.kill()
        until(lambda: not site.app.machines("default")[0]["online"])
        refusal(ask("ollama/only", accept=both), 409, "no_runtime")
        response = ask("qwen3")
        assert "Start `soba-worker`" in refusal(response, 409, "no_runtime")
        assert "X-Should-Retry" not in response.headers


def test_every_format_is_matched_on_its_needs(tmp_path):
    with running_site(tmp_path) as site:
        http = site.app.http
        source = {"type": "base64", "media_type": "image/png", "data": PIXEL}
        input_image = {"type": "input_image", "image_url": PICTURE[0]["image_url"]["url"]}

        def message(model, content):
            turns = [{"role": "user", "content": content}]
            body = {"model": model, "max_tokens": 32_000, "messages": turns}
            return http.post("/v1/messages", json=body)

        def response(model, content):
            body = {"model": model, "input": [{"role": "user", "content": content}]}
            return http.post("/v1/responses", json=body)

        for ask, image in ((message, {"type": "image", "source": source}), (response, input_image)):
            assert served(ask("qwen3", "Hi")) == "ollama/qwen3:latest"
            assert served(ask("auto", [image])) == "ollama/llava:latest"
            assert site.ollama.last["messages"][0]["images"] == [PIXEL]
            assert served(ask("auto", "word " * 1500)) == "ollama/hf.co/a/long:latest"
            blind = ask("qwen3", [image])
            assert (blind.status_code, blind.headers["X-Should-Retry"]) == (409, "false")
        refusal(response("auto", "word " * 9000), 400, "context_length_exceeded")
        shortened = {"model": "qwen3", "input": "word " * 9000, "truncation": "auto"}
        assert served(http.post("/v1/responses", json=shortened)) == "ollama/qwen3:latest"
        too_long = message("auto", "word " * 9000).json()["error"]["message"]
        assert re.search(r"prompt is too long\D*9000 tokens > 8000", too_long)

        def embed(model):
            return http.post("/v1/embeddings", json={"model": model, "input": "Hi"})

        site.ollama.routes["/api/embed"] = lambda body: {
            "embeddings": [[0.6, 0.8] for _ in body["input"]],
            "prompt_eval_count": 1,
        }
        assert served(embed("nomic")) == "ollama/nomic:latest"
        assert "is a chat model" in refusal(embed("qwen3"), 400, "wrong_model_type")
        assert "is an embedding model" in refusal(site.ask("nomic"), 400, "wrong_model_type")
        assert "ollama/nomic:latest" in refusal(embed("ollama"), 400, "invalid_request")


def test_the_owners_window_limits_only_a_server_that_is_asked_for_it(tmp_path):
    with running_site(tmp_path, with_lab=True, contextWindow=20_000) as site:
        assert served(site.ask("ollama", "word " * 9000)) == "ollama/qwen3:latest"
        assert site.ollama.last["options"]["num_ctx"] == 20_000
        refusal(site.ask("ollama", "word " * 30_000), 400, "context_length_exceeded")
        assert served(site.ask("lab", "word " * 30_000)) == "lab/scripted"


def test_a_worker_of_the_first_release(tmp_path, old_release):
    with running_site(tmp_path, worker_release=old_release) as site:
        assert served(site.ask("qwen3")) == served(site.ask("auto")) == "ollama/qwen3:latest"
        assert served(site.ask("llava", PICTURE)) == "ollama/llava:latest"
        assert site.ollama.last["messages"][0]["images"] == [PIXEL]
        for path, body in (
            ("responses", {"input": "Hi"}),
            ("messages", {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}),
            ("embeddings", {"model": "ollama/nomic", "input": "Hi"}),
        ):
            response = site.app.http.post(f"/v1/{path}", json=body)
            assert response.status_code == 409 and "soba update" in response.text


def test_a_worker_of_the_first_release_gets_what_it_does_not_say_it_can_take(tmp_path, old_release):
    settings = {"defaultModels": {"ollama": "llava"}, "contextWindow": 20_000}
    with running_site(tmp_path, worker_release=old_release, **settings) as site:
        assert served(site.ask("ollama/qwen3", "word " * 9000)) == "ollama/qwen3"
        assert site.ollama.last["options"]["num_ctx"] == 20_000
        for name in ("auto", "ollama"):
            assert served(site.ask(name, PICTURE, "local, hosted")) == "ollama/llava"
            assert site.ollama.last["messages"][0]["images"] == [PIXEL]


def test_the_worker_refuses_what_a_hub_of_the_first_release_matches(tmp_path, old_release):
    with running_site(tmp_path, hub_release=old_release) as site:
        assert "has no vision" in refusal(site.ask("auto", PICTURE), 503, "unavailable")
        assert not site.ollama.requests
        assert served(site.ask("auto")) == "ollama/qwen3:latest"
        assert served(site.ask("ollama/llava", PICTURE)) == "ollama/llava"
        assert site.ollama.last["messages"][0]["images"] == [PIXEL]


def test_describing_models_and_routes(tmp_path):
    with running_site(tmp_path) as site, httpx2.Client(trust_env=False) as plain:
        http, url = site.app.http, site.hub.url
        options = {"api_key": site.app.key, "default_headers": {"Soba-Accept": "local, hosted"}}
        options["_strict_response_validation"] = True
        for client, not_found in (
            (
                openai.OpenAI(base_url=f"{url}/v1", http_client=plain, **options),
                openai.NotFoundError,
            ),
            (
                anthropic.Anthropic(base_url=url, http_client=plain, **options),
                anthropic.NotFoundError,
            ),
        ):
            listed = {model.id: model for model in client.models.list()}
            assert {"auto", "house/meta-llama/Llama-3", "ollama/llava:latest"} < listed.keys()
            for name, model in listed.items():
                assert client.models.retrieve(name).to_dict().items() >= model.to_dict().items()
            assert listed["ollama/llava:latest"].vision is True
            embedding = [name for name, one in listed.items() if one.model_type == "embedding"]
            assert embedding == [client.models.retrieve("nomic").resolves_to]
            assert listed["ollama/qwen3:latest"].max_input_tokens == 2000
            for name in ("auto", "ollama", "qwen3"):
                model = client.models.retrieve(name)
                assert (model.id, model.resolves_to) == (name, "ollama/qwen3:latest")
            with pytest.raises(not_found, match="No runtime lists that model"):
                client.models.retrieve("absent")
        for path in ("ollama/hf.co/a/long:latest", "ollama%2Fhf.co%2Fa%2Flong%3Alatest"):
            assert http.get(f"/v1/models/{path}").json()["id"] == "ollama/hf.co/a/long:latest"
        assert (
            http.get("/v1/models/auto", headers={"Soba-User": "zoe"}).json()["resolves_to"] is None
        )
        assert "Soba-Accept: hosted" in refusal(
            http.get("/v1/models/house"), 404, "model_not_found"
        )
        assert (
            http.get("/v1/models/auto", headers={"Authorization": "Bearer no"}).status_code == 401
        )
        assert http.get("/v1/models?client_version=0.155.1").json()["models"] == []

        for method, path, advice in (
            ("POST", "/chat/completions", "lacks /v1"),
            ("GET", "/models/a/b", "lacks /v1"),
            ("POST", "/v1/v1/chat/completions", "/v1 twice"),
            ("POST", "/v1//chat/completions/", "a slash too many"),
            ("GET", "/v1/responses/resp_1", "stores no responses"),
            ("POST", "/v1/audio/speech", "no route POST /v1/audio/speech. The routes are"),
        ):
            message = refusal(http.request(method, path), 404, "not_found")
            assert advice in message and "GET /v1/models/{id}," in message
        for method, path, allowed in (
            ("GET", "/v1/chat/completions", "POST"),
            ("PUT", "/v1/runs", "POST or GET"),
            ("GET", "/v1/users/ann/link", "POST"),
        ):
            response = http.request(method, path)
            assert refusal(response, 405, "method_not_allowed").endswith(f"Use {allowed}.")
            assert response.headers["Allow"].startswith(allowed.replace(" or", ","))
        assert "There is no such page" in http.get("/models", headers={"Accept": "text/html"}).text
        assert refusal(http.get("/static/absent.css"), 404, "not_found") == "Not Found."


def test_codex_reads_the_list_of_models(endpoint, home, monkeypatch):
    """Codex asks for it only if a command gives it the key."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        'model_provider = "soba"\n[model_providers.soba]\nname = "Soba"\n'
        f'base_url = "{endpoint.hub.url}/v1"\n'
        f'auth = {{ command = "echo", args = ["{endpoint.app.key}"] }}\n'
    )
    endpoint.servers["chat"].otherwise = "Served."
    words = [need("codex"), "exec", "--skip-git-repo-check", "--model", "scripted", "Go"]
    done = subprocess.run(words, input="", capture_output=True, text=True, timeout=120)
    assert done.stdout == "Served.\n" and "failed to refresh" not in done.stderr, done.stderr
    assert '"/v1/models"' in endpoint.app.http.get("/metrics").text


@pytest.mark.slow
def test_a_refusal_blames_the_hubs_budget_only_if_hosted_is_accepted(tmp_path):
    body = {"model": "absent", "messages": [{"role": "user", "content": "Hi"}]}
    with running_endpoint(tmp_path, budget=0) as endpoint:
        for accept, blamed in (("local", False), ("local, hosted", True)):
            answer = endpoint.post("/v1/chat/completions", body, accept)
            assert ("--monthly-budget" in refusal(answer, 409, "no_runtime")) == blamed
