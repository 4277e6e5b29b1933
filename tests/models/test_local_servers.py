"""Against a real Ollama and a real llama.cpp server. Opt in with: bin/test -m real_models

Both programs must be on PATH. The model, SmolLM2-135M-Instruct, is downloaded once.
"""

import json
import os
import subprocess

import pytest

from soba.core.errors import ModelError
from soba.core.models import ReasoningEffort
from soba.gateway.request import JsonOutput, ToolChoice
from support.command import cli, events_of
from support.programs import need
from support.real_ollama import download, free_port, running_ollama, serving
from support.translated import TOOLS, translated_model

pytestmark = [pytest.mark.real_models, pytest.mark.timeout(900)]

TEMPLATE = """{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ range .ToolCalls }}<tool_call>{{ .Function.Name }}{{ end }}<|im_end|>
{{ end }}{{ if .Tools }}{{ end }}<|im_start|>assistant
"""


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Ollama's address, and the GGUF file that it made of the model."""
    program, home = need("ollama"), tmp_path_factory.mktemp("ollama")
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    subprocess.run(["cp", "-rL", source, home / "source"], check=True)
    (home / "Modelfile").write_text(f'FROM ./source\nTEMPLATE """{TEMPLATE}"""\n')
    with running_ollama(home) as env:
        subprocess.run(
            [program, "create", "tiny"], cwd=home, env=env, check=True, capture_output=True
        )
        yield (
            env["OLLAMA_HOST"],
            max((home / ".ollama/models/blobs").iterdir(), key=lambda f: f.stat().st_size),
        )


def check_answer_and_overflow(*flags):
    events = events_of(cli(*flags, "--json", "--max-output-tokens", 12, "Say hello"))
    result = events[-1]["result"]
    assert result["status"] in ("completed", "limit"), result["error"]["message"]
    assert sum(event["type"] == "text_delta" for event in events) > 1
    assert result["text"] and result["usage"]["input_tokens"] > 100
    # Soba is told of a larger window than there is, so that it is the server that refuses.
    done = cli(*flags, "--json", "--context-window", 100_000, stdin="word " * 12_000)
    assert events_of(done)[-1]["result"]["error"]["code"] == "overflow", done.stdout[-500:]


def test_ollama_with_no_configuration(ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", ollama[0])
    (model,) = json.loads(cli("models", "--provider", "ollama", "--json").stdout)
    assert (model["id"], model["context_window"], model["assumed"]) == ("tiny:latest", 8192, False)
    check_answer_and_overflow()


def test_llama_server(ollama):
    port = free_port()
    command = [need("llama-server"), "-m", ollama[1], "--port", str(port), "-c", "4096", "--jinja"]
    with serving([*command, "-np", "1"], f"http://127.0.0.1:{port}/health", dict(os.environ)):
        flags = ["--base-url", f"http://127.0.0.1:{port}/v1"]
        (model,) = json.loads(cli("models", *flags, "--json").stdout)
        assert (model["context_window"], model["assumed"]) == (4096, False)
        check_answer_and_overflow(*flags)


def test_ollama_takes_what_other_vendors_clients_send(ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", ollama[0])
    with translated_model(None, "ollama") as model:
        stop = {"stop": [" "], "top_k": 1}
        reply = model.ask(reasoning=ReasoningEffort("high"), max_output=32_000, sampling=stop)
        assert reply.message.text and " " not in reply.message.text

        schema = {"type": "object", "properties": {"ok": {"enum": [1]}}, "required": ["ok"]}
        reply = model.ask(tools=TOOLS, output=JsonOutput(schema), max_output=40, temperature=0)
        assert json.loads(reply.message.text) == {"ok": 1}

        # This model never calls a tool.
        with pytest.raises(ModelError, match="no permitted tool in 3 tries"):
            model.ask(tools=TOOLS, tool_choice=ToolChoice(required=True), max_output=8)
