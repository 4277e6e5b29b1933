"""The table of clients in the docs: real libraries, with their default settings, on every wire.

Each program in `clients/` runs its scenarios with a model on the user's machine and a hosted one.
A scenario's name begins with the kind of result that it must give.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import claude_code
from support.embeddings import vector
from support.endpoint import WIRES
from support.programs import lacking, need
from support.script import Turn, call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

PROGRAMS = Path(__file__).parent / "clients"
PYTHON = Path(sys.prefix, "clients/bin/python")
NODE_MODULES = Path(sys.prefix, "node/node_modules")
FORECAST = {"city": "Oslo", "degrees": 21}
EXPECTED = {
    "text": "Ask a forecaster.",
    "tool": "It is sunny in Oslo.",
    "typed": FORECAST,
    "embed": [vector("one"), vector("three")],
}
PLACES = ("own", "hosted")
MODELS = [f"{place}-{wire}" for place in PLACES for wire in WIRES]
EMBEDDERS = [f"{place}-{wire}/embedder" for place in PLACES for wire in ("chat", "ollama")]


def reply(wire, body):
    """Answer as a model would. It reasons first, so each client has that to send back."""
    tools, thought = wire.tool_names(body), "The user asks about Oslo."
    if results := wire.tool_results(body):
        assert "sunny in Oslo" in json.dumps(results)
        return Turn(EXPECTED["tool"], reasoning=thought)
    if tools == ["get_weather"]:
        return Turn(calls=[call("get_weather", city="Oslo")], reasoning=thought)
    if tools:  # the client wants its typed result as a call
        return Turn(calls=[call(tools[0], **FORECAST)])
    wants_json = '"degrees"' in json.dumps(body)
    return Turn(json.dumps(FORECAST) if wants_json else EXPECTED["text"], reasoning=thought)


def check_client(endpoint, command, anthropic_path=""):
    endpoint.servers["messages"].wire = claude_code.WIRE  # it also takes content as a string
    for server in endpoint.servers.values():
        server.otherwise = functools.partial(reply, server.wire)
    url, key = endpoint.hub.url, endpoint.app.key
    env = os.environ | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    env |= {"ANTHROPIC_BASE_URL": url + anthropic_path, "ANTHROPIC_API_KEY": key}
    env |= {"NO_PROXY": "127.0.0.1"}
    done = subprocess.run([*command, *MODELS, *EMBEDDERS], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) >= 4
    wrong = []
    for scenario, by_model in results.items():
        assert list(by_model) == (EMBEDDERS if scenario == "embed" else MODELS)
        for model, result in by_model.items():
            if result != EXPECTED[scenario.partition("_")[0]]:
                wrong.append(f"{scenario} with {model}: {result}")
    assert not wrong, "\n".join(wrong) + done.stderr
    assert [one for server in endpoint.servers.values() for one in server.rejections] == []


@pytest.mark.parametrize(
    "library", ["openai", "anthropic", "openai_agents", "pydantic_ai", "langchain"]
)
def test_a_python_client(library, endpoint):
    if not PYTHON.exists():
        lacking("the client libraries are not installed, as .ci/run does in .venv/clients")
    check_client(endpoint, [PYTHON, PROGRAMS / f"with_{library}.py"])


def test_the_vercel_ai_sdk(endpoint, workspace):
    if not (NODE_MODULES / "ai").exists():
        lacking("the Vercel AI SDK is not installed, as .ci/run does in .venv/node")
    (workspace / "node_modules").symlink_to(NODE_MODULES)
    program = shutil.copy(PROGRAMS / "with_vercel_ai.mjs", workspace)
    check_client(endpoint, [need("node"), program], anthropic_path="/v1")
