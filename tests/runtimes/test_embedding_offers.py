"""Which models are offered for embeddings, and that none of them is offered for a run."""

import asyncio
from contextlib import aclosing

import pytest

import soba
from soba.config.endpoint import find_endpoint
from soba.config.loader import load
from soba.core.models import Pricing
from soba.gateway.completion import complete
from soba.gateway.completion_cost import CompletionUsage
from soba.gateway.embeddings import check_request
from soba.models.model_info import resolve_model_info
from soba.runtimes.detection import detect
from soba.runtimes.model_runtime import ModelRuntime
from support import embeddings, ollama_chat
from support.command import configure
from support.local_servers import pose_as
from support.server import ModelServer


def offered(name):
    """A runtime's default model, its other models, and the price of each embedding model."""
    (offer,) = asyncio.run(detect(load(), [name])).offers
    embedders = {model.id: model.pricing for model in offer.embedding_models}
    for model, pricing in embedders.items():
        assert not pricing or asyncio.run(charged_price(name, model)) == pricing
    return offer.default_model, [model.id for model in offer.models], embedders


async def charged_price(name, model):
    endpoint = find_endpoint(config := load(), name)
    async with aclosing(await ModelRuntime.open(config, endpoint, print, model=model)) as runtime:
        return runtime.pricing


async def embed_token_ids(name, model):
    endpoint, request = find_endpoint(config := load(), name), {"model": model, "input": [1, 2]}
    async with aclosing(await ModelRuntime.open(config, endpoint, print, model=model)) as runtime:
        chunks = complete("id", runtime, check_request(request), CompletionUsage())
        return [chunk async for chunk in chunks][-1]


def listing(*entries):
    return {"data": [{"id": one} if isinstance(one, str) else one for one in entries]}


@pytest.mark.parametrize(
    ("vendor", "entry", "price"),
    [
        ("openai", {"id": "text-embedding-3-small"}, 0.02),
        ("gemini", {"id": "models/gemini-embedding-001"}, 0.15),
        ("mistral", {"id": "mistral-embed", "capabilities": {"completion_chat": False}}, 0.1),
        ("together", {"id": "maker/new", "type": "embedding"}, None),
    ],
)
def test_a_vendors_listing_and_the_catalogue(vendor, entry, price, server):
    configure(provider=vendor, baseUrl=server.url, apiKey="a-key")
    embedders = {entry["id"].removeprefix("models/"): price and Pricing(price, 0)}
    server.routes["/v1/models"] = listing(entry, "embed-in-name-only")
    assert offered(vendor)[1:] == (["embed-in-name-only"], embedders)
    server.routes["/v1/models"] = listing(entry)
    assert offered(vendor) == (None, [], embedders)


def test_openrouter_has_a_listing_of_its_own(server):
    configure(provider="openrouter", baseUrl=server.url, apiKey="a-key", model="scripted")
    server.play("Hi.")
    assert soba.run("task").text == "Hi."
    assert "/v1/embeddings/models" not in [request.path for request in server.received]
    server.routes["/v1/embeddings/models"] = listing(
        {
            "id": "maker/small",
            "architecture": {"output_modalities": ["embeddings"]},
            "pricing": {"prompt": "0.00000002", "completion": "0"},
        }
    )
    assert offered("openrouter")[1:] == (["scripted"], {"maker/small": Pricing(0.02, 0)})


def test_lm_studio_says_which_and_other_servers_need_a_declaration(server, monkeypatch):
    pose_as(server, "lmstudio", monkeypatch)
    assert offered("lmstudio")[2] == {"text-embedding-nomic": None}
    for name, model in (("llamacpp", "coder.gguf"), ("vllm", "Qwen/Coder")):
        pose_as(server, name, monkeypatch)
        assert offered(name) == (model, [model], {})
        configure(registry={"customProviders": [{"id": name, "embeddingModels": [{"id": model}]}]})
        assert offered(name) == (None, [], {model: None})
        assert name in [offer.id for offer in asyncio.run(detect(load())).offers]


def test_ollama_with_only_embedding_models_displaces_nothing(server, monkeypatch):
    with ModelServer(ollama_chat) as ollama:
        ollama.routes = ollama_chat.routes(mini=["embedding"], qwen=["tools", "embedding"])
        monkeypatch.setenv("OLLAMA_HOST", ollama.origin)
        pose_as(server, "vllm", monkeypatch).play("Hi.")
        assert [offer.id for offer in asyncio.run(detect(load())).offers] == ["ollama", "vllm"]
        assert soba.run("task").runtime == "vllm"
        configure(defaultModels={"ollama": "mini"})
        assert offered("ollama") == (None, [], {"mini:latest": None, "qwen:latest": None})
        result = soba.run("task", overrides={"model": "ollama/mini"})
        assert "mini makes embeddings" in result.error.message and not ollama.completions


def test_a_model_that_the_user_defined_for_runs_stays_one(server):
    configure(registry={"customProviders": [server.provider(id="text-embedding-3-small")]})
    assert offered("lab") == ("text-embedding-3-small", ["text-embedding-3-small", "scripted"], {})


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("", "/openai/v1/embeddings"),
        ("/openai?api-version=2024-10-21", "/openai/deployments/text-embedding-3-large/embeddings"),
    ],
)
def test_an_azure_deployment(address, path, server, monkeypatch):
    model = "text-embedding-3-large"
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.origin + address)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "a-key")
    configure(registry={"customProviders": [{"id": "azure", "embeddingModels": [{"id": model}]}]})
    assert offered("azure") == (None, [], {model: Pricing(0.143, 0)})
    server.routes[path] = embeddings.openai_answer
    last = asyncio.run(embed_token_ids("azure", model))
    assert (last.status, last.cost) == (None, pytest.approx(2 * 0.143e-6))


def test_openais_name_for_a_model_elsewhere_gets_no_token_ids(server):
    configure(provider="openai", baseUrl=server.url, apiKey="a-key")
    embeddings.serve(server)
    assert asyncio.run(embed_token_ids("openai", "text-embedding-3-small")).status == 400
    assert not embeddings.requests(server)


def test_a_chat_model_never_gets_the_price_or_the_window_of_an_embedding_model(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "a-key")
    defined = "text-embedding-3-small"
    configure(registry={"customProviders": [{"id": "azure", "models": [{"id": defined}]}]})
    for deployment in ("ada", defined):
        info = resolve_model_info(find_endpoint(load(), "azure"), deployment, [])
        assert (info.embeds, info.pricing, info.assumed) == (False, None, True)
