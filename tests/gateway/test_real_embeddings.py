"""Embeddings by a real model under a real Ollama. Opt in with: bin/test -m real_models

Ollama must be on PATH. The model, all-MiniLM-L6-v2, is downloaded once.
"""

import hashlib
import math

import httpx2
import openai
import pytest

from support.hub import Hub, Party, until
from support.real_ollama import download, running_ollama

pytestmark = [pytest.mark.real_models, pytest.mark.timeout(900)]

DOCUMENTS = {
    "How do I get my money back?": "Refunds are paid within five days of a return.",
    "My kitten refuses her food": "A cat that stops eating should see a vet.",
    "Will it be wet tomorrow?": "The forecast is for heavy rain and wind.",
}


def create_model(host, name, folder):
    """Through the API, as `ollama create` leaves out the subfolder that sets the pooling."""
    with httpx2.Client(base_url=f"http://{host}/api", trust_env=False, timeout=300) as api:
        files = {}
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            if path.suffix == ".json" or path.name == "model.safetensors":
                digest = f"sha256:{hashlib.sha256(content := path.read_bytes()).hexdigest()}"
                if digest not in files.values():
                    api.post(f"/blobs/{digest}", content=content).raise_for_status()
                files[str(path.relative_to(folder))] = digest
        api.post(
            "/create", json={"model": name, "files": files, "stream": False}
        ).raise_for_status()


def test_retrieval_on_a_users_machine(tmp_path):
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    with (
        running_ollama(tmp_path) as env,
        Hub(tmp_path / "hub") as hub,
        Party(tmp_path / "machine") as machine,
    ):
        create_model(env["OLLAMA_HOST"], "minilm", folder)
        app = hub.start().app()
        machine.variables["OLLAMA_HOST"] = env["OLLAMA_HOST"]
        machine.command("soba-worker", "pair", hub.url, app.link("default")["code"])
        machine.launch("soba-worker")
        until(lambda: any(one["online"] and one["offers"] for one in app.machines("default")))
        client = openai.OpenAI(
            base_url=f"{hub.url}/v1",
            api_key=app.key,
            max_retries=0,
            http_client=httpx2.Client(trust_env=False),
        )

        def embed(texts, model="ollama/minilm", **options):
            answer = client.embeddings.create(model=model, input=texts, **options)
            assert answer.usage.prompt_tokens >= 3 * len(answer.data)
            return [item.embedding for item in answer.data]

        documents = embed(list(DOCUMENTS.values()))
        assert [len(vector) for vector in documents] == [384] * 3
        for related, query in enumerate(embed(list(DOCUMENTS), model="minilm")):
            distances = [math.dist(query, document) for document in documents]
            assert distances.index(min(distances)) == related

        text = "The forecast is for heavy rain and wind."
        (floats,) = embed(text, encoding_format="float")
        assert embed(text) == [pytest.approx(floats, abs=1e-5)]  # the client asks for base64
        many = embed([*(f"item {number}" for number in range(70)), text])
        assert (len(many), many[-1]) == (71, pytest.approx(floats, abs=1e-3))
        (short,) = embed(text, dimensions=64)
        assert (len(short), math.hypot(*short)) == (64, pytest.approx(1, abs=1e-3))

        with pytest.raises(openai.BadRequestError, match="gave 384 dimensions"):
            embed(text, dimensions=1000)
        with pytest.raises(openai.BadRequestError, match="too long for ollama/minilm"):
            embed([text, "word " * 600])
